// The norm and the rotation of one token.

void normalize(float* x, int64_t count, const float* scale, float eps) {
  Floats squares{};
  for_vectors(count, [&](int64_t i, auto left) {
    const Floats values = read_some(x + i, left);
    squares = multiply_add(values, values, squares);
  });
  const float factor = 1 / std::sqrt(reduce(squares, Add{}) / count + eps);
  for_vectors(count, [=](int64_t i, auto left) {
    write_some(x + i, read_some(x + i, left) * factor * read_some(scale + i, left), left);
  });
}

// `turns` has the cosines, and then the sines.
void rotate_heads(Rows heads, const float* turns, int64_t pairs, bool interleaved) {
  for_vectors(pairs, [=](int64_t i, auto left) {
    const Floats cos = read_some(turns + i, left), sin = read_some(turns + pairs + i, left);
    // Where the two vectors that hold these pairs lie, and how many values each has.
    const int64_t first = interleaved ? 2 * i : i, second = first + (interleaved ? kLanes : pairs);
    const int64_t in_first = interleaved ? 2 * left : left;
    const int64_t in_second = interleaved ? 2 * left - kLanes : left;
    for (int64_t head = 0; head < heads.count; ++head) {
      Floats x[] = {read_some(heads[head] + first, in_first),
                    read_some(heads[head] + second, in_second)};
      if (interleaved) shuffle_pair<Deal>(x);
      Floats y[] = {x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin};
      if (interleaved) shuffle_pair<Undeal>(y);
      write_some(heads[head] + first, y[0], in_first);
      if (in_second > 0) write_some(heads[head] + second, y[1], in_second);
    }
  });
}
