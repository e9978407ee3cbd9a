"""llama.cpp as a yardstick, in an environment of its own. `cpu_generation.py` starts this.

It converts a granitemoe checkpoint to Q8_0 unless the GGUF file exists, prints llama.cpp's build
flags, and then answers each JSON request on standard input with one timed generation.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16)
import numpy as np
from safetensors import safe_open

GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    files = [safe_open(path, "np") for path in folder.glob("*.safetensors")]
    holder = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def read(name: str) -> np.ndarray:
        return holder[f"{name}.weight"].get_tensor(f"{name}.weight").astype(np.float32)

    yield "token_embd", read("model.embed_tokens")
    yield "output_norm", read("model.norm")
    if not config["tie_word_embeddings"]:
        yield "output", read("lm_head")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for layer in range(config["num_hidden_layers"]):
        for theirs, ours in GGUF_NAMES.items():
            w = read(f"model.layers.{layer}.{theirs}")
            if ours in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, not halves.
                w = w.reshape(-1, 2, head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
            yield f"blk.{layer}.{ours}", w
        gate, up = np.split(read(f"model.layers.{layer}.block_sparse_moe.input_linear"), 2, axis=1)
        yield f"blk.{layer}.ffn_gate_exps", gate
        yield f"blk.{layer}.ffn_up_exps", up


def convert(folder: Path, path: Path) -> None:
    """Writes no tokenizer, so the model takes token ids."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "granitemoe":
        raise SystemExit(f"only granitemoe can be converted, got {config['model_type']}")
    unfinished = path.with_suffix(".partial")
    out = gguf.GGUFWriter(unfinished, "granitemoe")
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_expert_count(config["num_local_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])
    for name, w in tensors(folder, config):
        kind = gguf.GGMLQuantizationType["F32" if w.ndim == 1 or "gate_inp" in name else "Q8_0"]
        out.add_tensor(f"{name}.weight", gguf.quantize(w.copy(), kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    unfinished.rename(path)


class Session:
    """One sequence in one llama.cpp context, on every core."""

    def __init__(self, model: Any, length: int, flash_attention: bool):
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = length
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        params.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, params)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def feed(self, ids: list[int]) -> int:
        """Appends tokens, and returns the likeliest next one."""
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise SystemExit("llama_decode failed")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())

    def run(self, prompt: list[int], continuation: list[int]) -> dict[str, Any]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        start = time.perf_counter()
        predictions = [self.feed(prompt)]
        middle = time.perf_counter()
        predictions += [self.feed([token]) for token in continuation]
        return {
            "prefill": len(prompt) / (middle - start),
            "decode": len(continuation) / (time.perf_counter() - middle),
            "predictions": predictions,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("length", type=int, help="the most tokens that a request may hold")
    args = parser.parse_args()
    if not args.gguf.exists():
        convert(args.checkpoint, args.gguf)

    discard_log = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(discard_log, None)
    llama_cpp.llama_backend_init()
    defaults = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(args.gguf), defaults)
    if not model:
        raise SystemExit(f"llama.cpp could not load {args.gguf}")
    sessions = {flash: Session(model, args.length, flash) for flash in (False, True)}
    flags = llama_cpp.llama_print_system_info().decode()
    print(json.dumps(f"llama-cpp-python {llama_cpp.__version__}, {flags}"), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(sessions[request.pop("flash_attention")].run(**request)), flush=True)


if __name__ == "__main__":
    main()
