"""`mj.Engine` and the peers' contexts take turns at the same tokens."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from llama_peers import Context

import moe_jax as mj
from moe_jax.measure.bench.limits import Probe
from moe_jax.measure.bench.results import OURS
from moe_jax.measure.timing import seconds_of

# Both sides' threads spin for some milliseconds after their last work, and then sleep.
_PAUSE_SECONDS = 0.05
# A setting drops out when its best round is under this share of the fastest setting's median.
_HOPELESS = 0.8
READ = "reading memory"

Rates = dict[str, list[float]]
Peers = Mapping[str, Context]


def take_turns(turns: Mapping[str, Callable[[], float]], rounds: int) -> Rates:
    """Each turn returns its rate. A first round, which compiles and touches memory, is left out."""
    rates: Rates = {name: [] for name in turns}
    running = dict(turns)
    for done in range(rounds + 1):
        for name, turn in running.items():
            time.sleep(_PAUSE_SECONDS)
            rates[name].append(turn())
        peers = [name for name in running if name not in (OURS, READ)]
        if done and peers:
            fastest = max(statistics.median(rates[name]) for name in peers)
            for name in peers:
                if max(rates[name]) < _HOPELESS * fastest:
                    del running[name]
    return {name: found[1:] for name, found in rates.items()}


def prefill(engine: mj.Engine, peers: Peers, prompts: Sequence[list[int]]) -> Rates:
    """A round for each prompt after the first. No two may share a page of the engine's cache."""

    def ours(prompt: list[int]) -> float:
        return seconds_of(lambda: engine.generate([prompt], max_tokens=1))

    def theirs(context: Context, prompt: list[int]) -> float:
        context.clear()
        return context.run([[prompt]])[0].item()

    def turn(seconds: Callable[[list[int]], float]) -> Callable[[], float]:
        return (len(prompt) / seconds(prompt) for prompt in prompts).__next__

    turns = {name: turn(functools.partial(theirs, context)) for name, context in peers.items()}
    return take_turns({OURS: turn(ours), **turns}, len(prompts) - 1)


@dataclasses.dataclass
class Decoding:
    """Requests that go on from round to round. The peers are fed the tokens that the engine chose.

    The engine reads each prompt `copies` times over. A peer reads it once and copies its cache,
    which saves minutes and leaves each later step the same work.
    """

    engine: mj.Engine
    peers: Peers
    prompts: Sequence[list[int]]
    copies: int
    steps: int  # Timed in a turn, after one more that wakes the threads.

    def race(self, rounds: int, read: Probe) -> tuple[Rates, dict[str, float]]:
        """Returns the rates, and how often each peer would have chosen the engine's token."""
        self._start(max_tokens=(rounds + 2) * (self.steps + 1))
        self._is_same: dict[str, list[np.ndarray]] = {name: [] for name in self.peers}
        turns = {name: functools.partial(self._theirs, name) for name in self.peers}
        probe = {READ: lambda: read.work / seconds_of(read.run)}
        rates = take_turns({OURS: self._ours, **probe, **turns}, rounds)
        for request in self._made:
            self.engine.cancel(request)
        return rates, {name: float(np.mean(same)) for name, same in self._is_same.items()}

    def _start(self, max_tokens: int) -> None:
        add = functools.partial(self.engine.add, max_tokens=max_tokens, stop_at_eos=False)
        self._made: dict[int, list[int]] = {add(p * self.copies): [] for p in self.prompts}
        while not all(self._made.values()):
            self._step()
        so_far = [p + made[:-1] for p, made in zip(self.prompts, self._made.values(), strict=True)]
        for context in self.peers.values():
            context.run([so_far])
            context.repeat(self.copies)

    def _step(self) -> None:
        for update in self.engine.step():
            if update.token is None:
                raise SystemExit(f"a request failed: {update.completion}")
            self._made[update.request].append(update.token)

    def _ours(self) -> float:
        self._step()
        return self._rate(seconds_of(lambda: [self._step() for _ in range(self.steps)]))

    def _theirs(self, name: str) -> float:
        tokens = np.array([made[-self.steps - 2 :] for made in self._made.values()]).T
        seconds, likeliest = self.peers[name].run(tokens[:-1, :, None].tolist())
        self._is_same[name].append(likeliest == tokens[1:])
        return self._rate(seconds[1:].sum())

    def _rate(self, seconds: float) -> float:
        return len(self.prompts) * self.steps / seconds
