"""A request's text as its tokens arrive, up to the first stop string."""

from collections.abc import Sequence

from moe_jax.text.tokenizer import Tokenizer


class TextStream:
    """Holds back unfinished characters, and whatever may yet become a stop string.

    The text continues `prompt`, which decides whether the first token keeps its space.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_strings: Sequence[str], prompt: Sequence[int] = ()
    ):
        self.stopped = False
        self.may_stop = True  # While it is false, stop strings are text like any other.
        self._stop_strings = stop_strings
        self._detokenizer = tokenizer.detokenizer(prompt)
        self._held = ""

    def push(self, token: int) -> str:
        """The text that can be shown now."""
        return self._release(self._detokenizer.push(token))

    def flush(self) -> str:
        """The rest, once no token will follow."""
        shown = self._release(self._detokenizer.flush())
        held, self._held = self._held, ""
        return shown + held

    def _release(self, piece: str) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        # One that lies within the held text came while it could not stop.
        found = (text.find(s, max(len(self._held) - len(s) + 1, 0)) for s in self._stop_strings)
        if self.may_stop and (starts := [start for start in found if start >= 0]):
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        end = 0
        while end < len(text) and not any(s.startswith(text[end:]) for s in self._stop_strings):
            end += 1
        self._held = text[end:]
        return text[:end]
