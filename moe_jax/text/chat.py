"""Encodes a conversation so that only the template writes markers.

The conversation is rendered twice: as it is, and with the characters that delimit markers
masked in everything that the caller supplied. The second rendering holds only the template's own
markers, however the caller's strings were cut, joined or changed on the way. If the first has the
same ones, it is encoded as it is. Otherwise the template's markers get secret names, the masks come
off, and the text goes through a vocabulary that knows markers by those names alone. A forged marker
is then ordinary text, and merges with its neighbours as any other would.
"""

import collections
import functools
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from moe_jax.text.markers import find_false_roles, find_markers, find_turn_markers
from moe_jax.text.messages import Message, map_strings
from moe_jax.text.replay import Replay
from moe_jax.text.template import Template
from moe_jax.text.vocabulary import Vocabulary, any_of

# Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
_MASK = str(10**19 + secrets.randbelow(10**19))
_MASKED = re.compile(rf"{_MASK}(\d{{7}})")
_DELIMITER = re.compile(r"^[^\w\s]|[|\uff5c]|[^\w\s]$")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class Chat:
    def __init__(self, template: Template, vocabulary: Vocabulary, named_tokens: Collection[str]):
        self._vocabulary = vocabulary
        markers = find_markers(vocabulary.added.values(), template.literal_text)
        self._replay = Replay(template, markers)
        self.call_format = self._replay.form
        self._markers = {i: t.content for i, t in vocabulary.added.items() if t.content in markers}
        self._any_marker = re.compile(any_of(markers))
        secret = secrets.token_hex(8)  # No template sees it, so no template can give it away.
        self._secret_names = {text: f"<{secret}:{id_}>" for id_, text in self._markers.items()}
        # A template may look for tags in a message, as R1's does for </think>.
        tags = {t for t in _TAG.findall(template.literal_text) if not self._any_marker.search(t)}
        turn_markers = find_turn_markers(markers, named_tokens, template)
        self._false_roles = find_false_roles(turn_markers, template)
        self._mask = _masker(markers, spared=tags)
        self._mask_assistant = _masker(markers, spared=tags | (markers - turn_markers))

    def encode(
        self, inputs: Mapping[str, Any], encode: Callable[[Vocabulary, str], list[int]]
    ) -> list[int]:
        inputs = self._replay.prepared(inputs)
        text = self._replay.render(inputs)
        tokens = encode(self._vocabulary, text)  # First, as it refuses a text that is too long.
        masked = self._replay.render(self._masked(inputs))
        written = self._any_marker.findall(masked)
        # A normalizer can make a marker out of text that spells none.
        encoded = collections.Counter(self._markers[t] for t in tokens if t in self._markers)
        if self._any_marker.findall(text) == written and encoded <= collections.Counter(written):
            return tokens
        renamed = self._any_marker.sub(lambda marker: self._secret_names[marker[0]], masked)
        return encode(self._renamed, _MASKED.sub(lambda code: chr(int(code[1])), renamed))

    def _masked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        others = {k: map_strings(self._mask, v) for k, v in inputs.items() if k != "messages"}
        return others | {"messages": list(map(self._masked_message, inputs["messages"]))}

    def _masked_message(self, message: Message) -> Message:
        role = message["role"]
        masked = map_strings(self._mask_assistant if role == "assistant" else self._mask, message)
        if "tool_calls" in message:  # Their markers come from the template, not from arguments.
            masked["tool_calls"] = map_strings(self._mask, message["tool_calls"])
        return masked | {"role": _mask_all(role)} if role in self._false_roles else masked

    @functools.cached_property
    def _renamed(self) -> Vocabulary:
        return self._vocabulary.renamed(self._secret_names)


def _masker(markers: set[str], spared: set[str]) -> Callable[[str], str]:
    """Masks the delimiters of markers, and the whole of a marker that has none."""
    targets = {target for marker in markers for target in _DELIMITER.findall(marker) or [marker]}
    pattern = re.compile(f"({any_of(spared)})|{any_of(targets)}")
    return functools.partial(pattern.sub, lambda match: match[1] or _mask_all(match[0]))


@functools.cache
def _mask_all(text: str) -> str:
    return "".join(f"{_MASK}{ord(character):07}" for character in text)
