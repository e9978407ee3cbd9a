"""`moe-jax generate`."""

import subprocess
import sys

import pytest

import moe_jax as mj
from moe_jax.cli import main
from tests.models.helpers import TEMPLATE, add_tokenizer, copy_of


@pytest.mark.parametrize(
    ("template", "flags", "encode"),
    [(TEMPLATE, [], "encode_chat"), (TEMPLATE, ["--raw"], "encode"), (None, [], "encode")],
)
def test_the_answer_goes_to_stdout_and_speeds_to_stderr(
    template, flags, encode, tmp_path_factory, capsys
):
    folder = tmp_path_factory.getbasetemp() / "granitemoe"  # One folder, so one compilation.
    add_tokenizer(folder if folder.exists() else copy_of(folder.name, folder.parent), template)
    engine = mj.Engine(mj.load(folder, quantize="int8"), max_batch=1)
    prompt = getattr(engine, encode)("hi")
    (wanted,) = engine.generate([prompt], max_tokens=9, temperature=3.0, seed=1)

    flags = [*flags, "--max-tokens", "9", "--temperature", "3", "--seed", "1"]
    assert main(["generate", "hi", "--model", str(folder), *flags]) == 0
    out, err = capsys.readouterr()
    assert out == f"{wanted.text}\n" != "\n"
    assert f"prefill {len(prompt)} tokens at" in err
    assert f"decode {len(wanted.tokens) - 1} tokens at" in err


def test_random_weights_print_token_ids(capsys):
    flags = ["--model", "tiny", "--layers", "1", "--random-weights", "--max-tokens", "5"]
    assert main(["generate", "hi", *flags]) == 0
    assert [0 <= int(word) < 256 for word in capsys.readouterr().out.split()] == [True] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--model", "/no/such/folder"], "'/no/such/folder' is not a folder"),
        (["hi", "--model", "tiny", "--random-weights", "--layers", "0"], "not 0"),
        (["hi", "--temperature", "-1"], "got -1.0"),
        ([""], "the prompt is empty"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(["generate", *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "moe_jax.cli", "generate", "hi", "--quantize", "int3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "int3" in result.stderr
