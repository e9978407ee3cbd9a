"""Which added tokens are markers, which only a chat template may write."""

import re
from collections.abc import Collection

from moe_jax.text.template import Template
from moe_jax.text.vocabulary import AddedToken

_BETWEEN_BARS = re.compile("<[|\uff5c].+[|\uff5c]>")
_ROLES = ("system", "developer", "user", "assistant", "observation")
_ROLE = re.compile("|".join(_ROLES), re.IGNORECASE)
# Templates write these around turns too, but they belong to what the model says.
_WITHIN_A_TURN = re.compile("think|tool.?call", re.IGNORECASE)
THINK = ("<think>", "</think>")


def find_markers(added: Collection[AddedToken], template_text: str) -> set[str]:
    """The special tokens, and those that DeepSeek and others use as such without the flag.

    The other added tokens are ordinary vocabulary: words, symbols and runs of spaces.
    """

    def is_marker(text: str) -> bool:
        is_tag = re.search(r"\w", text) and re.search(r"[^\w\s]|_", text)
        in_use = text in template_text or _ROLE.search(text) or _BETWEEN_BARS.match(text)
        return bool(is_tag and (in_use or text in THINK))

    return {token.content for token in added if token.special or is_marker(token.content)}


def find_turn_markers(markers: set[str], named: Collection[str], template: Template) -> set[str]:
    """Those that open or close a turn. The rest may be replayed in an assistant's message."""
    samples = "\n".join(template.samples())
    return {
        marker
        for marker in markers
        if marker in named or _ROLE.search(marker) or marker in samples or not samples
        if not _WITHIN_A_TURN.search(marker)
    }


def find_false_roles(turn_markers: set[str], template: Template) -> set[str]:
    """Words such as "end", from which a template that writes `<|{{ role }}|>` makes a marker."""
    words = {re.sub(r"^\W+|\W+$", "", marker) for marker in turn_markers}
    return words - {*_ROLES, "tool", *template.literal_text.splitlines()}
