"""The small saved checkpoints, and ways to make altered copies of them."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.checkpoints.locate import shipped_configs

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SAVED_TYPES = sorted(path.name for path in CHECKPOINTS.iterdir() if "version" not in path.name)

forward = jax.jit(lambda model, tokens: model(tokens))


@functools.cache
def loaded(name, **options):
    return mj.load(CHECKPOINTS / name, **options)


def expected(folder):
    """Tokens, and the logits that transformers gave for them."""
    with np.load(CHECKPOINTS / folder / "expected.npz") as saved:
        return saved["tokens"].astype(np.int32), saved["logits"]


def relative_error(actual, wanted):
    actual, wanted = np.asarray(actual, np.float64), np.asarray(wanted, np.float64)
    assert actual.shape == wanted.shape
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


def copy_of(name, parent, **changes):
    """A copy of a saved checkpoint with changes to its config. `...` removes a key."""
    folder = Path(shutil.copytree(CHECKPOINTS / name, parent / name))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    return folder


def deepseek_v3_in_two_layers(folder, **options):
    """Shapes only, at full width: one dense layer and one of experts, which the others repeat."""
    config = json.loads(shipped_configs()["deepseek-v3"].read_text())
    (folder / "config.json").write_text(json.dumps(config | {"first_k_dense_replace": 1}))
    return abstract_model(folder, num_layers=2, **options)


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


LETTERS = "abcdefghijklmnopqrstuvwxyz <>|:Ã©"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def add_tokenizer(folder, template=TEMPLATE):
    """A byte-level tokenizer with a token per letter; 0 starts a text and 1 ends it."""
    symbols = ["<|start|>", "<|end|>", *LETTERS.replace(" ", "Ġ")]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytes_ = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    start, text = {"id": symbols[0], "type_id": 0}, {"id": "A", "type_id": 0}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {s: i for i, s in enumerate(symbols)}, "merges": []},
        "added_tokens": [
            {"id": i, "content": symbols[i], "special": True, **flags} for i in (0, 1)
        ],
        "pre_tokenizer": bytes_,
        "decoder": bytes_,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": start}, {"Sequence": text}],
            "pair": [{"Sequence": text}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {symbols[0]: {"id": symbols[0], "ids": [0], "tokens": symbols[:1]}},
        },
        # As some published tokenizers have it.
        "truncation": {
            "direction": "Right",
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": {"content": "<|start|>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
