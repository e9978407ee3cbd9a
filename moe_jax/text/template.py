"""Finds a checkpoint's chat templates, and renders a conversation with one."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from moe_jax.text.dialect import SANDBOX, literal_text
from moe_jax.text.messages import Message
from moe_jax.text.settings import CONFIG, DamagedFile, read_bytes, read_object

_TEMPLATE_FILE = re.compile(r"chat_template\.jinja|additional_chat_templates/(.+)\.jinja")
# For each role, the turns that lead up to it.
_SAMPLE_ROLES = {
    "user": ["user"],
    "system": ["system"],
    "assistant": ["user", "assistant"],
    "tool": ["user", "assistant", "tool"],
}


class NoChatTemplate(ValueError):
    """The checkpoint is a base model, which continues text rather than answering it."""


def read_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """The sources by name. Template files overrule tokenizer_config.json altogether."""
    templates = {}
    for match in filter(None, map(_TEMPLATE_FILE.fullmatch, files)):
        try:
            templates[match[1] or "default"] = read_bytes(files, match[0]).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise DamagedFile(f"{match[0]} is not valid UTF-8: {error}") from None
    return templates or _stored_in(files, CONFIG) or _stored_in(files, "chat_template.json")


def _stored_in(files: Mapping[str, bytes], name: str) -> dict[str, str]:
    stored = read_object(files, name).get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(source, str) for source in templates.values()):
        raise DamagedFile(f"{name}: chat_template must be a string, or a list of named templates")
    return templates


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str], model: str):
        self._model = model
        with self._failures():
            self._template = SANDBOX.from_string(source, globals=dict(named_tokens))
            self.literal_text = literal_text(source)
        self._roles_with_parts = set(filter(self._reads_parts, _SAMPLE_ROLES))

    def render(self, inputs: Mapping[str, Any]) -> str:
        """`inputs` holds `messages`, and the template's other variables."""
        messages = [self._with_readable_content(message) for message in inputs["messages"]]
        if not all("content" in message for message in messages):
            # Templates differ in how they expect no content: absent, None (R1) or "" (Granite).
            for filler in ({}, {"content": None}):
                with contextlib.suppress(ValueError):
                    return self._render(inputs, [filler | message for message in messages])
            messages = [{"content": ""} | message for message in messages]
        return self._render(inputs, messages)

    def samples(self) -> Iterator[str]:
        """Plain conversations, which show what the template writes around each role's turn."""
        return filter(None, (self._sample(role, "text") for role in _SAMPLE_ROLES))

    def _with_readable_content(self, message: Message) -> dict[str, Any]:
        content = message.get("content")
        if isinstance(content, list | tuple) and message["role"] not in self._roles_with_parts:
            return {**message, "content": "".join(part["text"] for part in content)}
        return dict(message)

    def _reads_parts(self, role: str) -> bool:
        """A template that expects a string fails on a list, drops it, or prints it as data."""
        texts = ['first "part"\n1', 'second "part"\n2']
        sample = self._sample(role, [{"type": "text", "text": text} for text in texts])
        return all(text in sample for text in texts)

    def _sample(self, role: str, content: Any) -> str:
        """Empty if the template refuses it."""
        messages = [{"role": turn, "content": "text"} for turn in _SAMPLE_ROLES[role]]
        messages[-1]["content"] = content
        if role == "tool":
            messages[-1] |= {"name": "function", "tool_call_id": "123456789"}
        if role in ("system", "assistant"):
            messages.append({"role": "user", "content": "text"})
        inputs = {"tools": None, "documents": None, "add_generation_prompt": True}
        with contextlib.suppress(ValueError):
            return self._render(inputs, messages)
        return ""

    def _render(self, inputs: Mapping[str, Any], messages: list[dict[str, Any]]) -> str:
        with self._failures():
            return self._template.render(inputs, messages=messages)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template of {self._model} failed: {error}") from error
