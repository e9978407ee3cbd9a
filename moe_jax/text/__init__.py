"""Text to token ids and back: the tokenizer, chat templates and streaming decode."""

from moe_jax.text.stream import TextStream
from moe_jax.text.tokenizer import NoChatTemplate, Tokenizer, check_messages

__all__ = ["NoChatTemplate", "TextStream", "Tokenizer", "check_messages"]
