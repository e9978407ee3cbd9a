"""A small tokenizer for each family's tool calls, and a random walk through a grammar.

The templates are written for these tests. Each keeps its family's spelling of calls, and the habits
that a conversation has to be fitted to.
"""

import dataclasses
import functools
import re

import numpy as np

from moe_jax.serving.grammar import GrammarCompiler, mask_words
from tests.text.helpers import ASSISTANT, BOS, END, USER, description_of, token, tokenizer_of

VOCAB_SIZE = 420  # Wider than any of the tokenizers.
CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_GLM_MARKERS = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
_VALUE = "{{ v if v is string else v | tojson }}"


@dataclasses.dataclass(frozen=True)
class Family:
    markers: str
    calls: str  # Jinja for the calls of the message `m`.
    reply: str  # weather(city="Oslo", days=3), then now().
    special: bool = False
    lists_tools: bool = True


def each(call, between=""):
    separator = f"{{{{ '' if loop.last else {between!r} }}}}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + separator + "{% endfor %}"


def pairs(pair):
    return "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"


OSLO = '{"city": "Oslo", "days": 3}'
FAMILIES = {
    "Granite 3": Family(
        "<|tool_call|>",
        "{% if false %}<|tool_call|>{% endif %}",
        '<|tool_call|>[{"name": "weather", "arguments": ' + OSLO + "}, "
        '{"name": "now", "arguments": {}}]',
        special=True,
    ),
    "DeepSeek-V3 and R1": Family(
        f"{CALLS} {END_CALLS} {CALL} {END_CALL} {SEP}",
        f"{{% if m.content is none %}}{CALLS}"
        + each(f"{CALL}function{SEP}{{{{ f.name }}}}\n```json\n{{{{ '' + f.arguments }}}}\n```")
        + f"{END_CALL}{END_CALLS}{{% endif %}}",
        f"{CALLS}{CALL}function{SEP}weather\n```json\n{OSLO}\n```{END_CALL}\n"
        f"{CALL}function{SEP}now\n```json\n{{}}\n```{END_CALL}{END_CALLS}",
        lists_tools=False,
    ),
    "DeepSeek-V3.1": Family(
        f"{CALLS} {END_CALLS} {CALL} {END_CALL} {SEP}",
        CALLS + each(f"{CALL}{{{{ f.name + '{SEP}' + f.arguments }}}}{END_CALL}") + END_CALLS,
        f"{CALLS}{CALL}weather{SEP}{OSLO}{END_CALL}{CALL}now{SEP}{{}}{END_CALL}{END_CALLS}",
        lists_tools=False,
    ),
    "GLM-4.7": Family(
        _GLM_MARKERS,
        each(
            "<tool_call>{{ f.name }}"
            + pairs("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days"
        "</arg_key><arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "GLM-4.5": Family(
        _GLM_MARKERS,
        each(
            "<tool_call>{{ f.name }}\n"
            + pairs("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
            + "</tool_call>",
            "\n",
        ),
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days"
        "</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "Qwen3-Coder": Family(
        "<tool_call> </tool_call>",
        each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + pairs("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3"
        "\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n"
        "</tool_call>",
    ),
    "Qwen": Family(
        "<tool_call> </tool_call>",
        each(
            '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
            "</tool_call>",
            "\n",
        ),
        '<tool_call>\n{"name": "weather", "arguments": ' + OSLO + "}\n</tool_call>\n"
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "Kimi K2": Family(
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        "<|tool_calls_section_begin|>"
        + each(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            "{{ f.arguments if f.arguments is string else f.arguments | tojson }}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{OSLO}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "MiniMax-M2": Family(
        "<minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n"
        + each(
            '<invoke name="{{ f.name }}">\n'
            + pairs('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
        "</minimax:tool_call>",
    ),
}


def template_of(family):
    return (
        ("{{ tools | tojson if tools }}" if family.lists_tools else "")
        + "{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content or '' }}{% if m.tool_calls is defined %}" + family.calls + "{% endif %}"
        "{% elif m.role == 'user' %}<|user|>{{ m.content }}"
        "{% elif m.role == 'tool' %}result of {{ m.tool_call_id }}: {{ m.content }}"
        "{% elif m.role == 'system' and loop.first %}system: {{ m.content }}"
        "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>"
        "{{ {true: '<think>\n', false: '<think></think>'}.get(thinking, '') }}{% endif %}"
    )


@functools.cache
def tokenizer_for(name):
    family = FAMILIES[name]
    added = [token(text) for text in (BOS, END, USER, ASSISTANT)]
    added += [token(t, family.special) for t in ["<think>", "</think>", *family.markers.split()]]
    if name == "Kimi K2":
        numbered = dict(enumerate(added, start=273))
        return tokenizer_of("tiktoken", template_of(family), added_tokens_decoder=numbered)
    return tokenizer_of(template=template_of(family), description=description_of(added=added))


@functools.cache
def compiler_for(name):
    return GrammarCompiler(tokenizer_for(name), VOCAB_SIZE)


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"})
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]


def spelled(tokenizer, tokens):
    """The text with its markers."""
    pieces = tokenizer.token_bytes(VOCAB_SIZE)
    return b"".join(pieces[t] for t in tokens).decode()


def as_text(tokenizer, text):
    """Tokens that spell the text, and hold no marker."""
    return [t for piece in re.split("(<)", text) for t in tokenizer.encode(piece)]


def allowed(matcher, vocab_size=VOCAB_SIZE):
    mask = np.empty(mask_words(vocab_size), np.int32)
    matcher.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def accepts(matcher, text):
    """For a tokenizer whose first ids are the bytes."""
    tokens, other = text.encode(), matcher.copy()
    if other.check_draft(tokens) < len(tokens):
        return False
    for one in tokens:
        other.consume(one)
    return other.complete


def random_walk(matcher, tokenizer, rng):
    """Tokens up to an end of sequence. It leans to those that close something, so that it ends."""
    pieces = tokenizer.token_bytes(VOCAB_SIZE)
    closing = {*tokenizer.markers.values(), *(pieces.index(bytes([c])) for c in b'"]},')}
    byte_ids = {piece: index for index, piece in reversed(list(enumerate(pieces)))}
    endings = [[byte_ids[bytes([c])] for c in e] for e in (b"\n</parameter>", b"</parameter>")]
    tokens = []
    while not tokens or tokens[-1] not in tokenizer.eos_tokens:
        assert len(tokens) < 5000
        options = allowed(matcher)
        if rng.random() < 0.3:
            options = [t for t in options if t in closing] or options
        chosen = [rng.choice(options)]
        ending = rng.choice(endings)
        if rng.random() < 0.15 and matcher.check_draft(ending) == len(ending):
            chosen = ending
        for one in chosen:
            matcher.consume(one)
        tokens += chosen
    return tokens
