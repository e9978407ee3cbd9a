"""Text to token ids and back: the tokenizer, chat templates and streaming decode."""

from moe_jax.text.messages import check_messages
from moe_jax.text.stream import TextStream
from moe_jax.text.template import NoChatTemplate
from moe_jax.text.tokenizer import Tokenizer

__all__ = ["NoChatTemplate", "TextStream", "Tokenizer", "check_messages"]
