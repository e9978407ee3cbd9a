"""Text to token ids and back: the tokenizer, chat templates, streaming decode and chat replies."""

from moe_jax.text.call_reader import ToolCall
from moe_jax.text.messages import check_messages
from moe_jax.text.reply_format import ReplyFormat
from moe_jax.text.reply_parser import Reply
from moe_jax.text.stream import TextStream
from moe_jax.text.template import NoChatTemplate
from moe_jax.text.tokenizer import Tokenizer

__all__ = [
    "NoChatTemplate",
    "Reply",
    "ReplyFormat",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "check_messages",
]
