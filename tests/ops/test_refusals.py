"""The list of expected refusals must make tests fail, and must not outlive its cases."""

import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.ops import backends
from tests.ops import refusals
from tests.ops.harness import Runner, needs_pallas, normal

FLOAT16 = ("nsa_compress", refusals.NO_FLOAT16)
LISTED = "test_blocks_strides_and_dtypes[float16-3-5-7-1]"


def test_a_listed_refusal_is_a_skip():
    with pytest.raises(pytest.skip.Exception):
        refusals.check("tpu", FLOAT16, LISTED)


@pytest.mark.parametrize(
    ("backend", "refusal", "case"),
    [
        ("tpu", FLOAT16, LISTED.replace("float16", "bfloat16")),
        ("hopper", FLOAT16, LISTED),
        ("tpu", ("nsa_compress", "it is Tuesday"), LISTED),
        ("tpu", None, LISTED),
    ],
    ids=["another case", "another back end", "another reason", "accepted"],
)
def test_anything_else_fails(backend, refusal, case):
    with pytest.raises(pytest.fail.Exception):
        refusals.check(backend, refusal, case)


def test_every_listed_test_exists():
    source = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    cases = [case for rows in refusals.EXPECTED.values() for row in rows for case in row[2:]]
    assert {case.partition("[")[0] for case in cases} <= set(re.findall(r"def (\w+)", source))


@needs_pallas
@pytest.mark.pallas
@pytest.mark.essential
@pytest.mark.parametrize("backend", ["hopper", "tpu"])
def test_a_kernel_that_refuses_everything_fails_under_hypothesis_too(backend, monkeypatch):
    module = backends.load(backend)
    kernel = dataclasses.replace(module.kernel("route"), refusal=lambda *_, **__: "never")
    monkeypatch.setattr(module, "kernel", lambda op: kernel)

    @given(tokens=st.integers(1, 3))
    def case(tokens):
        Runner("pallas", backend)(mj.route, normal(0, tokens, 8), 2)

    with pytest.raises(pytest.fail.Exception, match="'route', 'never'"):
        case()
