"""Checks a conversation, and turns it into the plain data that a template sees."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Message = Mapping[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Arguments of transformers' apply_chat_template, which as variables would be ignored or misread.
_NOT_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
}


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise ValueError(f"messages must be a non-empty list, got {messages!r:.60}")
    for message in messages:
        # Only an assistant, when it calls tools, has reason to leave its content out.
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and ("content" in message or message["role"] == "assistant")
        ):
            raise ValueError(
                f'each message needs the strings "role" and "content", got {message!r:.60}'
            )
        content = message.get("content")
        if isinstance(content, list | tuple):
            for part in content:
                if not _is_text_part(part):
                    raise ValueError(
                        f'each part must be {{"type": "text", "text": "..."}}, got {part!r:.60}'
                    )
        elif not isinstance(content, str | None):
            raise ValueError(
                f'"content" must be a string, a list of text parts or None, got {content!r:.60}'
            )


def check_text(text: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"the prompt must be a string, got {text!r:.60}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    return text


def template_inputs(
    messages: Sequence[Message], tools: Sequence[Any] | None, variables: Mapping[str, Any]
) -> dict[str, Any]:
    """A copy of all that the caller supplies, by the names that a template knows."""
    check_messages(messages)
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.60}")
    if reserved := _NOT_VARIABLES & variables.keys():
        raise ValueError(f"{min(reserved)} is not a template variable")
    given = {"messages": list(map(_normalized, messages)), "tools": tools, "documents": None}
    try:
        return map_strings(check_text, given | dict(variables))
    except RecursionError:
        raise ValueError("the messages, tools or variables are nested too deeply") from None


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Copies JSON-like data. Other objects are refused, as they could hide strings."""
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, value[key]) for key in value}
    if isinstance(value, list | tuple):
        items = [map_strings(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return map_strings(change, dataclasses.asdict(value))
    raise ValueError(f"a chat template takes JSON-like data, not a {type(value).__name__}")


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


def _normalized(message: Message) -> dict[str, Any]:
    """As in transformers, None counts as absent, and reasoning goes by both its usual names."""
    present = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in present:
            return {"thinking": present[key], **present, "reasoning_content": present[key]}
    return present
