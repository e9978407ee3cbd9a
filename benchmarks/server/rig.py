"""What the server's benchmarks and tests share: a tiny chat model, and a server to talk to."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

_SOURCE = Path(__file__).parents[2] / "tests/models/checkpoints/granitemoe"
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}"
    "{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{{ '<think>' if thinking }}{% endif %}"
)


def _tokenizer() -> dict[str, Any]:
    """As tokenizer.json, since the library's versions build one in different ways."""
    controls, markers = (
        ["<|start|>", "<|end|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    )
    symbols = [*controls, *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
    ids = {text: index for index, text in enumerate([*symbols, *markers])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[text], "content": text, "special": text in controls, **flags}
            for text in (*controls, *markers)
        ],
        "model": {"type": "BPE", "vocab": {text: ids[text] for text in symbols}, "merges": []},
        "pre_tokenizer": step,
        "decoder": step,
    }


def write_tiny_model(folder: Path) -> Path:
    """It has random weights, a token for each byte, and Qwen's tool calls and reasoning."""
    shutil.copytree(_SOURCE, folder)
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    settings = {"eos_token": "<|end|>", "chat_template": _TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": 264}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    table = np.random.default_rng(0).standard_normal((264, config["hidden_size"]), np.float32)
    save_file(weights | {"model.embed_tokens.weight": table / 6}, folder / "model.safetensors")
    return folder


class Command(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str
    log: Path


@contextlib.contextmanager
def moe_jax_serve(*arguments: object) -> Iterator[Command]:
    """Runs the command on a free port of loopback, and waits until it is ready."""
    command = [sys.executable, "-m", "moe_jax.cli", "serve", "--port=0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (ready := re.search(r"ready at (\S+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Command(process, ready[1], log)
        finally:
            process.kill()


def metrics(client: httpx.Client) -> dict[str, float]:
    """Summed over their labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        sample.name: sum(other.value for other in family.samples if other.name == sample.name)
        for family in families
        for sample in family.samples
    }


def events(response: httpx.Response) -> Iterator[Any]:
    """Those of a stream, before its [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))
