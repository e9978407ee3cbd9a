"""llama.cpp as a yardstick, in an environment of its own. `llama_cpp_client.py` starts this.

It converts the checkpoint unless the GGUF file exists, and loads that. Then it answers pickled
calls of `Peer`'s methods on standard input, until that closes.
"""

import argparse
import contextlib
import ctypes
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp_convert import convert
from peer_measures import Tensor, sizes, timed_turn

# Not `sched_getaffinity`: OpenMP may have bound this thread to one core already.
THREADS = int(os.environ["OMP_NUM_THREADS"])


class Session:
    """One sequence in one llama.cpp context."""

    def __init__(self, model: Any, capacity: int, **settings: Any):
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = capacity
        params.n_threads = params.n_threads_batch = THREADS
        for name, value in settings.items():
            setattr(params, name, value)
        self.context = llama_cpp.llama_init_from_model(model, params)
        if not self.context:
            raise SystemExit(f"llama.cpp could not make a context with {settings}")
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def feed(self, ids: list[int], every_position: bool = False) -> np.ndarray:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if every_position:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode failed with status {status}")
        shape = (len(ids), self.vocabulary) if every_position else (self.vocabulary,)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape).copy()

    def rewind(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(self.memory, 0, length, -1)

    def save(self) -> ctypes.Array:
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self.context, 0))()
        llama_cpp.llama_state_seq_get_data(self.context, state, len(state), 0)
        return state

    def restore(self, state: ctypes.Array, sequence: int) -> None:
        if not llama_cpp.llama_state_seq_set_data(self.context, state, len(state), sequence):
            raise SystemExit("llama.cpp could not restore a saved cache")


class Peer:
    def __init__(self, path: Path):
        params = llama_cpp.llama_model_default_params()
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # A mapped file gets no huge pages.
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not self.model:
            raise SystemExit(f"llama.cpp could not load {path}")
        self.path = path
        self.sessions: list[Session] = []

    def build(self) -> str:
        flags = llama_cpp.llama_print_system_info().decode().strip(" |")
        return f"llama-cpp-python {llama_cpp.__version__}, {THREADS} threads, {flags}"

    def sizes(self) -> dict[str, float]:
        file = gguf.GGUFReader(self.path)
        is_tied = all(t.name != "output.weight" for t in file.tensors)
        tensors = [
            Tensor(
                int(t.n_elements),
                int(t.n_bytes),
                is_routed="_exps" in t.name,
                is_looked_up=t.name == "token_embd.weight" and not is_tied,
            )
            for t in file.tensors
        ]
        architecture = file.fields["general.architecture"].contents()
        used, held = (
            file.fields[f"{architecture}.{key}"].contents()
            for key in ("expert_used_count", "expert_count")
        )
        return sizes(tensors, used / held)

    def open(self, capacity: int, settings: dict[str, Any]) -> int:
        self.sessions.append(Session(self.model, capacity, **settings))
        return len(self.sessions) - 1

    def open_repeated(
        self, source: int, length: int, copies: int, capacity: int, settings: dict[str, Any]
    ) -> int:
        """Opens a session that holds the first `length` tokens of `source`, `copies` times over."""
        self.sessions[source].rewind(length)
        state = self.sessions[source].save()
        # Each copy arrives as a second sequence, moves to its positions, and joins the first.
        index = self.open(capacity, settings | {"n_seq_max": 2, "kv_unified": True})
        session = self.sessions[index]
        for copy in range(copies):
            session.restore(state, 1)
            llama_cpp.llama_memory_seq_add(session.memory, 1, 0, -1, copy * length)
            llama_cpp.llama_memory_seq_cp(session.memory, 1, 0, 0, -1)
            llama_cpp.llama_memory_seq_rm(session.memory, 1, 0, -1)
        return index

    def turn(self, session: int, start: int, steps: list[list[int]]) -> tuple[float, np.ndarray]:
        return timed_turn(self.sessions[session], start, steps)

    def logits(self, session: int, ids: list[int]) -> np.ndarray:
        """The logits after every one of `ids`, read from an empty cache."""
        self.sessions[session].rewind(0)
        return self.sessions[session].feed(ids, every_position=True)


@llama_cpp.llama_log_callback
def log_errors(level: int, text: bytes, _: Any) -> None:
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        sys.stderr.write(text.decode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("experts", choices=["Q8_0", "Q4_0"])
    args = parser.parse_args()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that llama.cpp prints may land among the replies.
    llama_cpp.llama_log_set(log_errors, None)
    llama_cpp.llama_backend_init()
    if not args.gguf.exists():
        convert(args.checkpoint, args.gguf, args.experts)
    peer = Peer(args.gguf)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(peer, method)(*arguments), replies)
            replies.flush()


if __name__ == "__main__":
    main()
