// One block of keys of online-softmax attention. Few query rows are limited by memory: they use the
// block where it lies in the cache, and their scores are [row][key]. Many rows lie across the
// lanes, with scores [row / kLanes][key][kLanes], so that keys are widened but never transposed and
// the softmax never sums across a vector.

#include "attention/cache.h"
#include "attention/scores.h"
#include "attention/softmax.h"
#include "attention/values.h"

constexpr AttentionKernels kAttentionKernels{pack_queries, score_keys,       scale_scores,
                                             copy_scores,  fold_scores,      sum_values,
                                             write_sums,   sum_probabilities};
