"""Checks a prompt and its options against the model and the cache, and makes their requests."""

import numpy as np
from jaxtyping import UInt32

from moe_jax.serving.grammar import GrammarCompiler, Matcher
from moe_jax.serving.lengths import default_length, require_room
from moe_jax.serving.loop import Loop
from moe_jax.serving.options import CONSTRAINTS, DEFAULT_MAX_TOKENS, CheckedOptions, Prompt
from moe_jax.serving.request import Request, RequestGroup
from moe_jax.serving.results import Update
from moe_jax.text.encoder import TextEncoder


class Intake:
    """Any thread may call it. Encoding and compiling constraints hold up no step."""

    def __init__(self, encoder: TextEncoder, loop: Loop):
        self.issued = 0  # How many numbers.
        self._encoder, self._loop, self._config = encoder, loop, encoder.config
        self._tokenizer = tokenizer = encoder.tokenizer
        self._eos_tokens = self._config.eos_tokens + (tokenizer.eos_tokens if tokenizer else ())
        size = self._config.vocab_size
        self._grammars = GrammarCompiler(tokenizer, size, self._eos_tokens) if tokenizer else None

    def requests(
        self,
        name: str,
        prompt: Prompt,
        options: CheckedOptions,
        key: UInt32[np.ndarray, "2"],
        mailbox: list[Update],
    ) -> list[Request]:
        """One for each of the `n` completions. `name` stands for the prompt in messages."""
        encoder, size = self._encoder, self._config.vocab_size
        ids = encoder.prompt(prompt) if isinstance(prompt, str) else prompt
        if not (tokens := encoder.checked_ids(name, ids, "a string or a list of token ids")):
            raise ValueError(f"{name} is empty")
        for option in ("stop_token_ids", "logit_bias"):
            if (token := max(map(int, options[option] or ()), default=0)) >= size:
                raise ValueError(f"{option} has token id {token}, outside the vocabulary of {size}")
        stop = (options["stop"],) if isinstance(options["stop"], str) else tuple(options["stop"])
        options = {**options, "stop": stop, "max_tokens": self._max_tokens(name, tokens, options)}
        constraint = self._constraint(options)
        ends = self._end_tokens(stop, options["stop_at_eos"] or constraint is not None)
        with self._loop.lock:
            number, self.issued = self.issued, self.issued + 1
        group = RequestGroup(
            number, tokens, options, size, ends, self._tokenizer, constraint, mailbox
        )
        return [Request(group, index, _key_of(index, key)) for index in range(options["n"])]

    def _max_tokens(self, name: str, prompt: list[int], options: CheckedOptions) -> int:
        page_size, num_pages = self._loop.runner.page_size, self._loop.size.fixed
        if (most := options["max_tokens"]) is None:
            room = self._encoder.room_after(prompt)
            if num_pages is not None:
                room = min(room, num_pages * page_size - len(prompt) + 1)
            most = default_length(DEFAULT_MAX_TOKENS, room, options)
        require_room(self._encoder, name, prompt, {**options, "max_tokens": most})
        needed = -(-(len(prompt) + most - 1) // page_size)
        if num_pages is not None and needed > num_pages:
            why = ", and one device holds all of a request's" if self._loop.runner.lanes > 1 else ""
            raise ValueError(
                f"{name} ({len(prompt):,} tokens) with max_tokens={most} needs {needed} "
                f"pages of {page_size}, but num_pages={num_pages}{why}"
            )
        return int(most)

    def _constraint(self, options: CheckedOptions) -> Matcher | None:
        given = {name: options[name] for name in CONSTRAINTS if options[name] is not None}
        if not given:
            return None
        if self._grammars is None:
            raise ValueError(f"{min(given)} needs a tokenizer, and the model has none")
        return self._grammars.compile(**given)

    def _end_tokens(self, stop: tuple[str, ...], ends_at_eos: bool) -> frozenset[int]:
        tokens = frozenset(self._eos_tokens if ends_at_eos else ())
        if not stop:
            return tokens
        if self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and the model has none")
        # A control token has no text in which a stop string could be found.
        return tokens | {t for t in map(self._tokenizer.control_token, stop) if t is not None}


def _key_of(index: int, key: UInt32[np.ndarray, "2"]) -> UInt32[np.ndarray, "2"]:
    """The first completion draws what it would with n=1."""
    return np.random.SeedSequence([*key.tolist(), index]).generate_state(2) if index else key
