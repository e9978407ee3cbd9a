"""The cases that each Pallas kernel is expected to refuse. Any other refusal fails its test.

A listed case is skipped, but only if its first call is refused in these very words. Cases are
named as pytest names them, less the implementation. A name without brackets means all its cases.
"""

import os
import re

import pytest

ONLY_16_BITS = (
    "float operands must both be bfloat16 or both float16, "
    "got float32 activations and float32 weights"
)
NO_FLOAT16 = "a TPU computes in bfloat16 or float32, not float16"
CACHE_WRITES = [
    "test_padding_is_not_written_to_the_cache",
    "test_write_cache_rounds_rows_to_the_cache",
    "test_what_a_float16_cache_cannot_hold_is_written_as_nan",
]

# back end: [(op, reason, *cases)]
EXPECTED = {
    "hopper": [
        ("grouped_matmul", ONLY_16_BITS,
         "test_gradients_whichever_implementation_runs_forward[grouped_matmul]"),
        ("mla_attention", "the latent rank must be one of (128, 256, 384, 512), got 64",
         "test_cann_vectors"),
        ("moe_ffn", ONLY_16_BITS,
         "test_moe_ffn_skips_padding[float32]"),
        ("moe_ffn", "the hidden activations would be rounded to float16, which they may overflow",
         "test_the_hidden_activations_may_exceed_float16"),
        ("paged_attention", "queries and caches must all be bfloat16 or all float16, got float32",
         "test_window_needs_no_earlier_pages"),
        ("write_cache", "there is no hopper kernel for write_cache",
         *CACHE_WRITES),
    ],
    "tpu": [
        ("choose_experts", "there is no tpu kernel for choose_experts",
         "test_noaux_tc_on_fastdeploy_vectors",
         "test_noaux_tc_ties_zeros_of_either_sign"),
        ("dispatch",
         "without quantization a dispatch is only a gather, and a kernel would save no pass",
         "test_rows_are_ordered_by_expert_then_token_then_slot",
         "test_padding_reaches_no_expert",
         "test_quantized_rows_stay_quantized"),
        ("mla_attention", "the latent rank must be a multiple of 128, got 64",
         "test_cann_vectors"),
        ("moe_ffn", NO_FLOAT16,
         "test_the_hidden_activations_may_exceed_float16"),
        ("nsa_compress", NO_FLOAT16,
         "test_blocks_strides_and_dtypes[float16-3-5-7-1]"),
        ("paged_attention", NO_FLOAT16,
         "test_a_query_whose_logits_are_all_minus_infinity_gives_nan[float16]"),
        ("paged_attention", "the width of a head must be a multiple of 64, got 1",
         "test_window_needs_no_earlier_pages"),
        ("write_cache", "there is no tpu kernel for write_cache",
         *CACHE_WRITES),
    ],
}  # fmt: skip


def current_case():
    name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" (")[0].partition("::")[2]
    return re.sub(r"pallas_(\w+_interpreter|on_device)-?", "", name).replace("-]", "]")


def check(backend, refusal, case):
    """Skips the test on its listed (op, reason), and fails it on any other, or on none."""
    names = {case, case.partition("[")[0]}
    listed = ((op, reason) for op, reason, *cases in EXPECTED[backend] if names & set(cases))
    expected = next(listed, None)
    if refusal != expected:
        pytest.fail(f"{backend}'s refusal of {case} is {refusal}, but refusals.py has {expected}")
    if refusal:
        pytest.skip(": ".join(refusal))
