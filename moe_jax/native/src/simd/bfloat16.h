// The kernels of a set that has bfloat16 instructions, which it gives as a class of `Tiles`.

#include "bfloat16/pair_tiles.h"
#include "bfloat16/product.h"
#include "bfloat16/attention.h"

template <class Tiles>
void fill_bfloat16(Kernels& kernels) {
  kernels.multiply_bfloats = multiply_bfloats<Tiles>;
  kernels.bfloat16_attention = kernels.attention;
  kernels.bfloat16_attention.pack_queries = pack_query_pairs;
  kernels.bfloat16_attention.score_keys = score_pairs<Tiles>;
  kernels.bfloat16_attention.sum_values = sum_pairs<Tiles>;
}
