// The kernels of a set that has bfloat16 instructions, which it gives as a class of `Tiles`.

#include "bfloat16/pair_tiles.h"
#include "bfloat16/product.h"
#include "bfloat16/attention.h"

// AMX has no product without tiles to load, so this probe repeats one on a block in the first
// cache.
template <class Tiles>
int64_t spin_pairs(int64_t steps) {
  constexpr int64_t kRows = 32, kPanels = 4, kDepth = 192, kStepsInBlock = 512;
  alignas(kCacheLine) static const byte zeros[kPanels * kPanel * kDepth * BFloat16::kBytes] = {};
  alignas(kCacheLine) float sums[kRows][kPanels * kPanel];
  const Strided<const byte> rows{zeros, kDepth * BFloat16::kBytes};
  const PairBlock block{rows,
                        {zeros, kPanel * rows.stride},
                        kRows,
                        kPanels,
                        kDepth,
                        sums[0],
                        kPanels * kPanel,
                        kPanel,
                        /*adds=*/false};
  const Tiles tiles(kRows);
  const int64_t blocks = ceil_div(steps, kStepsInBlock);
  for (int64_t done = 0; done < blocks; ++done) {
    tiles.multiply(block, /*step=*/[] { asm volatile("" ::: "memory"); });
  }
  return blocks * kRows * kPanels * kPanel * kDepth * 2;
}

template <class Tiles>
void fill_bfloat16(Kernels& kernels) {
  kernels.spin_floats = spin_pairs<Tiles>;
  kernels.multiply_bfloats = multiply_bfloats<Tiles>;
  kernels.bfloat16_attention = kernels.attention;
  kernels.bfloat16_attention.pack_queries = pack_query_pairs;
  kernels.bfloat16_attention.score_keys = score_pairs<Tiles>;
  kernels.bfloat16_attention.sum_values = sum_pairs<Tiles>;
}
