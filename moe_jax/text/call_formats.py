"""How each family of models writes tool calls. Parsing, forcing and replaying all read this."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from string import Template

# The formats with "$object" write a call as this, though a model may reorder its keys.
OBJECT = '{"name": "$name", "arguments": $arguments}'
_SLOT = re.compile(r"(\$[a-z]+)")


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `begin`, then each `call` with `between` them, then `end`.

    `$arguments` is a JSON object, or else one `argument` for each `$key` and `$value`.
    """

    signs: tuple[str, ...]  # A template of this family spells out all of them.
    call: str
    begin: str = ""
    between: str = ""
    end: str = ""
    argument: str | None = None
    call_id: str | None = None  # How the model expects results to refer to its calls.
    plain_begin: str | None = None  # Text that stands for `begin`, but only as a reply's start.

    def opener(self, markers: Collection[str]) -> str | None:
        """The marker with which calls start; None if it is not among `markers`."""
        return next((m for m in markers if (self.begin + self.call).startswith(m)), None)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of names and their JSON arguments, in a format without `argument`."""
        call = Template(self.call.replace("$object", OBJECT))
        texts = (
            call.substitute(name=name, arguments=arguments, index=index)
            for index, (name, arguments) in enumerate(calls)
        )
        return self.begin + self.between.join(texts) + self.end


def split_slots(pattern: str) -> list[str]:
    """Literal text and slots such as "$name", in turn."""
    return _SLOT.split(pattern)


def _deepseek(words: str) -> str:
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_CALLS, _END_CALLS = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL, _END_CALL = _deepseek("tool call begin"), _deepseek("tool call end")
_SEP = _deepseek("tool sep")

# The first whose signs match is taken.
FORMATS = {
    "Granite 3": CallFormat(
        signs=("<|tool_call|>",),
        begin="<|tool_call|>[",
        call="$object",
        between=", ",
        end="]",
        plain_begin="<tool_call>[",  # Granite 3.1 writes this, whatever its template asks for.
    ),
    "DeepSeek-V3 and R1": CallFormat(
        signs=(_CALLS, "```json"),
        begin=_CALLS,
        call=f"{_CALL}function{_SEP}$name\n```json\n$arguments\n```{_END_CALL}",
        between="\n",
        end=_END_CALLS,
    ),
    "DeepSeek-V3.1": CallFormat(
        signs=(_CALLS,),
        begin=_CALLS,
        call=f"{_CALL}$name{_SEP}$arguments{_END_CALL}",
        end=_END_CALLS,
    ),
    "GLM-4.7": CallFormat(
        signs=("<tool_call>", "</arg_key><arg_value>"),
        call="<tool_call>$name$arguments</tool_call>",
        argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    ),
    "GLM-4.5": CallFormat(
        signs=("<tool_call>", "<arg_key>"),
        call="<tool_call>$name\n$arguments</tool_call>",
        between="\n",
        argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    "Qwen3-Coder": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        between="\n",
        argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
    "Qwen": CallFormat(
        signs=("<tool_call>", '"arguments"'),
        call="<tool_call>\n$object\n</tool_call>",
        between="\n",
    ),
    "Kimi K2": CallFormat(
        signs=("<|tool_calls_section_begin|>",),
        begin="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.$name:$index"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        call_id="functions.$name:$index",
    ),
    "MiniMax-M2": CallFormat(
        signs=("<minimax:tool_call>",),
        begin="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$arguments</invoke>\n',
        end="</minimax:tool_call>",
        argument='<parameter name="$key">$value</parameter>\n',
    ),
}


def find_format(template_text: str, markers: Collection[str]) -> CallFormat | None:
    """None also if the calls would start with plain text, which any quotation could imitate."""
    for found in FORMATS.values():
        if all(sign in template_text for sign in found.signs):
            return found if found.opener(markers) else None
    return None
