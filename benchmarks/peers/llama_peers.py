"""llama.cpp and ik_llama.cpp, each run by `llama_driver.cc` in a process of its own."""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

LLAMA, IK = "llama.cpp", "ik_llama.cpp"
# The type of the peers' routed experts that stands against each of our `quantize` options.
EXPERT_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
THREADS = len(os.sched_getaffinity(0))

# The caller's own values of these come first.
_ENVIRONMENT = {
    "OMP_PROC_BIND": "true",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages, as our weights have.
}
_DRIVER = Path(__file__).with_name("llama_driver.cc")

Settings = Mapping[str, int]  # Fields of `llama_model_params` or `llama_context_params`.
Step = Sequence[Sequence[int]]  # The new tokens of each sequence.


class Build:
    """A peer's CMake build folder, with shared libraries. The driver is compiled against it."""

    def __init__(self, peer: str, build: Path, folder: Path):
        self.peer, self._folder = peer, folder
        self._library = next(build.resolve().rglob("libllama.so"), None)
        if self._library is None or not (cache := build / "CMakeCache.txt").is_file():
            raise SystemExit(f"{build} is not a CMake build folder that holds libllama.so")
        options = dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))
        if options.get("GGML_NATIVE") != "ON":
            raise SystemExit(f"{build} was not built for this processor: GGML_NATIVE is off")
        self._ggml = sorted(build.resolve().rglob("libggml*.so"))
        self.driver = folder / f"driver-{peer}"
        source, libraries = Path(options["CMAKE_HOME_DIRECTORY"]), [self._library, *self._ggml]
        command = [options["CMAKE_CXX_COMPILER"], "-std=c++17", "-O1", "-w", _DRIVER, *libraries]
        command += [f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}"]
        command += [f"-Wl,-rpath,{library.parent}" for library in libraries]
        folder.mkdir(parents=True, exist_ok=True)
        if subprocess.run([*command, *["-DIK"] * (peer == IK), "-o", self.driver]).returncode:
            raise SystemExit(f"{_DRIVER.name} does not compile against {build} as {peer}")

    def gguf(self, model: str, checkpoint: Path, weights: str) -> Path:
        """The checkpoint as a GGUF file. If there is none yet, this peer's quantizer makes it."""
        path = self._folder / f"{model}-{EXPERT_TYPES[weights].lower()}.gguf"
        if not path.exists():
            from gguf_conversion import convert  # Only this needs the package gguf.

            print(f"writing {path}", flush=True)
            convert(checkpoint, path, EXPERT_TYPES[weights], ctypes.CDLL(str(self._library)))
        return path

    @contextlib.contextmanager
    def load(self, gguf: Path, settings: Settings) -> Iterator["Model"]:
        command, pipe = [self.driver, gguf, *_words(settings)], subprocess.PIPE
        environment = _ENVIRONMENT | os.environ
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as run:
            yield Model(self.peer, run)


class Model:
    def __init__(self, peer: str, process: subprocess.Popen[str]):
        self.peer, self._process = peer, process

    def ask(self, *words: object) -> list[str]:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(*words, file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"{self.peer} ended with status {self._process.wait()}")
        return reply.split()


class Context:
    """A float16 cache for `sequences` sequences, of `capacity` tokens in all."""

    def __init__(self, model: Model, settings: Settings, capacity: int, sequences: int = 1):
        sizes = {"n_ctx": capacity, "n_seq_max": sequences, "n_threads": THREADS}
        self._model = model
        [self._number] = model.ask("open", *_words({**sizes, **settings}))

    def run(self, steps: Sequence[Step]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each step's seconds, and its most likely next token for each sequence."""
        reply = self._model.ask("run", self._number, *(n for step in steps for n in _numbers(step)))
        table = np.array(reply, float).reshape(len(steps), -1)
        return table[:, 0], table[:, 1:].astype(int)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """After every one of `tokens`, read from an empty cache."""
        self.clear()
        with tempfile.NamedTemporaryFile() as file:
            self._model.ask("logits", self._number, *_numbers([tokens]), file.name)
            return np.fromfile(file.name, np.float32).reshape(len(tokens), -1)

    def repeat(self, copies: int) -> None:
        """Later tokens of the first sequence attend to this many copies of those it has now."""
        self._model.ask("repeat", self._number, copies)

    def clear(self) -> None:
        self._model.ask("clear", self._number, 0)


def _words(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in (name, str(int(value)))]


def _numbers(step: Step) -> list[int]:
    pairs = [(sequence, token) for sequence, tokens in enumerate(step) for token in tokens]
    return [len(pairs), *(number for pair in pairs for number in pair)]
