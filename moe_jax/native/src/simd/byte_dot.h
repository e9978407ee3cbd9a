// The Dot of an instruction that multiplies each lane's four bytes by four others, and adds the
// products to an int32 exactly: Arm's sdot, or x86's vpdpbusd.
//
// The latter takes one side unsigned. That is the weights, since what their offset adds to a sum is
// then one number for all columns. Int4 codes are stored with an offset of 8 already.
template <int kCodeBits, class AddByteProducts>
struct ByteDot {
  static constexpr int kBits = kCodeBits;
  static constexpr int kWeightOffset = kBits == 4 ? 8 : AddByteProducts::kIsUnsigned ? 128 : 0;
  static constexpr int kSteps = 8 / kBits;
  static constexpr int kEncodedLineBytes = 4 * kSteps;
  static constexpr bool kSumsNarrow = false;

  MOE_INLINE static int32_t encode(const int8_t* codes, int64_t lines, byte* encoded) {
    std::memcpy(encoded, codes, lines * kEncodedLineBytes);
    int32_t sum = 0;
    for (int64_t i = 0; i < lines * kEncodedLineBytes; ++i) sum += codes[i];
    return kWeightOffset * sum;
  }

  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Shorts))));
    const auto bytes = load<Bytes>(line + vector * sizeof(Shorts));
    if (kBits == 8) return Shorts(bytes ^ uint8_t(kWeightOffset));
    return Shorts(step ? bytes >> 4 : bytes & 15);
  }

  using AddProducts = AddByteProducts;

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    tile.add_lines(lines, sums, AddProducts{});
  }
};
