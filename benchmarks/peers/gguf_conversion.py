"""Converts a float granitemoe, deepseek_v2 or qwen3_moe checkpoint to GGUF.

Matrices are Q8_0, except that the routed experts may take another type and the router stays
float32. No tokenizer is written, so the model takes token ids.
"""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16)
import numpy as np
from safetensors import safe_open

Config = dict[str, Any]
Type = gguf.GGMLQuantizationType

PROJECTIONS = ("gate", "up", "down")
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.o_proj": "attn_output",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in PROJECTIONS},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in PROJECTIONS},
}


def describe_granite(out: gguf.GGUFWriter, config: Config) -> None:
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_expert_count(config["num_local_experts"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(0)  # Off, since it is in the weights.
    out.add_logit_scale(config["logits_scaling"])


def describe_deepseek(out: gguf.GGUFWriter, config: Config) -> None:
    # Absorbed attention: one key head, whose keys and values are the latent.
    out.add_head_count_kv(1)
    out.add_key_length(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    out.add_value_length(config["kv_lora_rank"])
    out.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    out.add_value_length_mla(config["v_head_dim"])
    out.add_q_lora_rank(config["q_lora_rank"] or 0)
    out.add_kv_lora_rank(config["kv_lora_rank"])
    out.add_rope_dimension_count(config["qk_rope_head_dim"])
    out.add_leading_dense_block_count(config["first_k_dense_replace"])
    out.add_expert_count(config["n_routed_experts"])
    out.add_expert_shared_count(config["n_shared_experts"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])
    out.add_expert_weights_scale(config["routed_scaling_factor"])
    out.add_expert_weights_norm(config["norm_topk_prob"])
    out.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    yarn = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "factor" in yarn:
        out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        out.add_rope_scaling_factor(yarn["factor"])
        out.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
        out.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])


def describe_qwen(out: gguf.GGUFWriter, config: Config) -> None:
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_key_length(config["head_dim"])
    out.add_value_length(config["head_dim"])
    out.add_expert_count(config["num_experts"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])


ARCHITECTURES = {
    "granitemoe": ("granitemoe", describe_granite),
    "deepseek_v2": ("deepseek2", describe_deepseek),
    "qwen3_moe": ("qwen3moe", describe_qwen),
}


def describe(path: Path, config: Config) -> gguf.GGUFWriter:
    if config["model_type"] not in ARCHITECTURES:
        raise SystemExit(f"only {list(ARCHITECTURES)} convert, got {config['model_type']}")
    architecture, describe_architecture = ARCHITECTURES[config["model_type"]]
    out = gguf.GGUFWriter(path, architecture)
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    describe_architecture(out, config)
    return out


def tensors(folder: Path, config: Config) -> Iterator[tuple[str, np.ndarray]]:
    files = [safe_open(path, "np") for path in folder.glob("*.safetensors")]
    holder = {name.removesuffix(".weight"): file for file in files for name in file.keys()}  # noqa: SIM118
    heads = config["num_attention_heads"]

    def read(name: str) -> np.ndarray:
        return holder[name].get_tensor(f"{name}.weight")

    def layer_tensors(layer: str) -> Iterator[tuple[str, np.ndarray]]:
        for source, target in GGUF_NAMES.items():
            if f"{layer}.{source}" in holder:
                w = read(f"{layer}.{source}")
                if config["model_type"] == "granitemoe" and target in ("attn_q", "attn_k"):
                    half = config["hidden_size"] // heads // 2  # llama.cpp rotates neighbours.
                    w = w.reshape(-1, 2, half, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
                yield target, w
        if (name := f"{layer}.self_attn.kv_b_proj") in holder:
            w = read(name).reshape(heads, -1, config["kv_lora_rank"])
            keys, values = np.split(w, [config["qk_nope_head_dim"]], axis=1)
            yield "attn_k_b", keys.swapaxes(1, 2)
            yield "attn_v_b", values
        if (name := f"{layer}.block_sparse_moe.input_linear") in holder:
            yield from zip(
                ("ffn_gate_exps", "ffn_up_exps"), np.split(read(name), 2, 1), strict=True
            )
        if f"{layer}.mlp.gate" in holder:
            experts = [f"{layer}.mlp.experts.{e}" for e in range(len(read(f"{layer}.mlp.gate")))]
            for part in PROJECTIONS:
                yield f"ffn_{part}_exps", np.stack([read(f"{e}.{part}_proj") for e in experts])

    yield "token_embd", read("model.embed_tokens")
    yield "output_norm", read("model.norm")
    if not config["tie_word_embeddings"]:
        yield "output", read("lm_head")
    for index in range(config["num_hidden_layers"]):
        for name, w in layer_tensors(f"model.layers.{index}"):
            # ik_llama.cpp would apply Granite's multiplier to the residual stream as well.
            if "residual_multiplier" in config and name in ("attn_output", "ffn_down_exps"):
                w = w.astype(np.float32) * config["residual_multiplier"]
            yield f"blk.{index}.{name}", w


def quantize(w: np.ndarray, kind: Type, ggml: ctypes.CDLL) -> np.ndarray:
    """By llama.cpp's own quantizer, a matrix at a time."""
    quantize_chunk = ggml.ggml_quantize_chunk
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, size, size, size, pointer, pointer]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(w.shape, kind), np.uint8)
    for index in np.ndindex(w.shape[:-2]):
        matrix = np.ascontiguousarray(w[index], np.float32)
        source, target = matrix.ctypes.data, blocks[index].ctypes.data
        quantize_chunk(kind, source, target, 0, *matrix.shape, None, None)  # ik's takes the last.
    return blocks


def convert(folder: Path, path: Path, experts: str, ggml: ctypes.CDLL) -> None:
    config = json.loads((folder / "config.json").read_text())
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    out = describe(unfinished, config)
    for name, w in tensors(folder, config):
        if w.ndim == 1 or name.endswith("ffn_gate_inp"):
            out.add_tensor(f"{name}.weight", w.astype(np.float32))
        else:
            kind = Type[experts] if name.endswith("_exps") else Type.Q8_0
            out.add_tensor(f"{name}.weight", quantize(w, kind, ggml), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    unfinished.rename(path)


def bits_per_weight(path: Path) -> float:
    stored = gguf.GGUFReader(path).tensors
    return 8 * sum(int(t.n_bytes) for t in stored) / sum(int(t.n_elements) for t in stored)
