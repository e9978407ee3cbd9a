"""What the entries of a version 1 tuning table have proved.

They name no form, but the workloads that `moe-jax tune` ran to make them are known.
"""

_BLOCKS = "block=32, num_selected=16, select_block=64, stride=16"
_NSA = [f"bfloat16, page_size=64, widths={keys}+128" for keys in (192, 256)]
_GRANITE = [f"bfloat16, page_size=64, widths={n}+{n}" for n in (64, 128)]

# For each op, the forms that were run in regimes with these first words.
_FORMS: dict[str, dict[str, list[str]]] = {
    "route": {
        "decode prefill": ["float32, bias, group_score=top2, normalize, scoring=sigmoid"],
        "decode": ["float32, normalize, scoring=softmax"],
    },
    "choose_experts": {"decode prefill": ["float32, group_score=top2"]},
    "dispatch": {
        "decode": ["bfloat16", "bfloat16, group_size=128, quantize=int8"],
        "prefill": ["bfloat16, quantize=int8"],
    },
    "combine": {"decode prefill": ["bfloat16, float32"]},
    "matmul": {
        "float bfloat16": ["bfloat16, out_dtype=bfloat16"],
        "int8": [
            "bfloat16, int8 weights, out_dtype=bfloat16",
            "bfloat16, int8/128 weights, activation_group=128, out_dtype=bfloat16",
        ],
    },
    "grouped_matmul": {
        "float bfloat16": ["bfloat16, out_dtype=bfloat16"],
        "int8": [
            "int8 rows, int8 weights, out_dtype=bfloat16",
            "int8/128 rows, int8/128 weights, activation_group=128, out_dtype=bfloat16",
        ],
        "int4": [
            "int8 rows, int4 weights, out_dtype=bfloat16",
            "int8/128 rows, int4/32 weights, activation_group=128, out_dtype=bfloat16",
        ],
    },
    "moe_ffn": {
        "float bfloat16": ["bfloat16, float32, bfloat16"],
        "int8": [
            "bfloat16, float32, int8 weights",
            "bfloat16, float32, int8/128 weights, activation_group=128",
        ],
        "int4": [
            "bfloat16, float32, int4 weights",
            "bfloat16, float32, int4/32 weights, activation_group=128",
        ],
    },
    "post_projection": {
        "float bfloat16": ["bfloat16, widths=512+128"],
        "int8": [
            "bfloat16, int8 weights, widths=512+128",
            "bfloat16, int8/128 weights, widths=512+128, activation_group=128",
        ],
    },
    "mla_attention": {
        "decode prefill": ["bfloat16, page_size=64, widths=512+64, causal"],
        "int8": ["bfloat16, int8 rows, bfloat16, page_size=64, widths=512+64, causal"],
    },
    "paged_attention": {
        "decode prefill": [f"{form}, causal" for form in _GRANITE + _NSA],
        "decode": [f"{form}, causal, window" for form in _NSA],
    },
    "nsa_compressed_attention": {"decode prefill": [f"{form}, {_BLOCKS}" for form in _NSA]},
    "nsa_selected_attention": {"decode prefill": _NSA},
    "nsa_compress": {
        "decode prefill": ["bfloat16, float32, width=192, block=32, stride=16"],
        "prefill": ["bfloat16, float32, width=128, block=32, stride=16"],
    },
}


def tested_forms(op: str, regime: str) -> list[str]:
    """Empty for a regime that `tune` never stored."""
    word = regime.partition(" ")[0].rstrip(",")
    return [
        f for words, forms in _FORMS.get(op, {}).items() if word in words.split() for f in forms
    ]
