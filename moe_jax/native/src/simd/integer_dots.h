// A "Dot" says how one line of weights meets the activations: in kSteps steps, each multiplying a
// vector of weights by four broadcast bytes of encoded activations. These are built on an
// instruction set's primitives; a set with a dot-product instruction brings its own.

// Widens both sides to int16. A step takes codes 0 and 2, or 1 and 3, of a column's four.
template <int kCodeBits>
struct WideningDot {
  static constexpr int kBits = kCodeBits;
  static constexpr int kSteps = 16 / kBits;
  static constexpr int kEncodedLineBytes = 4 * kSteps;
  static constexpr bool kSumsNarrow = false;

  MOE_INLINE static int32_t encode(const int8_t* __restrict codes, int64_t lines,
                                   byte* __restrict encoded) {
    int16_t* wide = reinterpret_cast<int16_t*>(encoded);
    for (int64_t i = 0; i < lines * 2 * kSteps; i += 4) {
      wide[i] = codes[i];
      wide[i + 1] = codes[i + 2];
      wide[i + 2] = codes[i + 1];
      wide[i + 3] = codes[i + 3];
    }
    return 0;
  }

  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    const auto bytes = load<UnsignedShorts>(line + vector * sizeof(Shorts));
    if (kBits == 8) return Shorts(step ? bytes : bytes << 8) >> 8;
    return Shorts(bytes >> (step % 2 * 8 + step / 2 * 4) & 15) - 8;
  }

  struct AddProducts {
    MOE_INLINE void operator()(Ints& sum, Shorts a, Shorts b) const {
      add_pair_products(sum, a, b);
    }
  };

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    tile.add_lines(lines, sums, AddProducts{});
  }
};

// Int4 weights as unsigned nibbles against int8 activations. x86's byte multiply cannot saturate on
// these, and eight of its results (each at most 2 * 15 * 128) still fit in int16.
template <class ByteMultiply>
struct NibbleDot {
  static constexpr int kBits = 4, kSteps = 2;
  static constexpr int kEncodedLineBytes = 8;
  static constexpr bool kSumsNarrow = true;
  static constexpr int kNarrowLines = 4;  // between widenings to int32

  MOE_INLINE static int32_t encode(const int8_t* codes, int64_t lines, byte* encoded) {
    std::memcpy(encoded, codes, 8 * lines);
    int32_t sum = 0;
    for (int64_t i = 0; i < 8 * lines; ++i) sum += codes[i];
    return 8 * sum;
  }

  MOE_INLINE static Shorts expand(const byte* line, int step, int vector) {
    return Shorts(load<UnsignedShorts>(line + vector * sizeof(Shorts)) >> 4 * step & 0x0f0f);
  }

  struct StartProducts {
    MOE_INLINE void operator()(Shorts& sum, Shorts nibbles, Shorts codes) const {
      sum = ByteMultiply::multiply(nibbles, codes);
    }
  };
  struct AddProducts {
    MOE_INLINE void operator()(Shorts& sum, Shorts nibbles, Shorts codes) const {
      ByteMultiply::add(sum, ByteMultiply::multiply(nibbles, codes));
    }
  };

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    do {
      typename Tile::template Grid<Shorts> narrow = {};
      if constexpr (Tile::kIsRegular) {
        static_assert(Tile::kRegularLines == kNarrowLines);
        tile.template add_line<Shorts>(narrow, AddProducts{}, StartProducts{});
        MOE_UNROLL for (int i = 1; i < kNarrowLines; ++i) {
          tile.template add_line<Shorts>(narrow, AddProducts{});
        }
      } else {
        const int64_t count = lines < kNarrowLines ? lines : kNarrowLines;
        const int64_t end = tile.offset + count * kEncodedLineBytes;
        do tile.template add_line<Shorts>(narrow, AddProducts{});
        while (tile.offset != end);
      }
      MOE_FOR_GRID(Tile::kRows, Tile::kPanels * kPanelVectors) {
        sums[row][v] += ByteMultiply::sum_pairs(narrow[row][v]);
      }
    } while (!Tile::kIsRegular && (lines -= kNarrowLines) > 0);
  }
};

// Int8 weights plus 128, as unsigned bytes, against int8 activations: three instructions where
// widening takes four. x86's byte multiply adds neighbouring products in int16 and saturates, but
// only if two neighbouring activations add up to over 128 in size. The second of such a pair
// becomes a remainder. Gaussian values leave one in a tenth of the lines, when scaled in groups of
// 128.
template <class ByteMultiply>
struct PairDot {
  static constexpr int kBits = 8, kSteps = 1;
  static constexpr int kEncodedLineBytes = 4;
  static constexpr bool kSumsNarrow = false;

  MOE_INLINE static int32_t encode(const int8_t* codes, int64_t lines, byte* encoded) {
    std::memcpy(encoded, codes, 4 * lines);
    int32_t sum = 0;
    for (int64_t i = 0; i < 4 * lines; ++i) sum += codes[i];
    return 128 * sum;
  }

  MOE_INLINE static byte* split(byte* encoded, int64_t lines, byte* remainders) {
    for_vectors(lines, [&](int64_t first, auto left) {
      byte* at = encoded + first * kEncodedLineBytes;
      const Shorts pairs = Shorts(read_some(at, left));
      const Shorts sums = ByteMultiply::multiply(Shorts{} + 0x0101, pairs);
      const Shorts moved = (sums > 128 || sums < -128) & pairs & int16_t(-256);
      write_some(at, Floats(pairs ^ moved), left);
      for (unsigned lanes = ByteMultiply::nonzero_lanes(moved); lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        store(remainders, Remainder{int32_t(first + lane), Words(moved)[lane]});
        remainders += sizeof(Remainder);
      }
    });
    return remainders;
  }

  MOE_INLINE static Shorts expand(const byte* line, int, int vector) {
    return Shorts(load<Words>(line + vector * sizeof(Shorts)) ^ 0x80808080);
  }

  struct AddProducts {
    MOE_INLINE void operator()(Ints& sum, Shorts weights, Shorts codes) const {
      add_pair_products(sum, ByteMultiply::multiply(weights, codes), Shorts{} + 1);
    }
  };

  template <class Tile>
  MOE_INLINE static void accumulate(Tile& tile, int64_t lines,
                                    typename Tile::template Grid<Ints>& sums) {
    tile.add_lines(lines, sums, AddProducts{});
  }
};

template <class Dot>
constexpr bool kHasRemainders = false;
template <class ByteMultiply>
constexpr bool kHasRemainders<PairDot<ByteMultiply>> = true;
