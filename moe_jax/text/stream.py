"""A request's text as its tokens arrive, up to the first stop string."""

from collections.abc import Sequence

from moe_jax.text.tokenizer import Tokenizer


class TextStream:
    """Holds back unfinished characters, and whatever may yet become a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop_strings: Sequence[str], prompt: Sequence[int] = ()
    ):
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._decode = tokenizer.streaming_decoder()
        self._tokens: list[int] = []
        self._decoded = 0  # Characters.
        self._held = ""

    def push(self, token: int) -> str:
        """The text that can be shown now."""
        self._tokens.append(token)
        return self._release(self._decode(token))

    def flush(self) -> str:
        """The rest, once no token will follow."""
        if self.stopped:
            return ""
        shown = self._release(self._tokenizer.decode(self._tokens)[self._decoded :])
        return shown + self._held

    def _release(self, piece: str) -> str:
        self._decoded += len(piece)
        text = self._held + piece
        if starts := [text.find(stop) for stop in self._stop_strings if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        end = 0
        while end < len(text) and not any(s.startswith(text[end:]) for s in self._stop_strings):
            end += 1
        self._held = text[end:]
        return text[:end]
