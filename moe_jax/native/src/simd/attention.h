// One block of keys of online-softmax attention. With few query rows the keys lie across the lanes,
// and scores are [row][key]. Many rows lie across the lanes themselves, with scores
// [row / kLanes][key][kLanes], so that keys are widened but never transposed. Either way each sum
// takes the same terms in the same order, so a row's bits do not depend on how many others there
// are.

// Fewer would leave half of a wide vector empty.
constexpr int64_t kManyQueries = std::max<int64_t>(kManyRows, kLanes / 2 + 1);

#include "attention/cache.h"
#include "attention/ranks.h"
#include "attention/scores.h"
#include "attention/softmax.h"
#include "attention/values.h"

constexpr AttentionKernels kAttentionKernels{
    kManyQueries, pack_queries,   score_keys, scale_scores,      copy_scores, fold_scores,
    sum_values,   merge_partials, write_sums, sum_probabilities, rank_keys,   count_above};
