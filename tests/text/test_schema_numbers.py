"""Bounds on numbers, which llguidance gets right only in part."""

import json
import math
import random
from decimal import Decimal

import jsonschema
import pytest

from moe_jax.serving.grammar import GrammarCompiler
from moe_jax.text.schema_numbers import BOUNDS
from tests.text.families import VOCAB_SIZE, accepts, allowed
from tests.text.helpers import tokenizer_of

COMPILER = GrammarCompiler(tokenizer_of(), VOCAB_SIZE)
INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
EDGES = [0, 1, 2, 0.5, 0.25, 2.5, 0.1 + 0.2, 1e-7, 1e-30, 1e15, 2**53, 2**53 + 1, 1e18, 2**63, 3e38]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -9 * 10**18], [2**63]),
        (INTEGER | {"minimum": 10**18}, [10**18, 9 * 10**18], [10**18 - 1]),
        (INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 2}, [1], [0, 2]),
        (NUMBER | {"minimum": -3.4e38, "maximum": 3.4e38}, [0, -1.5, 10**18], [10**39]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, 0.0, "-0"]),
        (NUMBER | {"exclusiveMinimum": -0.5, "exclusiveMaximum": 0}, [-0.4, -0.49], ["-0", -0.5]),
        (NUMBER | {"minimum": 0, "exclusiveMaximum": 1}, [0, 0.9, 0.99], [1, "0." + "9" * 17]),
        (NUMBER | {"minimum": 2, "exclusiveMinimum": True, "maximum": 2.25}, [2.2, 2.25], [2]),
        (NUMBER | {"exclusiveMinimum": 0, "multipleOf": 0.01}, [0.01, 12], [0, 0.001]),
        ({"exclusiveMaximum": 1}, [0.9, '"a"', "[2]"], [1]),
    ],
)
def test_ordinary_bounds_allow_ordinary_numbers(schema, good, bad):
    matcher = COMPILER.compile(json_schema=schema)
    assert [text for text in good + bad if accepts(matcher, str(text))] == good


def random_schema(rng):
    def edge():
        value = rng.choice([*EDGES, rng.random() * 10 ** rng.randint(-8, 19), rng.randrange(99)])
        return rng.choice([value, -value])

    low = edge()
    high = rng.choice([edge(), edge(), low, low + 0.5, low + 1, math.nextafter(low, math.inf)])
    ends = zip([rng.choice(BOUNDS[:2]), rng.choice(BOUNDS[2:])], sorted([low, high]), strict=True)
    return rng.choice([INTEGER, NUMBER]) | dict(rng.sample(list(ends), rng.choice([1, 2, 2])))


def near(bound):
    """Texts at a bound, and just to each side of it."""
    steps = [0, 1, Decimal("1e-20"), Decimal(math.ulp(bound))]
    texts = [f"{Decimal(repr(bound)) + sign * step:f}" for step in steps for sign in (1, -1)]
    return [*texts, str(int(bound)), f"{int(bound)}.0", "0", "-0", "-0.0"]


def extreme_walk(matcher, rng):
    """It leans to the least or the greatest digit, and so runs along a bound."""
    text, lean = "", rng.choice([min, max])
    while not matcher.finished and not (matcher.complete and rng.random() < 0.04):
        options = [token for token in allowed(matcher) if token < 256]
        digits = [token for token in options if chr(token).isdigit()]
        token = lean(digits) if digits and rng.random() < 0.85 else rng.choice(options)
        matcher.consume(token)
        text += chr(token)
    return text


def test_every_allowed_number_is_within_its_bounds(monkeypatch):
    monkeypatch.setattr("moe_jax.serving.grammar._fault_in_a_trial", lambda *_: None)  # For speed.
    rng, compiled = random.Random(0), 0
    for _ in range(150):
        schema = random_schema(rng)
        bounds = [schema[key] for key in BOUNDS if key in schema]
        try:
            matcher = COMPILER.compile(json_schema=schema)
        except ValueError:
            is_narrow = len(bounds) == 2 and math.isclose(*bounds, rel_tol=1e-7, abs_tol=2)
            assert is_narrow or min(map(abs, bounds)) > 9.2e18, schema
            continue
        compiled += 1
        texts = [text for bound in bounds for text in near(bound) if accepts(matcher, text)]
        for text in texts + [extreme_walk(matcher.copy(), rng) for _ in range(3)]:
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (
                schema,
                text,
            )
    assert compiled > 90
