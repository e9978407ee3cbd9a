"""The loss that teaches an indexer to choose what its layer attends to."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.nn.indexer import IndexFeatures


def indexer_loss(
    features: IndexFeatures,
    q: Float[Array, "B T N D"],
    k: Float[Array, "B T D"],
    indices: Int[Array, "B T K"] | None,
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
) -> Float[Array, "B T"]:
    """KL(the heads' mean attention || softmax of the index scores), over the tokens seen."""
    q, k = lax.stop_gradient((q, k))
    tokens = jnp.arange(q.shape[1])

    @jax.checkpoint
    def at(t: Array) -> Array:
        if indices is None:
            keys, is_seen = (k, features.k), (tokens <= t)[None]
            if segment_ids is not None:
                is_seen &= segment_ids == segment_ids[:, t, None]
        else:
            take = jax.vmap(lambda row, at: row[at])
            keys, is_seen = (
                (take(k, indices[:, t]), take(features.k, indices[:, t])),
                indices[:, t] >= 0,
            )
        dots = [
            jnp.einsum("bnd,bsd->bns", a.astype(jnp.float32), b.astype(jnp.float32))
            for a, b in zip((q[:, t], features.q[:, t]), keys, strict=True)
        ]
        wanted = jax.nn.softmax(scale * dots[0], where=is_seen[:, None]).mean(axis=1)
        scores = jnp.einsum("bj,bjs->bs", features.weights[:, t], jax.nn.relu(dots[1]))
        given = jnp.where(is_seen, jax.nn.log_softmax(scores, where=is_seen), 0)
        return jnp.sum(jax.scipy.special.xlogy(wanted, wanted) - wanted * given, axis=-1)

    return lax.map(at, tokens, batch_size=64).T
