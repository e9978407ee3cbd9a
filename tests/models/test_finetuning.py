import re
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from tests.models.helpers import CHECKPOINTS, expected, loaded, relative_error

MANUAL = Path(__file__).parents[2] / "docs/adapters.md"


def two_devices(axis):
    return jax.make_mesh((2,), (axis,), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])


@pytest.mark.lengthy
def test_the_manuals_code_trains_adapters_and_biases_alone(tmp_path, monkeypatch):
    base, names = loaded("deepseek_v3", quantize="int8"), {}
    monkeypatch.setattr(mj, "load", lambda *_, **__: jax.tree.map(np.array, base))
    monkeypatch.chdir(tmp_path)
    adapters = MANUAL.read_text(encoding="utf-8").partition("## Run them")[0]
    exec("".join(re.findall(r"```python\n(.*?)```", adapters, re.DOTALL)), names)
    model, losses = names["model"], names["losses"]
    assert losses[-1] < losses[0] / 3
    assert names["completion"].tokens == [4, 5, 6, 7]
    filters = nnx.LoRAParam, nnx.PathContains("bias"), ...
    (_, bias, frozen), (_, first_bias, first) = (nnx.state(m, *filters) for m in (model, base))
    chex.assert_trees_all_equal(frozen, first)
    assert relative_error(*jax.tree.leaves([bias, first_bias])) > 0
    chex.assert_trees_all_equal(nnx.state(names["fresh"]), nnx.state(model))
    with pytest.raises(ValueError, match="save_adapters"):
        mj.save(model, tmp_path / "saved")


def test_new_adapters_padding_and_a_split_batch_change_no_logit():
    @jax.jit
    def run(model, tokens, mask):
        mj.nn.add_adapters(model, 2, dense=True, rngs=nnx.Rngs(0))
        return model(tokens, mask=mask, return_routing=True)

    tokens, wanted = expected("deepseek_v3")
    padded = np.pad(tokens, [(0, 0), (2, 1)], constant_values=-100)
    mask, split = padded >= 0, jax.NamedSharding(two_devices("data"), jax.P("data"))
    outputs = run(loaded("deepseek_v3"), *jax.device_put((padded, mask), split))
    logits, (routing,) = jax.device_get(outputs)
    assert relative_error(logits[:, 2:-1], wanted) < 1e-5
    assert not logits[~mask].any()
    assert ((routing.experts >= 0) == mask[..., None]).all()


def test_refusals():
    sharded = abstract_model(CHECKPOINTS / "deepseek_v3", mesh=two_devices("expert"))
    with pytest.raises(ValueError, match="mesh= cannot have adapters"):
        mj.nn.add_adapters(sharded, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="a Routing for each of 1 layers"):
        sharded.update_bias([])
    with pytest.raises(ValueError, match="mask must have shape"):
        sharded([[1, 2]], mask=[True])
