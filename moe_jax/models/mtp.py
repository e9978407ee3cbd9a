"""The multi-token-prediction layer of DeepSeek-V3 (arXiv 2412.19437)."""

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.models.block import Block
from moe_jax.models.config import Config
from moe_jax.models.distributed.sharding import Sharding
from moe_jax.models.specs import LayerSpec
from moe_jax.nn.basic import Linear, RMSNorm
from moe_jax.ops.float16 import activation_dtype


class MTP(nnx.Module):
    """From the decoder's state at a token and the next token, the state that predicts one more.

    It shares the decoder's embedding and head. States are taken after the final norm.
    """

    def __init__(
        self,
        spec: LayerSpec,
        config: Config,
        sharding: Sharding | None,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        init: Initializer,
        rngs: nnx.Rngs,
    ):
        def norm() -> RMSNorm:
            return RMSNorm(config.hidden, config.norm_eps, activation_dtype(dtype), param_dtype)

        self.embedding_norm, self.hidden_norm, self.norm = norm(), norm(), norm()
        self.joined = Linear(2 * config.hidden, config.hidden, init, param_dtype, rngs)
        self.block = Block(spec, config, sharding, dtype, param_dtype, init, rngs)

    def stream(
        self, embedded: Float[Array, "... H"], hidden: Float[Array, "... H"]
    ) -> Float[Array, "... H"]:
        """The block's input. The embedding comes first, though the paper writes it second."""
        both = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        return self.joined(both, jnp.float32)
