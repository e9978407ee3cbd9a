"""Engines for tests: a real one whose programs all tests share, and one with a toy model."""

import contextlib
import sys
import zlib
from pathlib import Path

import jax
import numpy as np

import moe_jax as mj
from moe_jax import serving
from moe_jax.serving.runner import Runner
from moe_jax.serving.second_pass import second_pass_program
from tests.models.helpers import forward, loaded

VOCAB_SIZE = 67
_LOGITS = 2 * np.random.default_rng(0).standard_normal((101, VOCAB_SIZE), np.float32)
SOURCE = str(Path(serving.__file__).parent)


def small_engine(model=None, **options):
    """With twelve slots in all, it has few shapes."""
    options = {"max_batch": 2, "page_size": 4, "num_pages": 3} | options
    return mj.Engine(model or loaded("deepseek_v3"), **options)


def assert_greedy(model, prompts, completions, length=21):
    """Each new token is the likeliest after all before it."""
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = np.resize(prompt + completion.tokens, (2, length)).astype(np.int32)
        likeliest = np.asarray(forward(model, tokens))[0].argmax(-1)
        assert completion.tokens == likeliest[len(prompt) - 1 :][: len(completion.tokens)].tolist()


def assert_every_page_is_back(engine):
    assert engine.unfinished == 0
    for lane in engine._loop.lanes:
        assert len(lane) == 0
        assert sorted([*lane.pool._blank, *lane.pool._idle]) == [*range(lane.pool.num_pages)]
        assert not any(lane.pool._users)


def finish(engine):
    updates = []
    while engine.unfinished:
        updates += engine.step()
    return updates


@contextlib.contextmanager
def watching(strike=None):
    """Collects the engine's lines as they run, and interrupts before the one with this index."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        # Python ignores what is raised while it closes a generator.
        if event == "line" and frame.f_code.co_name != "<genexpr>":
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) - 1 == strike:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


@contextlib.contextmanager
def compiling_nothing():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []


def toy_token(tokens):
    return zlib.crc32(np.asarray(tokens, np.int32).tobytes()) % VOCAB_SIZE


def toy_logits(tokens):
    """`toy_token` is the likeliest."""
    checksum = zlib.crc32(np.asarray(tokens, np.int32).tobytes())
    logits = _LOGITS[checksum % len(_LOGITS)].copy()
    logits[toy_token(tokens)] = logits.max() + 0.5
    return logits


def toy_completion(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(toy_token(tokens))
    return tokens[len(prompt) :]


class ToyRunner(Runner):
    """Its cache holds token ids, and the next token is a checksum of all that a sequence's pages
    hold. So any wrong page shows, and there is nothing to compile but the second pass, which is
    the real one. Only that draws at random."""

    is_cpu = True

    def __init__(self, model, page_size, step_tokens, lanes, logits_of=toy_logits):
        super().__init__(model, page_size, None)
        self.step_tokens, self.lanes = step_tokens, lanes
        self._logits_of = logits_of
        self.computed = self.drawn = self.compilations = 0

    def launch(self, shape, batches):
        sampled = np.zeros((self.lanes, shape.outputs), np.int32)
        logits = np.zeros((*sampled.shape, VOCAB_SIZE), np.float32)
        for lane, batch in enumerate(batches):
            inputs, cache = shape.unpack(shape.pack(batch)), self.cache.tokens[lane]
            q_lens = np.minimum(inputs.kv_lens, 1) if shape.is_decoding else inputs.q_lens
            assert q_lens.sum() <= self.step_tokens
            self.computed += q_lens.sum()
            slots = inputs.block_table[..., None] * self.page_size + np.arange(self.page_size)
            held = [row.ravel()[:length] for row, length in zip(slots, inputs.kv_lens, strict=True)]
            written = np.concatenate([s[len(s) - n :] for s, n in zip(held, q_lens, strict=True)])
            assert len(set(written)) == len(written)
            cache[written] = inputs.tokens[: len(written)]
            seen = [
                s[: len(s) - back]
                for s, n in zip(held, q_lens, strict=True)
                for back in range(n)[::-1]
            ]
            for output, (index, position) in enumerate(inputs.draws[:, :2]):
                if index >= 0:
                    assert position == len(seen[index])
                    logits[lane, output] = row = self._logits_of(cache[seen[index]])
                    sampled[lane, output] = -1 if np.isnan(row).any() else row.argmax()
                    self.drawn += 1
        self._drawn = logits, sampled
        return sampled

    def _put(self, parts):
        return parts

    def _second_pass(self, shape, edits, *inputs):
        run = second_pass_program(None, jax.P(), is_cpu=self.is_cpu)
        return np.stack([*map(run, *self._drawn, map(type(edits), *edits), *inputs)])

    def _new_cache(self):
        return ToyCache(np.full((self.lanes, self.num_pages * self.page_size), -1))

    def _with_more_pages(self, cache, count):
        widths = [(0, 0), (0, count * self.page_size)]
        return ToyCache(np.pad(cache.tokens, widths, constant_values=-1))

    def _compile(self, shape):
        self.compilations += 1


class ToyCache:
    def __init__(self, tokens):
        self.tokens = tokens

    def is_deleted(self):
        return False


def toy_engine(
    model=None,
    *,
    max_batch=4,
    page_size=4,
    num_pages=None,
    step_tokens=8,
    lanes=1,
    speculate=None,
    logits_of=toy_logits,
):
    engine = mj.Engine.__new__(mj.Engine)
    runner = ToyRunner(model or loaded("deepseek_v3"), page_size, step_tokens, lanes, logits_of)
    engine._start(runner, max_batch, num_pages, speculate)
    return engine
