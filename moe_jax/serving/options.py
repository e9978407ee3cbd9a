"""The options of a request. Keywords, their help, flags and fields of files derive from here."""

import inspect
import math
import numbers
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Required, SupportsIndex, TypedDict, TypeVar

import numpy as np

DEFAULT_MAX_TOKENS = 4096  # Few answers are longer, and a model that loops stops within minutes.
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Rule(NamedTuple):
    """What a value must be, and how a command reads one."""

    wanted: str
    allows: Callable[[Any], bool]
    parse: type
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


_COUNT = _number(SupportsIndex, int, "a positive integer", lambda n: n > 0)
_WHOLE = _number(numbers.Integral, int, "an integer of at least 0", lambda n: n >= 0)
_AMOUNT = _number(numbers.Real, float, "finite and at least 0", lambda x: 0 <= x < math.inf)
_SHARE = _number(numbers.Real, float, "above 0 and at most 1", lambda x: 0 < x <= 1)
_STRINGS = Rule("a non-empty string or a list of them", _are_strings, str, is_list=True)
_SWITCH = Rule("True or False", lambda v: isinstance(v, numbers.Integral | np.bool_), bool)


class Options(TypedDict, total=False):
    """The keywords of `Engine.add`."""

    max_tokens: Required[
        Annotated[int, Option(inspect.Parameter.empty, _COUNT, "N", "the most new tokens")]
    ]
    temperature: Annotated[float, Option(0.0, _AMOUNT, "T", "0 takes the likeliest token")]
    top_k: Annotated[
        int | None, Option(None, _COUNT, "N", "draw from only this many likeliest tokens", 0)
    ]
    top_p: Annotated[
        float, Option(1.0, _SHARE, "P", "of those, from the fewest that have this much probability")
    ]
    seed: Annotated[int | None, Option(None, _WHOLE, "N", "make the draws repeatable")]
    stop: Annotated[
        str | Sequence[str],
        Option((), _STRINGS, "TEXT", "end before this text, or at the control token it spells"),
    ]
    stop_at_eos: Annotated[bool, Option(True, _SWITCH, None, "end at an end-of-sequence token")]


OPTIONS: dict[str, Option] = {
    name: (typing.get_args(hint)[0] if name in Options.__required_keys__ else hint).__metadata__[0]
    for name, hint in Options.__annotations__.items()
}
COMMAND_OPTIONS = {name: option for name, option in OPTIONS.items() if option.metavar}


def checked_options(given: Mapping[str, Any]) -> Options:
    """With defaults for the rest. A bad value is a ValueError, and a bad keyword a TypeError."""
    if unknown := given.keys() - OPTIONS.keys():
        raise TypeError(f"no option {min(unknown)!r}; the options are {', '.join(OPTIONS)}")
    if missing := Options.__required_keys__ - given.keys():
        raise TypeError(f"the keyword {min(missing)!r} is required")
    for name, value in given.items():
        if value is not OPTIONS[name].default and not OPTIONS[name].rule.allows(value):
            raise ValueError(f"{name} must be {OPTIONS[name].rule.wanted}, got {value!r}")
    return typing.cast(Options, {name: given.get(name, o.default) for name, o in OPTIONS.items()})


def for_each_prompt(count: int, options: Mapping[str, Any]) -> list[Options]:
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
