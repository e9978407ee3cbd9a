"""The models on which moe-jax and llama.cpp are compared: a checkpoint and some tokens for each."""

import json
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
from tokenizers import Tokenizer

import moe_jax as mj

GRANITE = "granite-3.1-1b-a400m"
V2_LITE = "deepseek-v2-lite-4-layers"
MODELS = (GRANITE, V2_LITE)

ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / "build" / "peers"
V2_LITE_CHANGES = {"num_hidden_layers": 4, "vocab_size": 32_000}


def checkpoint(model: str, folder: Path) -> Path:
    """Downloads Granite, or writes V2-Lite's shape with random bfloat16 weights into `folder`."""
    if model == GRANITE:
        name, patterns = f"ibm-granite/{GRANITE}-instruct", ["*.json", "*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    if not (folder / model / "config.json").exists():
        config = json.loads((ROOT / "configs" / "deepseek-v2-lite.json").read_text())
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "config.json"
            path.write_text(json.dumps(config | V2_LITE_CHANGES))
            mj.save(mj.load(path, random_weights=True), folder / model)
    return folder / model


def encode(checkpoint: Path, text: str) -> list[int]:
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids


def tokens(model: str, checkpoint: Path, count: int) -> list[int]:
    if model == V2_LITE:
        return np.random.default_rng(0).integers(V2_LITE_CHANGES["vocab_size"], size=count).tolist()
    # Real text, because random tokens would spread over trained experts unlike any real prompt.
    text = " ".join((ROOT / "LICENSE").read_text().split())
    return np.resize(encode(checkpoint, text), count).tolist()
