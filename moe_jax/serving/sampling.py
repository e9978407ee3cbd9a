"""A request's sampling options, as a row of integers that the jitted step reads."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32, UInt32

from moe_jax.ops.core.call import Implementation
from moe_jax.ops.sampling import draw
from moe_jax.serving.options import CheckedOptions

NUM_SETTINGS = 5
_HOTTEST = 1e30  # Times any noise, it is still a float32.


def settings_of(
    options: CheckedOptions, key: UInt32[np.ndarray, "2"]
) -> Int32[np.ndarray, " settings"]:
    """The bits of temperature, top-p, top-k (0 for none) and the key. All zeros is greedy."""
    floats = np.array([min(options["temperature"], _HOTTEST), options["top_p"]], np.float32)
    top_k = np.array([min(int(options["top_k"] or 0), 2**31 - 1)], np.int32)
    return np.concatenate([floats.view(np.int32), top_k, key.view(np.int32)])


@jax.named_scope("sample")
def sample(
    logits: Float[Array, "B vocab"],
    settings: Int32[Array, "B settings"],
    positions: Int[Array, " B"],
    implementation: Implementation = None,
) -> Int32[Array, " B"]:
    temperatures, top_ps = lax.bitcast_convert_type(settings[:, :2], jnp.float32).T
    top_ks, keys = settings[:, 2], lax.bitcast_convert_type(settings[:, 3:], jnp.uint32)
    return draw(
        logits, temperatures, top_ps, top_ks, keys, positions, implementation=implementation
    )
