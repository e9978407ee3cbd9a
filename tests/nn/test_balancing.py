import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj


def router(**options):
    def zeros(key, shape, dtype):
        return np.zeros(shape, dtype)

    return mj.nn.Router(2, 4, 1, rngs=nnx.Rngs(0), kernel_init=zeros, **options)


def routing(ids):
    return mj.Routing(np.reshape(ids, (2, 6, 1)), np.ones((2, 6, 1), np.float32))


def updated(router, routing, rate=0.5, axis_name=None):
    router.update_bias(routing, rate=rate, axis_name=axis_name)
    return router.bias[...]


def test_the_bias_moves_by_the_sign_of_the_shortfall():
    update, layer = jax.jit(updated), router()
    layer.bias.set_value(np.full(4, 7, np.float32))  # In bfloat16 the step would be lost.
    for ids, signs in [
        ([0, 0, 0, 1, 1, 2, 3, 3, -1, -1, -1, -1], [-1, 0, 1, 0]),
        ([0, 0, 0, 1, 1, 2, 2, 3, 3, -1, -1, -1], [-1, 1, 1, 1]),  # The mean is 2.25.
        ([-1] * 12, [0, 0, 0, 0]),
    ]:
        wanted = 7 + np.float32(1e-3) * np.float32(signs)
        np.testing.assert_array_equal(update(layer, routing(ids), 1e-3), wanted, strict=True)


def test_a_split_batch_gives_the_whole_batchs_update():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ids = [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3]  # Either half alone would give other signs.
    split = jax.device_put(routing(ids), jax.NamedSharding(mesh, jax.P("data")))
    by_hand = jax.shard_map(
        lambda router, routing: updated(router, routing, axis_name="data"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=jax.P(),
    )
    for update in (updated, by_hand):
        assert jax.jit(update)(router(), split).tolist() == [-0.5, 0, 0.5, 0.5]


def test_bad_arguments():
    good = routing([0] * 12)
    with pytest.raises(ValueError, match="no bias to update"):
        router(use_bias=False).update_bias(good)
    with pytest.raises(ValueError, match="must be a Routing"):
        router().update_bias(good.experts)
    for rate in (-1e-3, np.nan, np.ones(4)):
        with pytest.raises(ValueError, match="rate must be"):
            router().update_bias(good, rate=rate)
