"""Fits a conversation with tools, as OpenAI's clients send it, to what a template can render.

Templates differ in whether they want arguments as text or as data. Some leave out the calls, or the
tools. Trial renderings show which, and the missing parts are written into messages' content.
"""

import contextlib
import itertools
import json
import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moe_jax.text.call_formats import CallFormat, find_format
from moe_jax.text.messages import Message, check_text, map_strings
from moe_jax.text.template import Template
from moe_jax.text.tools import function_of

_TRIAL_ARGUMENTS = '{"trial_key":  "trial_value"}'  # `tojson` would not keep both spaces.


class Replay:
    def __init__(self, template: Template, markers: Collection[str]):
        form = find_format(template.literal_text, markers)
        self._template, self.form = template, form
        self._opener = form and form.opener(markers)
        as_text, as_data = map(self._trial, (_TRIAL_ARGUMENTS, json.loads(_TRIAL_ARGUMENTS)))
        writes_text = _TRIAL_ARGUMENTS in as_text
        self._wants_data = not writes_text and "trial_value" in as_data
        self._wants_text = writes_text and not as_data
        # Granite's leaves out calls. DeepSeek-R1's drops them after text, and never ends just one.
        trial = as_data if self._wants_data else as_text
        can_write = bool(trial and form and not form.argument)
        parts = ("trial_text", "trial_value", form.end if form else "")
        self._writes_calls = can_write and not all(part in trial for part in parts)
        self._writes_tools = can_write and "trial_use" not in trial
        self._roles = {} if "developer" in template.literal_text else {"developer": "system"}
        if "trial_result" not in trial and "tool_response" in template.literal_text.splitlines():
            self._roles["tool"] = "tool_response"  # Granite 3.0

    def prepared(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The same content in the form that the template reads. It adds no marker."""
        messages: list[dict[str, Any]] = []
        for index, given in enumerate(inputs["messages"]):
            message = {**given, "role": self._roles.get(given["role"], given["role"])}
            if _has_calls(message) and self._are_in_content(message):
                del message["tool_calls"]
            elif _has_calls(message):
                message["tool_calls"] = [self._call(c, index) for c in message["tool_calls"]]
            elif not message.get("tool_calls"):  # DeepSeek's would close a list of no calls.
                message.pop("tool_calls", None)
            roles = {m["role"] for m in inputs["messages"][max(index - 1, 0) : index + 1]}
            # Some templates read only one system message.
            if (
                index
                and "developer" in roles
                and messages[-1]["role"] == message["role"] == "system"
            ):
                messages[-1]["content"] = f"{_text_of(messages[-1])}\n\n{_text_of(message)}"
            else:
                messages.append(message)
        if self.form and self.form.call_id:
            _number_calls(messages, self.form.call_id)
        return {**inputs, "messages": messages}

    def render(self, inputs: Mapping[str, Any]) -> str:
        """Of `prepared` inputs. The markers that it adds count as the template's."""
        messages = list(inputs["messages"])
        if self.form and self._writes_calls:
            messages = [_with_written_calls(message, self.form) for message in messages]
        if self.form and self._writes_tools and inputs["tools"]:
            system = [_text_of(messages.pop(0))] if messages[0]["role"] == "system" else []
            content = "\n\n".join([*system, _described(inputs["tools"], self.form)])
            messages.insert(0, {"role": "system", "content": content})
        return self._template.render({**inputs, "messages": messages})

    def _are_in_content(self, message: Message) -> bool:
        """Whether the caller has already made up for a template that leaves out calls."""
        if not (self._writes_calls and self._opener):
            return False
        written = _text_of(message).partition(self._opener)[2]
        return all(call["function"]["name"] in written for call in message["tool_calls"])

    def _call(self, call: Mapping[str, Any], index: int) -> dict[str, Any]:
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str) and self._wants_data and not self._writes_calls:
            arguments = _parsed(arguments, index)
        elif not isinstance(arguments, str) and (self._wants_text or self._writes_calls):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {**call["function"], "arguments": arguments}
        return {**call, "type": call.get("type") or "function", "function": function}

    def _trial(self, arguments: Any) -> str:
        """Empty if the template refuses it."""
        tool = {"name": "trial", "description": "trial_use", "parameters": {"type": "object"}}
        function = {"name": "trial", "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        messages = [
            {"role": "user", "content": "text"},
            {"role": "assistant", "content": "trial_text", "tool_calls": [call]},
            {"role": "tool", "content": "trial_result", "tool_call_id": call["id"]},
        ]
        inputs = {"tools": [{"type": "function", "function": tool}], "documents": None}
        with contextlib.suppress(ValueError):
            return self._template.render(
                inputs | {"messages": messages, "add_generation_prompt": True}
            )
        return ""


def _has_calls(message: Message) -> bool:
    """Calls in any other form than OpenAI's go to the template as they are."""
    calls = message.get("tool_calls")
    return (
        message["role"] == "assistant"
        and isinstance(calls, list | tuple)
        and bool(calls)
        and all(isinstance(c, Mapping) and isinstance(c.get("function"), Mapping) for c in calls)
        and all(isinstance(call["function"].get("name"), str) for call in calls)
    )


def _text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _parsed(arguments: str, index: int) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(arguments), dict):
            return map_strings(check_text, data)
    raise ValueError(
        f"messages[{index}] has a tool call whose arguments are no JSON object: {arguments!r:.60}"
    )


def _number_calls(messages: list[dict[str, Any]], pattern: str) -> None:
    """Gives calls and their results the ids that the model itself would have."""
    write, count, ids = string.Template(pattern).substitute, itertools.count(), {}
    for message in messages:
        for call in message["tool_calls"] if _has_calls(message) else ():
            given, name = str(call.get("id")), call["function"]["name"]
            own = write(name=name, index=next(count))
            is_own = re.sub(r"\d+$", "", given) == write(name=name, index="")
            call["id"] = ids[given] = given if is_own else own
        if (answered := str(message.get("tool_call_id", ""))) in ids:
            message["tool_call_id"] = ids[answered]


def _with_written_calls(message: Message, form: CallFormat) -> Message:
    if not _has_calls(message):
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    content = _text_of(message) + form.write((f["name"], f["arguments"]) for f in functions)
    return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}


def _described(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    sections = ["## Tools\nThese tools are available:"]
    for function in map(function_of, tools):
        if not isinstance(function, Mapping):
            raise ValueError(f"tools must be a list of JSON schemas, got {function!r:.60}")
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        sections += [
            f"### {function.get('name')}\nDescription: {function.get('description', '')}",
            f"Parameters: {parameters}",
        ]
    example = form.write([("tool_name", "json_arguments"), ("other_tool_name", "json_arguments")])
    usage = "To call one or more tools, write exactly this, with arguments that fit the parameters:"
    return "\n\n".join([*sections, f"{usage}\n{example}"])
