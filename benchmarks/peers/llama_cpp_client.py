"""Starts `llama_cpp_peer.py` in llama.cpp's environment, and calls it."""

import contextlib
import os
import pickle
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The type of llama.cpp's routed experts that stands against each of our `quantize` options.
EXPERT_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}

# Fields of `llama_context_params`. Which is fastest depends on the model and phase, so all run.
SETTINGS = {
    "llama.cpp": {"flash_attn_type": 0},
    "llama.cpp, flash attention": {"flash_attn_type": 1},
}

# The caller's own values of these come first.
ENVIRONMENT = {
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
    "OMP_PROC_BIND": "true",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages, as our weights have.
}

Call = Callable[..., Any]


@contextlib.contextmanager
def llama_cpp(python: Path, checkpoint: Path, gguf_stem: Path, weights: str) -> Iterator[Call]:
    """Yields a function that takes the name of a method of `Peer`, and then its arguments."""
    experts = EXPERT_TYPES[weights]
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = [python, script, checkpoint, f"{gguf_stem}-{experts.lower()}.gguf", experts]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=ENVIRONMENT | os.environ) as peer:

        def call(method: str, *arguments: Any) -> Any:
            assert peer.stdin and peer.stdout
            try:
                pickle.dump((method, arguments), peer.stdin)
                peer.stdin.flush()
                return pickle.load(peer.stdout)
            except (BrokenPipeError, EOFError):
                raise SystemExit(f"llama.cpp's process ended with status {peer.wait()}") from None

        call("build")  # Waits until it has loaded, so that it disturbs no timing.
        yield call
