"""Fits a schema's numbers to what llguidance does exactly. Errors continue the schema's name.

It reads a number as a double, sometimes one off the nearest, holds whole parts in 64 bits, and lets
some exclusive bounds through. So each bound moves inward, to an inclusive one that it gets right.
"""

import math
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from typing import Any

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_DIGITS, _DECIMALS = 15, 22  # Then the digits, and the power of ten, are each a double.
_COARSE = 10**10  # Its multiples below 2**63 are doubles, and have few digits.
_LARGEST = 2**63 // _COARSE * _COARSE


def narrow_bounds(schema: dict[str, Any], pointer: str) -> None:
    """Leaves at most a `minimum` and a `maximum`, which allow no number that was not allowed."""
    given = {key: schema.pop(key) for key in BOUNDS if key in schema}
    lows = [_at_least(value, is_open) for value, is_open in _side(given, *BOUNDS[:2], pointer)]
    highs = [-_at_least(-value, is_open) for value, is_open in _side(given, *BOUNDS[2:], pointer)]
    low, high = max([*lows, Fraction(-_LARGEST)]), min([*highs, Fraction(_LARGEST)])
    if low > high:
        ends = ", ".join(f"{key} {value!r:.30}" for key, value in given.items())
        raise ValueError(
            f"is unsatisfiable at {pointer}: no number of up to {_DIGITS} digits, within "
            f"±{_LARGEST:.1e}, has {ends}"
        )
    # From a lone bound of 19 digits, llguidance would go on to 20.
    if lows or high <= -(10**18):
        schema["minimum"] = _as_json(low)
    if highs or low >= 10**18:
        schema["maximum"] = _as_json(high)


def allow_short_forms(schema: dict[str, Any]) -> None:
    """Under a maximum of 0.25, llguidance allows 0.20 but not 0.2. This names such numbers."""
    types = schema.get("type", "number")
    if "number" not in (types if isinstance(types, list) else [types]):
        return
    bounds = {key: schema[key] for key in ("minimum", "maximum") if key in schema}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    texts = [f"{Decimal(repr(bound)):f}" for bound in bounds.values() if isinstance(bound, float)]
    cut = {float(text[:end]) for text in texts for end in range(text.index(".") + 2, len(text))}
    if missing := sorted(number for number in cut if low < number < high and number % 1):
        for key in bounds:
            del schema[key]
        schema.setdefault("allOf", []).append({"anyOf": [bounds, {"enum": missing}]})


def require_exact(constant: str) -> None:
    """For a number in a `const` or an `enum`, as JSON."""
    number = Decimal(constant)
    _, digits, exponent = number.as_tuple()
    whole = int("".join(map(str, digits)))
    if abs(number) > 2**53:
        raise ValueError(f"has the constant {constant:.60}; those past 2**53 are unsupported")
    if float(whole) != whole or int(exponent) < -_DECIMALS:
        raise ValueError(
            f"has the constant {constant}; round it to {_DIGITS} digits and {_DECIMALS} decimals"
        )


def require_small_multiples(steps: Collection[float]) -> None:
    """For `multipleOf`s that may meet in one number. llguidance multiplies them in 32 bits."""
    exact = [Decimal(repr(step)).normalize() for step in steps]
    decimals = max([0, *(-int(step.as_tuple().exponent) for step in exact)])
    common = 1
    for index, whole in enumerate(sorted((int(s.scaleb(decimals)) for s in exact), reverse=True)):
        if index and common * whole >= 2**32:
            raise ValueError("has values of multipleOf that are too far apart or large to combine")
        common = math.lcm(common, whole)


def _side(given: dict[str, Any], closed: str, open_: str, pointer: str) -> list[tuple[Any, bool]]:
    """The bounds of one side, and whether each is exclusive."""
    flag = given.get(open_)  # Draft 4 has a boolean there.
    keys = [closed] if isinstance(flag, bool) else [closed, open_]
    for key in keys:
        if type(given.get(key, 0)) not in (int, float):
            raise ValueError(f"must have a number at {pointer}/{key}, got {given[key]!r:.60}")
    return [(given[key], key == open_ or flag is True) for key in keys if key in given]


def _at_least(bound: float, is_exclusive: bool) -> Fraction:
    """The first number from `bound` on that llguidance reads exactly."""
    written = Decimal(repr(bound))
    if abs(bound) >= 2**53:
        step = Fraction(_COARSE)
    else:
        last_digit = written.adjusted() + 1 - _DIGITS if bound else -_DECIMALS
        step = Fraction(10) ** min(max(last_digit, -_DECIMALS), 0)
    steps = Fraction(written) / step
    return step * (math.floor(steps) + 1 if is_exclusive else math.ceil(steps))


def _as_json(number: Fraction | int) -> float:
    return int(number) if number.denominator == 1 else float(number)
