"""How responses write tokens and their log-probabilities."""

from moe_jax.serving.results import Update
from moe_jax.text import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the log of 0, which JSON cannot hold.


class Speller:
    """Without a tokenizer, a token is spelled as its id and a space, as the commands print it."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int):
        self._tokenizer = tokenizer
        if tokenizer:
            self._bytes = tokenizer.token_bytes(vocab_size)
        else:
            self._bytes = [b"%d " % token for token in range(vocab_size)]

    def text_of(self, update: Update) -> str:
        return self.spell(update.token or 0) if update.text is None else update.text

    def spell(self, token: int) -> str:
        """As in OpenAI's API, a token that is part of a character is written by its bytes."""
        try:
            return self._bytes[token].decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes[token])

    def is_control(self, token: int) -> bool:
        return bool(self._tokenizer and self._tokenizer.control_token(self.spell(token)) == token)

    def bytes_of(self, token: int) -> bytes:
        """What it adds to a text."""
        return b"" if self.is_control(token) else self._bytes[token]


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
