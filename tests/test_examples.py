"""The code in the README, in examples/ and in the layers' docstrings."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

import moe_jax as mj
from moe_jax.checkpoints import loading
from moe_jax.nn import adapters, attention, mla, moe, nsa, rotary
from moe_jax.serving import engine
from tests.models.helpers import add_tokenizer, copy_of, loaded

ROOT = Path(__file__).parents[1]


def readme_example(containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if containing in block)
    namespace = {}
    exec(code, namespace)
    return namespace


def test_the_readmes_flax_example():
    assert readme_example("nnx.grad")["grads"]["moe"]["gate"][...].any()


def test_the_readmes_serving_example_on_a_small_model(tmp_path, monkeypatch):
    folder = add_tokenizer(copy_of("granitemoe", tmp_path))
    monkeypatch.setattr(mj, "load", lambda _, **options: loading.load(folder, **options))
    completions = readme_example("mj.Engine")["completions"]
    assert [type(completion.text) for completion in completions] == [str, str]


@pytest.mark.granite
def test_the_readmes_serving_example_as_written():
    first, second = readme_example("mj.Engine")["completions"]
    assert "Paris" in first.text
    assert "Jupiter" in second.text


@pytest.mark.slow
def test_the_training_example_learns_and_the_bias_update_evens_the_load(tmp_path):
    main = runpy.run_path(ROOT / "examples/train.py")["main"]
    (accuracy, busiest), (balanced_accuracy, balanced_busiest) = main(path=tmp_path / "plot.png")
    assert min(accuracy, balanced_accuracy) > 0.95
    assert balanced_busiest < 1.15 < busiest
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def retrieval_task(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.slow
@pytest.mark.optimized
def test_the_retrieval_example_finds_what_the_window_cannot(tmp_path, retrieval_task):
    main = runpy.run_path(ROOT / "examples/nsa_retrieval.py")["main"]
    right, window_right, found = main(path=tmp_path / "plot.png")
    assert min(right, found) > 0.98 and window_right < 0.1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_trained_indexer_keeps_the_dense_layers_accuracy(retrieval_task):
    main = runpy.run_path(ROOT / "examples/dsa_retrieval.py")["main"]
    dense, untrained, warmed_up = main(sparse_steps=0)
    assert min(dense, warmed_up) > 0.98 and untrained < 0.2


def test_the_decode_loop_equals_the_engine():
    model, prompts = loaded("deepseek_v3"), [[5, 6, 7], [8]]
    wanted = mj.Engine(model).generate(prompts, max_tokens=8, stop_at_eos=False)
    decode = runpy.run_path(ROOT / "examples/decode_loop.py")["decode"]
    assert decode(model, prompts, 8) == [completion.tokens for completion in wanted]


@pytest.mark.parametrize("module", [adapters, attention, mla, moe, nsa, rotary, loading, engine])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
