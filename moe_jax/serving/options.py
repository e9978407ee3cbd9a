"""The options of a request. Keywords, their help, flags and fields of files derive from here."""

import inspect
import json
import math
import numbers
import reprlib
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, SupportsIndex, TypedDict, TypeVar

import numpy as np

DEFAULT_MAX_TOKENS = 4096  # Few answers are longer, and a model that loops stops within minutes.
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
MAX_COMPLETIONS = 1024
CONSTRAINTS = ("json_schema", "regex", "grammar")
Prompt = str | Sequence[int]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Rule(NamedTuple):
    """What a value must be, and how a command reads one."""

    wanted: str
    allows: Callable[[Any], bool]
    parse: Callable[[str], Any]
    is_list: bool = False  # Then its flag may repeat.


class Option(NamedTuple):
    default: Any
    rule: Rule
    metavar: str | None  # None if the commands do not offer it.
    help: str
    none_as: int | None = None  # What stands for None in a command.


def _number(kind: Any, parse: type, wanted: str, allows: Callable[[Any], bool]) -> Rule:
    return Rule(wanted, lambda v: isinstance(v, kind) and type(v) is not bool and allows(v), parse)


def _are_strings(value: Any) -> bool:
    strings = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(string, str) and string for string in strings)


def _between(low: int, high: int, kind: Any = numbers.Real) -> Rule:
    noun, parse = ("a number", float) if kind is numbers.Real else ("an integer", int)
    return _number(kind, parse, f"{noun} from {low} to {high}", lambda x: low <= x <= high)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(map(_WHOLE.allows, value))


def _are_biases(value: Any) -> bool:
    def is_id(key: Any) -> bool:  # JSON's keys are strings.
        return key.isdecimal() and len(key) < 20 if isinstance(key, str) else _WHOLE.allows(key)

    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        return False
    return all(map(is_id, value)) and all(map(_between(-100, 100).allows, value.values()))


def json_value(text: str) -> Any:
    """argparse names this function when a flag is not JSON."""
    return json.loads(text)


_COUNT = _number(SupportsIndex, int, "a positive integer", lambda n: n > 0)
_WHOLE = _number(numbers.Integral, int, "an integer of at least 0", lambda n: n >= 0)
_AMOUNT = _number(numbers.Real, float, "finite and at least 0", lambda x: 0 <= x < math.inf)
_FACTOR = _number(numbers.Real, float, "finite and above 0", lambda x: 0 < x < math.inf)
_SHARE = _number(numbers.Real, float, "above 0 and at most 1", lambda x: 0 < x <= 1)
_PENALTY = _between(-2, 2)
_TOP = _between(0, MAX_TOP_LOGPROBS, numbers.Integral)
_CHOICES = _between(1, MAX_COMPLETIONS, numbers.Integral)
_STRINGS = Rule("a non-empty string or a list of them", _are_strings, str, is_list=True)
_IDS = Rule("a list of token ids", _are_ids, int, is_list=True)
_BIASES = Rule(
    f"a mapping of at most {MAX_BIASED_TOKENS} token ids to numbers from -100 to 100",
    _are_biases,
    json_value,
)
_SCHEMA = Rule("a JSON object", lambda v: isinstance(v, Mapping), json_value)
_TEXT = Rule("a string", lambda v: isinstance(v, str), str)
_SWITCH = Rule("True or False", lambda v: isinstance(v, numbers.Integral | np.bool_), bool)


class Options(TypedDict, total=False):
    """The keywords of `Engine.add`. None means an option's default."""

    max_tokens: Annotated[int | None, Option(None, _COUNT, "N", "the most new tokens")]
    temperature: Annotated[float | None, Option(0.0, _AMOUNT, "T", "0 takes the likeliest token")]
    top_k: Annotated[
        int | None, Option(None, _COUNT, "N", "draw from only this many likeliest tokens", 0)
    ]
    top_p: Annotated[
        float | None,
        Option(1.0, _SHARE, "P", "of those, from the fewest that have this much probability"),
    ]
    min_p: Annotated[
        float | None,
        Option(0.0, _between(0, 1), "P", "drop tokens less than P times as likely as the best"),
    ]
    seed: Annotated[int | None, Option(None, _WHOLE, "N", "make the draws repeatable")]
    n: Annotated[int | None, Option(1, _CHOICES, "N", "how many completions to make of a prompt")]
    stop: Annotated[
        str | Sequence[str] | None,
        Option((), _STRINGS, "TEXT", "end before this text, or at the control token it spells"),
    ]
    stop_token_ids: Annotated[Sequence[int] | None, Option((), _IDS, "ID", "end at this token")]
    stop_at_eos: Annotated[
        bool | None, Option(True, _SWITCH, None, "end at an end-of-sequence token")
    ]
    min_tokens: Annotated[
        int | None, Option(0, _WHOLE, "N", "let nothing stop the first N new tokens")
    ]
    repetition_penalty: Annotated[
        float | None,
        Option(1.0, _FACTOR, "X", "above 1, discourages the tokens of the prompt and the answer"),
    ]
    presence_penalty: Annotated[
        float | None, Option(0.0, _PENALTY, "X", "subtract from the logits of the answer's tokens")
    ]
    frequency_penalty: Annotated[
        float | None, Option(0.0, _PENALTY, "X", "the same, for each time that a token appeared")
    ]
    logit_bias: Annotated[
        Mapping[int, float] | Mapping[str, float] | None,
        Option(None, _BIASES, "JSON", 'add to the logits of these token ids, as in {"42": -100}'),
    ]
    json_schema: Annotated[
        Mapping[str, Any] | None,
        Option(None, _SCHEMA, "JSON", "answer in JSON that fits this schema"),
    ]
    regex: Annotated[
        str | None, Option(None, _TEXT, "PATTERN", "answer in text that matches this pattern")
    ]
    grammar: Annotated[
        str | None, Option(None, _TEXT, "LARK", "answer by this grammar, in llguidance's Lark form")
    ]
    logprobs: Annotated[
        int | None,
        Option(None, _TOP, "N", "report each new token's log-probability, and the N likeliest"),
    ]
    prompt_logprobs: Annotated[
        int | None, Option(None, _TOP, "N", "the same for the prompt's tokens")
    ]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()
}
COMMAND_OPTIONS = {name: option for name, option in OPTIONS.items() if option.metavar}
CheckedOptions = Mapping[str, Any]  # Every option, with defaults in place of None.


def checked_options(given: Mapping[str, Any]) -> CheckedOptions:
    """A bad keyword is a TypeError. A bad value is a ValueError that starts with its name."""
    if unknown := given.keys() - OPTIONS.keys():
        raise TypeError(f"no option {min(unknown)!r}; the options are {', '.join(OPTIONS)}")
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if not (rule := OPTIONS[name].rule).allows(value):
            raise ValueError(f"{name} must be {rule.wanted}, got {reprlib.repr(value)}")
    if len(constraints := [name for name in CONSTRAINTS if name in given]) > 1:
        raise ValueError(f"{constraints[1]} cannot be combined with {constraints[0]}")
    if (fewest := given.get("min_tokens", 0)) > (most := given.get("max_tokens", math.inf)):
        raise ValueError(f"min_tokens must be at most max_tokens={most}, got {fewest}")
    return {name: given.get(name, option.default) for name, option in OPTIONS.items()}


def for_each_prompt(count: int, options: Mapping[str, Any]) -> list[CheckedOptions]:
    """Each value is one for all prompts, or a list with one for each."""
    lists = {name: values for name, values in options.items() if _is_per_prompt(name, values)}
    if not lists:
        return [checked_options(options)] * count
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values for {count} prompts")
    return [
        checked_options({**options, **{name: values[index] for name, values in lists.items()}})
        for index in range(count)
    ]


def _is_per_prompt(name: str, value: Any) -> bool:
    if name in OPTIONS and OPTIONS[name].rule.is_list:
        return isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def lists_options(method: _Method) -> _Method:
    """Spells out a method's `**options` in its signature and its docstring, for `help`."""
    signature, hints = inspect.signature(method), typing.get_type_hints(Options)
    *parameters, _ = signature.parameters.values()
    text = f"{inspect.getdoc(method)}\n\nOptions:"
    for name, option in OPTIONS.items():
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hints[name])
        parameters.append(keyword.replace(default=option.default))
        text += f"\n    {name}: {option.help}."
    method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    method.__doc__ = text
    return method
