import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save, save_file

import moe_jax as mj
from moe_jax.nn.basic import Frozen
from tests.models.helpers import relative_error

MATRICES = ("gate", "up", "down")
VERSION_1 = Path(__file__).parents[1] / "data/adapters_v1.safetensors"
ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)


def random_like(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: (rng.normal(size=x.shape) / 4).astype(x.dtype), tree)


def abstract_layer(kind, hidden=32, width=16, experts=4, dtype=jnp.float32):
    def build():
        layer = mj.nn.MoE(hidden, width, experts, 2, rngs=nnx.Rngs(0), param_dtype=dtype)
        mj.nn.add_adapters(layer, 2, alpha=3, rngs=nnx.Rngs(1))
        return quantized(layer, kind)

    return jax.eval_shape(build)


def quantized(layer, kind):
    for name in MATRICES if kind else ():
        weight = mj.quantize(getattr(layer, name)[...], kind, axis=1, group_size=16)
        setattr(layer, name, Frozen(mj.pack(weight)))
    return layer


def plain_statement(layer, x):
    """Every expert on every token, with float matrices."""

    def product(name, x):
        weight, adapter = getattr(layer, name).get_value(), getattr(layer, f"{name}_adapter")
        change = jnp.einsum("eti,eio->eto", x, 1.5 * adapter.a[...] @ adapter.b[...])
        if isinstance(weight, mj.QArray):
            if weight.kind != "fp8":  # The gradient passes straight through this rounding.
                rounded = mj.dequantize(mj.quantize(x, "int8", axis=-1, group_size=16))
                x += jax.lax.stop_gradient(rounded - x)
            weight = mj.dequantize(weight)
        return jnp.einsum("eti,eio->eto", x, weight) + change

    routing, x = layer.router(x), jnp.stack([x] * 4)
    mix = jnp.einsum("tk,tke->et", routing.weights, jax.nn.one_hot(routing.experts, 4))
    h = jax.nn.silu(product("gate", x)) * product("up", x)
    return product("down", mix[..., None] * h).sum(0)


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_outputs_and_gradients_equal_plain_jnp_and_skip_padding(kind):
    @jax.jit
    def both(layer, x, mask):
        def run(forward):
            def loss(layer, x):
                y = forward(layer, x)
                return jnp.sum(jnp.sin(y)), y

            return nnx.grad(loss, argnums=(ADAPTERS, 1), has_aux=True)(layer, x)

        layer, keep = quantized(layer, kind), mask[:, None]
        actual = run(lambda layer, x: layer(jnp.where(keep, 0, jnp.nan) + x, mask=mask))
        return actual, run(lambda layer, x: plain_statement(layer, x) * keep)

    x = np.random.default_rng(1).normal(size=(7, 32)).astype(np.float32)
    actual, wanted = both(random_like(abstract_layer(None)), x, np.arange(7) % 3 > 0)
    errors = jax.tree.leaves(jax.tree.map(relative_error, actual, wanted))
    assert len(errors) == 8 and all(error < 1e-5 for error in errors), errors


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["int8", None])
def test_the_backward_pass_holds_no_array_as_large_as_the_experts(kind):
    layer = abstract_layer(kind, 512, 512, 64, jnp.bfloat16)
    gradient = nnx.grad(lambda layer, x: layer(x).sum(), argnums=(ADAPTERS, 1))
    x = jax.ShapeDtypeStruct((16, 512), jnp.bfloat16)
    memory = jax.jit(gradient).lower(layer, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 64 * 512 * 512


@functools.cache
def _small(hidden):
    def build():
        return mj.nn.MoE(hidden, 2, 2, 1, num_shared=1, rngs=nnx.Rngs(0))

    return random_like(jax.eval_shape(build))


def small(hidden=4):
    return nnx.clone(_small(hidden))


def test_a_file_of_version_1_loads_and_saves_alike(tmp_path):
    layer = small()
    mj.nn.load_adapters(layer, VERSION_1)
    np.testing.assert_array_equal(layer.gate_adapter.a[...], np.arange(8).reshape(2, 4, 1))
    np.testing.assert_array_equal(layer.shared.down.adapter.b[...], [[0, 1, 2, 3]])
    assert (layer.up_adapter.scale, layer.router.bias[...].tolist()) == (0.1, [7.0, -0.5])
    mj.nn.save_adapters(layer, path := tmp_path / "new/task.safetensors")
    chex.assert_trees_all_equal(load_file(path), load_file(VERSION_1))
    assert list(path.parent.iterdir()) == [path]


def test_loading_replaces_every_adapter(tmp_path):
    source, layer = small(), small()
    mj.nn.load_adapters(source, VERSION_1)
    del source.shared.down.adapter
    mj.nn.save_adapters(source, tmp_path / "file")
    mj.nn.load_adapters(layer, VERSION_1)
    mj.nn.load_adapters(layer, tmp_path / "file")
    assert layer.shared.down.adapter is None
    chex.assert_trees_all_equal(nnx.state(layer), nnx.state(source))


def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    mj.nn.load_adapters(layer := small(), VERSION_1)
    (path := tmp_path / "file").write_bytes(earlier := VERSION_1.read_bytes())
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mj.nn.save_adapters(layer, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize("earlier", [VERSION_1.read_bytes(), b""], ids=["adapters", "empty"])
def test_a_replaced_file_keeps_its_mode(earlier, tmp_path):
    mj.nn.load_adapters(layer := small(), VERSION_1)
    layer.up_adapter.scale = 0.5
    (path := tmp_path / "file").write_bytes(earlier)
    path.chmod(0o600)
    mj.nn.save_adapters(layer, path)
    assert (load_file(path)["up_adapter.scale"], path.stat().st_mode & 0o777) == (0.5, 0o600)


@pytest.mark.parametrize("contents", [b"notes", save({"w": np.ones(1)}, {"format": "pt"})])
def test_only_adapters_are_replaced(contents, tmp_path):
    mj.nn.load_adapters(layer := small(), VERSION_1)
    (path := tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(ValueError, match="something other than adapters"):
        mj.nn.save_adapters(layer, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [contents]


def rewritten(changes=(), **metadata):
    def write(path):
        tensors = {k: v for k, v in (load_file(VERSION_1) | dict(changes)).items() if v is not None}
        save_file(tensors, path, {"format": "moe-jax adapters", "format_version": "1"} | metadata)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (rewritten({"up_adapter.b": np.ones((2, 1, 3))}), r"up_adapter.b is \(2, 1, 3\), not"),
        (rewritten({"up_adapter.b": None}), "lacks up_adapter.b"),
        (rewritten({"blocks.9.ffn.up_adapter.a": np.ones(1)}), "no place for blocks.9"),
        (rewritten(format_version="2"), "format version 2"),
        (rewritten(format="pt"), "not written by save_adapters"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-4]), "damaged"),
        (Path.mkdir, "not a file"),
    ],
)
def test_a_bad_file_changes_nothing(write, message, tmp_path):
    write(tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        mj.nn.load_adapters(layer := small(), tmp_path / "file")
    chex.assert_trees_all_equal(nnx.state(layer), nnx.state(small()))


def test_bad_arguments(tmp_path):
    add, adapted = functools.partial(mj.nn.add_adapters, rngs=nnx.Rngs(0)), small()
    mj.nn.load_adapters(adapted, VERSION_1)
    for call, message in [
        (lambda: add(small(), 0), "rank must be a positive integer"),
        (lambda: add(small(), 1, alpha=np.nan), "alpha must be a positive number"),
        (lambda: add(small().shared, 1), "no experts; dense=True"),
        (lambda: add(adapted, 1), "already has adapters"),
        (lambda: add("tiny", 1), "must be a Flax NNX module"),
        (lambda: mj.nn.save_adapters(small(), tmp_path / "file"), "no adapters to save"),
        (lambda: mj.nn.save_adapters(adapted, tmp_path), "is a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
