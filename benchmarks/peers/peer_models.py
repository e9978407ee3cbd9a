"""The models on which moe-jax and its peers are compared: checkpoints, tokens and sizes."""

import json
import math
import tempfile
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
from tokenizers import Tokenizer

import moe_jax as mj
from moe_jax.models import Decoder
from moe_jax.models.memory import weight_bytes

GRANITE = "granite-3.1-1b-a400m"
V2_LITE = "deepseek-v2-lite-4-layers"
QWEN = "qwen3-30b-a3b-4-layers"
MODELS = (GRANITE, V2_LITE, QWEN)

ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / "build" / "peers"
# With the whole vocabulary, the head would outweigh four layers.
_SHAPE_CHANGES = {"num_hidden_layers": 4, "vocab_size": 32_000}
# Random attention adds nearly the same vector to every token. Unless the embeddings outweigh that,
# all tokens choose the same few experts.
_EMBEDDING_GAIN = 64


def checkpoint(model: str, folder: Path) -> Path:
    """Downloads Granite, or writes a shape with random bfloat16 weights into `folder`."""
    if model == GRANITE:
        name, patterns = f"ibm-granite/{GRANITE}-instruct", ["*.json", "*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    if not (folder / model / "config.json").exists():
        whole = ROOT / "configs" / f"{model.removesuffix('-4-layers')}.json"
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "config.json"
            path.write_text(json.dumps(json.loads(whole.read_text()) | _SHAPE_CHANGES))
            random = mj.load(path, random_weights=True)
            assert random.embedding is not None
            random.embedding[...] *= _EMBEDDING_GAIN
            mj.save(random, folder / model)
    return folder / model


def encode(checkpoint: Path, text: str) -> list[int]:
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids


def tokens(model: str, checkpoint: Path, count: int) -> list[int]:
    if model != GRANITE:
        return np.random.default_rng(0).integers(_SHAPE_CHANGES["vocab_size"], size=count).tolist()
    # Real text, because random tokens would spread over trained experts unlike any real prompt.
    text = " ".join((ROOT / "LICENSE").read_text().split())
    return np.resize(encode(checkpoint, text), count).tolist()


def count_weights(model: Decoder) -> int:
    arrays = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, mj.QArray))
    return sum(math.prod(array.shape) for array in arrays)


def step_bytes(model: Decoder) -> int:
    """Of the weights that decoding one token reads."""
    unread: float = weight_bytes(model.embedding)
    for ffn, spec in zip(model.moe_layers, model.config.moes, strict=True):
        unread += weight_bytes((ffn.gate, ffn.up, ffn.down)) * (1 - spec.top_k / spec.num_experts)
    return round(weight_bytes(model) - unread)
