"""Constrains a request's tokens to a JSON schema, a regular expression or a grammar.

compiler = GrammarCompiler(tokenizer, vocab_size, eos_tokens)  # One for an engine.
matcher = compiler.compile(regex="yes|no")  # One for a sequence; `copy` makes more.
matcher.fill_mask(row)  # Sample among these,
matcher.consume(token)  # and go on until `matcher.finished` or an end-of-sequence token.
"""

import copy
import functools
import marshal
import re
import signal
import subprocess
import sys
import threading
import types
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Integer, UInt32

from moe_jax.serving import grammar_trial
from moe_jax.text import Tokenizer
from moe_jax.text.reply_grammar import GENERATED
from moe_jax.text.schema import MAX_GRAMMAR_LENGTH, MAX_REGEX_LENGTH, CheckedSchema, json_rule

if TYPE_CHECKING:
    import llguidance

# Otherwise, where the text is fixed, a mask allows only one way to cut it into tokens.
_ANY_TOKENIZATION = '\n%llguidance {"no_forcing": true}'
# Processor time, not the clock's, so that load does not set the processes of a mesh at odds.
_TRIAL_SECONDS = 2
_TRIALS_REMEMBERED = 256
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)
_CONTROL = b"\xff"  # llguidance's prefix for a token that is no text.


def mask_words(vocab_size: int) -> int:
    """The length of a mask. Token t is bit `t % 32` of word `t // 32`."""
    return -(-vocab_size // 32)


class GrammarCompiler:
    """Costs nothing until the first `compile` indexes the vocabulary. Any thread may call it.

    Args:
        vocab_size: the model's. Ids that the tokenizer lacks are never allowed.
        eos_tokens: with the tokenizer's own, these are allowed wherever the text is complete, and
            nowhere else.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int] = ()):
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_tokens = {t for t in (*eos_tokens, *tokenizer.eos_tokens) if t < vocab_size}
        self._lock = threading.Lock()

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        grammar: str | None = None,
    ) -> "Matcher":
        """A matcher at the start of the text. Give one of the three.

        A marker is never allowed as text. A `grammar` may name one, as `<think>` or `<[id]>`.

        Raises:
            ValueError: starting with the option's name, if it is invalid, unsupported,
                unsatisfiable or too large.
            RuntimeError: if the process that tries a new constraint first could not do its work.
        """
        import llguidance

        options = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        given = [name for name, value in options.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"{' and '.join(given or options)}: give exactly one of them")
        [name] = given
        try:
            lark = _as_lark(name, options[name]) + _ANY_TOKENIZATION
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
        with self._lock:
            vocabulary, sketch = self._vocabularies
        if fault := _fault_in_a_trial(lark, sketch):
            raise ValueError(f"{name} is too complex: compiling it {fault}")
        limits = llguidance.LLParserLimits(
            max_items_in_row=grammar_trial.ROW_ITEMS, verbose_errors=False
        )
        inner = llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits)
        if warnings := inner.get_grammar_warnings():
            raise ValueError(f"{name} cannot be enforced in full: {warnings[0]}")
        is_generated = grammar is None or grammar.startswith(GENERATED)
        matcher = Matcher(inner, name, is_generated, self._usable(grammar or ""), self._eos_tokens)
        # A first step shows whether anything matches, and whether it can be taken back.
        matcher.fill_mask(mask := np.empty(mask_words(self._vocab_size), "<u4"))
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        if not matcher.check_draft(allowed[~np.isin(allowed, list(self._eos_tokens))][:1].tolist()):
            raise ValueError(f"{name} matches only the empty text")
        return matcher

    def _usable(self, grammar: str) -> UInt32[np.ndarray, " words"]:
        """Leaves out the markers that a grammar does not name, which its `~` would let through."""
        usable = np.arange(32 * mask_words(self._vocab_size)) < self._vocab_size
        named = set(re.findall(r"<[^<>\s]+>", grammar))
        for text, token in self._tokenizer.markers.items():
            if token < self._vocab_size:
                usable[token] = text in named or f"<[{token}]>" in named
        usable[list(self._eos_tokens)] = False
        return np.packbits(usable, bitorder="little").view("<u4")

    @functools.cached_property
    def _vocabularies(self) -> tuple["llguidance.LLTokenizer", tuple[tuple[int, bytes], ...]]:
        """The whole, and for trials the single bytes and markers, which are quick to index."""
        import llguidance

        markers = self._tokenizer.markers
        tokens = [
            b"" if piece.startswith(_CONTROL) else piece  # That byte is in no UTF-8 text.
            for piece in self._tokenizer.token_bytes(self._vocab_size)
        ]
        for token in self._eos_tokens:
            tokens[token] = _CONTROL + b"<eos>"
        for text, token in markers.items():
            if token < self._vocab_size:
                tokens[token] = _CONTROL + text.encode()
        # llguidance gets an end token past the model's, and `Matcher` deals with the real ones.
        tokens.append(_CONTROL + b"<end>")
        source = _Unsplittable(tokens=tokens, eos_token_id=len(tokens) - 1, bos_token_id=None)
        sketch = tuple((t, p) for t, p in enumerate(tokens) if len(p) == 1 or p[:1] == _CONTROL)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source)), sketch


class _Unsplittable(types.SimpleNamespace):
    """llguidance wants a way to encode text, which masks of any tokenization do not use."""

    def __call__(self, text: bytes) -> list[int]:
        return []


class Matcher:
    """One sequence's place in a grammar. One thread at a time may use it."""

    def __init__(
        self,
        inner: "llguidance.LLMatcher",
        option: str,
        is_generated: bool,
        usable: UInt32[np.ndarray, " words"],
        eos_tokens: set[int],
    ):
        self._inner, self._option, self._is_generated = inner, option, is_generated
        self._usable, self._eos_tokens = usable, eos_tokens
        self._ends = 0  # The end-of-sequence tokens consumed, which `_inner` never sees.

    @property
    def complete(self) -> bool:
        """Whether the text may end here."""
        return self._inner.is_accepting()

    @property
    def finished(self) -> bool:
        """Whether it must: the mask has only the end-of-sequence tokens, if the model has any."""
        return self._ends > 0 or (self._inner.is_stopped() and self.complete)

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        return other

    def fill_mask(self, mask: Integer[np.ndarray, " words"]) -> None:
        """Sets the bits of the tokens that may come next, in a row of int32 or uint32.

        Raises:
            ValueError: if the grammar turns out too complex here. The matcher is then of no use.
        """
        words = mask.view(np.uint32)
        if self._ends:
            words[:] = 0
        else:
            words[:] = np.frombuffer(self._inner.compute_bitmask(), "<u4", len(words))
            self._raise_any_error()
            words &= self._usable
        if self.complete:
            for token in self._eos_tokens:
                words[token // 32] |= 1 << token % 32
        elif not words.any():
            raise ValueError(f"{self._option} is unsatisfiable: no token can continue the text")

    def consume(self, token: int) -> None:
        """Raises ValueError if the token is not allowed."""
        if not self._advance(int(token)):
            raise ValueError(f"{self._option} does not allow token {token} here")

    def roll_back(self, count: int) -> None:
        """Takes back the last `count` tokens consumed."""
        ends = min(count, self._ends)
        self._ends -= ends
        if count > ends:
            self._inner.rollback(count - ends)
            self._raise_any_error()

    def check_draft(self, draft: Sequence[int]) -> int:
        """How many of these tokens, from the first on, could be consumed. It consumes none."""
        count = 0
        while count < len(draft) and self._advance(int(draft[count])):
            count += 1
        self.roll_back(count)
        return count

    def _advance(self, token: int) -> bool:
        if token in self._eos_tokens and self.complete:
            self._ends += 1
            return True
        word, bit = divmod(token, 32)
        if self._ends or not (0 <= word < len(self._usable) and self._usable[word] >> bit & 1):
            return False
        consumed = self._inner.try_consume_tokens([token])
        self._raise_any_error()
        return consumed == 1

    def _raise_any_error(self) -> None:
        if not self._inner.is_error():
            return
        # After the cause come an excerpt of the grammar, or a backtrace.
        cause = re.split(r"\n *\d+ \| |\n<", self._inner.get_error())[0]
        if self._is_generated:  # The places are in a text that the caller never saw.
            cause = re.sub(r"\bat \d+\(\d+\): |\n *while processing .*", "", cause)
        cause = "it is unsatisfiable" if cause == "NoExtensionBias" else cause
        cause = cause.partition(" Enable 'coerce_one_of'")[0]
        cause = cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}"
        raise ValueError(f"{self._option} cannot be enforced: {cause}")


@functools.lru_cache(_TRIALS_REMEMBERED)
def _fault_in_a_trial(lark: str, sketch: tuple[tuple[int, bytes], ...]) -> str | None:
    """llguidance has no limit on much of its work or on its recursion, and cannot be stopped."""
    import llguidance

    trial = subprocess.run(
        [sys.executable, "-P", "-S", grammar_trial.__file__],
        input=marshal.dumps((llguidance.__path__[0], _TRIAL_SECONDS, dict(sketch), lark)),
        capture_output=True,
        start_new_session=True,  # Out of Ctrl-C's reach, so that a server can finish its requests.
    )
    if trial.stdout == grammar_trial.SURVIVED:
        return None
    if -trial.returncode == signal.SIGXCPU:
        return f"takes more than {_TRIAL_SECONDS} seconds"
    if -trial.returncode in _FAULTS:
        return "runs out of stack or memory"
    raise RuntimeError(
        f"the process that tries a new constraint ended with status {trial.returncode}: "
        f"{trial.stderr.decode(errors='replace')[-500:]}"
    )


def _as_lark(option: str, value: Any) -> str:
    import llguidance

    if option == "json_schema":
        return f"start: {json_rule(CheckedSchema(value).root)}"
    if not isinstance(value, str):
        raise ValueError(f"must be a string, got {value!r:.60}")
    if len(value) > (limit := MAX_REGEX_LENGTH if option == "regex" else MAX_GRAMMAR_LENGTH):
        raise ValueError(f"has {len(value):,} characters; the limit is {limit:,}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"is not valid Unicode at character {error.start}") from None
    if option == "grammar":
        if re.search(r"^ *[\w-]+ *\[[^\]\n]*\btemperature\s*=", value, re.MULTILINE):
            raise ValueError("sets a rule's temperature, which is unsupported")
        return value
    if (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("ends in a backslash that escapes nothing")
    return f"start: /{llguidance.regex_to_lark(value, 'd') or '()'}/"
