// The loops of training that lie around its products.

template <class Body>
MOE_INLINE void with_formats(DType from, DType to, Body body) {
  with_format(from, [&](auto source) {
    to == DType::kFloat32 ? body(source, Float32{}) : body(source, BFloat16{});
  });
}

template <class Format>
MOE_INLINE byte* place_of(const PackedMatrix& matrix, int64_t row, uint64_t column) {
  return matrix.data + row * matrix.row_bytes + column / kPanel * matrix.panel_bytes +
         column % kPanel * Format::kBytes;
}

void pack(const StoredRows& stored, const PackedMatrix& packed) {
  constexpr int64_t kRowsAhead = 4;
  with_formats(stored.dtype, packed.dtype, [from = stored, to = packed](auto source, auto target) {
    using From = decltype(source);
    using To = decltype(target);
    for (int64_t row = 0; row < from.count; ++row) {
      const byte* values = from[row];
      const uintptr_t later = uintptr_t(from[std::min(row + kRowsAhead, from.count - 1)]);
      for_vectors(from.width, [&](int64_t i, auto left) {
        prefetch(later + i * From::kBytes);
        To::write(place_of<To>(to, row, i), read_some<From>(values + i * From::kBytes, left));
      });
      for (int64_t i = round_up(from.width, kLanes); i % kPanel; i += kLanes) {
        To::write(place_of<To>(to, row, i), Floats{});
      }
    }
  });
}

void pack_transposed(const StoredRows& stored, const PackedMatrix& packed) {
  with_formats(stored.dtype, packed.dtype, [from = stored, to = packed](auto source, auto target) {
    using From = decltype(source);
    using To = decltype(target);
    for (int64_t first = 0; first < round_up(from.count, kPanel); first += kLanes) {
      const byte* rows[kLanes];
      uintptr_t later[kLanes];
      Ints is_row;
      for (int r = 0; r < kLanes; ++r) {
        rows[r] = from[std::min(first + r, from.count - 1)];
        later[r] = uintptr_t(from[std::min(first + kLanes + r, from.count - 1)]);
        is_row[r] = first + r < from.count ? -1 : 0;
      }
      for_vectors(from.width, [&](int64_t i, auto left) {
        const int64_t at = i * From::kBytes;
        for (int r = 0; at % kCacheLine == 0 && r < kLanes; ++r) prefetch(later[r] + at);
        Floats x[kLanes];
        MOE_UNROLL for (int r = 0; r < kLanes; ++r) x[r] = read_some<From>(rows[r] + at, left);
        transpose(x);
        MOE_UNROLL for (int r = 0; r < kLanes; ++r) {
          if (r < left) To::write(place_of<To>(to, i + r, first), Floats(Ints(x[r]) & is_row));
        }
      });
    }
  });
}

// code(input, vector) gives the codes of an input, as floats.
template <class Code>
MOE_INLINE void scale_codes(const QuantizedPanel panel, const Rows to, Code code) {
  for (int64_t input = panel.begin, group = input / panel.group; input < panel.end; ++group) {
    Floats scales[kPanelVectors];
    MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = read_scales(panel.scales + group * panel.group_bytes, panel.group_bytes, v);
    }
    for (const int64_t end = std::min((group + 1) * panel.group, panel.end); input < end; ++input) {
      MOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        store(to[input - panel.begin] + v * kLanes, code(input, v) * scales[v]);
      }
    }
  }
}

void dequantize_panel(const QuantizedPanel& panel, Rows to) {
  const auto words = [codes = panel.codes](uint64_t line, int v) {
    return load<Words>(codes + line * kLineBytes + v * sizeof(Words));
  };
  if (panel.dtype == DType::kFloat8) {
    // A line's four inputs are widened into the rows that they will end in.
    constexpr int64_t kHalfRow = kPanel * Float16::kBytes;
    for (int64_t input = panel.begin; input < panel.end; input += 4) {
      byte halves[4 * kHalfRow];
      widen_float8(panel.codes + input * kPanel, halves);
      for (int i = 0; i < 4; ++i) {
        to_float(halves + i * kHalfRow, DType::kFloat16, kPanel, to[input - panel.begin + i]);
      }
    }
    scale_codes(panel, to, [&](int64_t input, int v) {
      return load<Floats>(to[input - panel.begin] + v * kLanes) * FloatBlock::kFloat8Factor;
    });
  } else if (panel.bits == 8) {
    scale_codes(panel, to, [=](uint64_t input, int v) {
      const Ints codes = Ints(words(input / 4, v) << uint32_t(24 - input % 4 * 8)) >> 24;
      return __builtin_convertvector(codes, Floats);
    });
  } else {
    scale_codes(panel, to, [=](uint64_t input, int v) {
      const Words codes = words(input / 8, v) >> uint32_t(input % 4 * 8 + (input & 4)) & 15;
      return __builtin_convertvector(Ints(codes) - 8, Floats);
    });
  }
}

// With so few columns, only interleaved sums keep the multipliers busy.
void multiply_narrow(const float* x, const StoredRows& matrix, float scale, float* out) {
  constexpr int kSums = 8;
  constexpr int64_t kBytesAhead = 2048;
  with_format(matrix.dtype, [=, &matrix](auto format) {
    using Format = decltype(format);
    const int64_t inputs = matrix.count, width = matrix.width, stride = matrix.stride;
    for (int64_t column = 0; column < width; column += kLanes) {
      const byte* from = matrix.data + column * Format::kBytes;
      Floats sums[kSums] = {};
      int64_t i = 0;
      // Vectors may run on into the next rows, as long as there are any.
      for (; i + kSums + kLanes <= inputs; i += kSums) {
        MOE_UNROLL for (int s = 0; s < kSums; ++s, from += stride) {
          if (s % 2 == 0) prefetch(uintptr_t(from) + kBytesAhead);
          sums[s] = multiply_add(splat(x[i + s]), Format::read(from), sums[s]);
        }
      }
      Floats total{};
      MOE_UNROLL for (const Floats& sum : sums) total += sum;
      for (; i < inputs; ++i, from += stride) {
        total = multiply_add(splat(x[i]), read_some<Format>(from, width - column), total);
      }
      store(out + column, total * scale);
    }
  });
}

float swiglu_backward(float* gate, float* up, float* dh, float weight, int64_t count) {
  Floats total{};
  for_vectors(count, [&](int64_t i, auto left) {
    const Floats g = read_some(gate + i, left), u = read_some(up + i, left);
    const Floats d = read_some(dh + i, left), sigmoid = logistic(g), silu = g * sigmoid;
    total = multiply_add(d, silu * u, total);
    write_some(gate + i, weight * d * u * (sigmoid + silu * (1.0f - sigmoid)), left);
    write_some(up + i, weight * d * silu, left);
    write_some(dh + i, weight * silu * u, left);
  });
  return reduce(total, Add{});
}

// Scales products into logits, which are -inf for the keys that are not seen.
MOE_INLINE void to_logits(float* x, int64_t count, const SeenKeys keys, float scale) {
  if (keys.begin <= 0 && keys.end >= count && !keys.segments) {
    for (int64_t i = 0; i < count; i += kLanes) store(x + i, load<Floats>(x + i) * scale);
    return;
  }
  Ints key;
  for (int lane = 0; lane < kLanes; ++lane) key[lane] = lane;
  for (int64_t i = 0; i < count; i += kLanes, key += kLanes) {
    Floats logits = load<Floats>(x + i) * scale;
    logits = key >= keys.begin ? logits : splat(-kInfinity);
    logits = key < keys.end ? logits : splat(-kInfinity);
    if (keys.segments) {
      logits = load<Ints>(keys.segments + i) == keys.segment ? logits : splat(-kInfinity);
    }
    store(x + i, logits);
  }
}

void weigh_keys(float* x, int64_t count, const SeenKeys& keys, float scale, SeenLogits& seen,
                float* sums, int64_t width) {
  to_logits(x, count, keys, scale);
  const Floats before = splat(seen.max);
  seen.max = reduce(largest_of(x, 0, count / kLanes, before), Max{});
  const Floats shift = shift_for(splat(seen.max)), decay = fraction_from_log(before - shift);
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) total += exponentiate(x + i, shift);
  seen.sum = seen.sum * decay[0] + reduce(total, Add{});
  for (int64_t i = 0; i < width; i += kLanes) store(sums + i, load<Floats>(sums + i) * decay);
}

void softmax_backward(float* x, float* dp, int64_t count, const SeenKeys& keys, float scale,
                      float lse, float mean) {
  to_logits(x, count, keys, scale);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(dp + i, exponentiate(x + i, splat(lse)) * (load<Floats>(dp + i) - mean) * scale);
  }
}

constexpr GradientKernels kGradientKernels{
    pack,       pack_transposed,  dequantize_panel, multiply_narrow, swiglu_backward,
    weigh_keys, softmax_backward,
};
