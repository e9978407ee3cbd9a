"""The options are declared once, and show wherever a user looks for them."""

import inspect
import os
import pydoc
import subprocess
import sys

import pytest

import moe_jax as mj
from tests.serving.helpers import toy_engine

DEFAULTS = {"temperature": 0, "top_k": None, "top_p": 1, "seed": None, "stop": ()}
DEFAULTS |= {"stop_at_eos": True, "max_tokens": None, "n": 1, "repetition_penalty": 1}


@pytest.mark.parametrize("method", [mj.Engine.add, mj.Engine.generate])
def test_help_shows_each_option_with_its_default(method):
    parameters, text = inspect.signature(method).parameters, pydoc.render_doc(method)
    assert {name: parameters[name].default for name in DEFAULTS} == DEFAULTS
    assert "temperature: 0 takes the likeliest token" in text


def test_a_wrong_keyword_is_a_type_error():
    engine = toy_engine()
    for call, prompt in ((engine.add, [1]), (engine.generate, [[1]])):
        with pytest.raises(TypeError, match="'temprature'; the options are max_tokens, temp"):
            call(prompt, max_tokens=1, temprature=[1])


def test_the_commands_help_has_the_flags_and_does_not_wait_for_flax():
    command = [sys.executable, "-X", "importtime", "-m", "moe_jax.cli", "generate", "--help"]
    wide = os.environ | {"COLUMNS": "200"}
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=wide)
    for flag in ("max-tokens N", "temperature T", "top-k N", "top-p P", "seed N", "stop TEXT"):
        assert f"--{flag} " in result.stdout
    assert "flax" not in result.stderr
