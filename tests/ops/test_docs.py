import doctest
import importlib
import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "quant.quantizer",
        "ops.routing",
        "ops.permute",
        "ops.core.explain",
        "ops.compression",
        "ops.sequence_attention",
    ],
)
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"moe_jax.{name}"))
    assert results.attempted and not results.failed


def test_the_examples_in_the_manual(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "ops.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("moe_ffn ")
