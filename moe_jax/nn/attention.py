"""Grouped-query attention."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    Linear,
    RMSNorm,
    check_input,
    check_sizes,
    unless_pallas,
    use_implementation,
)
from moe_jax.nn.causal import causal_attention, per_token
from moe_jax.nn.paging import PagedLayer, StepPlan, widened
from moe_jax.nn.rotary import Rotary, Yarn
from moe_jax.ops import Implementation, checks
from moe_jax.ops.core.target import Target
from moe_jax.ops.float16 import activation_dtype
from moe_jax.quant.layouts.tpu import LANES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    keys: Float[Array, "P S G D"]
    values: Float[Array, "P S G D"]

    @property
    def pages(self) -> tuple[int, ...]:
        return self.keys.shape[:2]

    def partition_spec(self, axes: tuple[str, ...]) -> jax.P:
        return jax.P(None, None, axes)


@dataclasses.dataclass(frozen=True)
class _CacheRows:
    """A token's key heads as `count` rows of `width`. A query is zero outside its own head."""

    heads: int
    head_dim: int
    count: int
    width: int

    def __post_init__(self) -> None:
        if self.heads % self.count or self.abreast * self.head_dim > self.width:
            raise ValueError(
                f"a cache of shape [pages, page size, {self.count}, {self.width}] does not hold "
                f"{self.heads} key heads of {self.head_dim}"
            )

    @property
    def abreast(self) -> int:
        return self.heads // self.count

    def of_keys(self, x: Float[Array, "T G D"]) -> Float[Array, "T count width"]:
        return widened(x.reshape(len(x), self.count, -1), self.width)

    def of_queries(self, q: Float[Array, "T N D"]) -> Float[Array, "T N width"]:
        if self.abreast > 1:
            q = jnp.where(self._is_own(q.shape[1]), q[:, :, None], 0).reshape(*q.shape[:2], -1)
        return widened(q, self.width)

    def own_heads(self, x: Float[Array, "T N width"]) -> Float[Array, "T N D"]:
        x = x[..., : self.abreast * self.head_dim]
        if self.abreast == 1:
            return x
        x = x.reshape(*x.shape[:2], self.abreast, -1)
        return jnp.where(self._is_own(x.shape[1]), x, 0).sum(axis=2)

    def _is_own(self, query_heads: int) -> Bool[np.ndarray, "N abreast 1"]:
        key_heads = np.arange(query_heads) // (query_heads // self.heads)
        return np.eye(self.abreast, dtype=bool)[key_heads % self.abreast, :, None]


def checked_heads(
    hidden: int,
    num_heads: int,
    num_kv_heads: int | None,
    head_dim: int | None,
    rope_dim: int | None,
) -> tuple[int, int, int]:
    """The last three, with their defaults."""
    check_sizes(hidden=hidden, num_heads=num_heads)
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    head_dim = hidden // num_heads if head_dim is None else head_dim
    check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim)
    if num_heads % num_kv_heads:
        raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
    rope_dim = checks.optional_positive("rope_dim", rope_dim) or head_dim
    if rope_dim > head_dim:
        raise ValueError(f"rope_dim={rope_dim} must be at most head_dim={head_dim}")
    return num_kv_heads, head_dim, rope_dim


class Attention(PagedLayer[KeyValueCache]):
    """Causal grouped-query attention with rotary positions.

    >>> layer = Attention(32, 4, num_kv_heads=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 32))).shape
    (1, 5, 32)

    Args:
        num_kv_heads: key and value heads; by default `num_heads`.
        head_dim: by default `hidden // num_heads`.
        scale: the softmax scale; by default `head_dim ** -0.5`, with YaRN's gain.
        window: a token sees only this many, itself included.
        qkv_bias: add a bias to queries, keys and values.
        qk_norm: normalize queries and keys, each "head" by itself or "all_heads" together, with
            an RMS norm whose epsilon is `norm_eps`.
        clip: limit queries, keys and values to this magnitude, after that norm.
        rope_dim: how many of a head's first features rotate; by default all.
        rope_interleaved: rotate adjacent features together, instead of the two halves.
        dtype: of the computation, the result and the cache; by default `param_dtype`. Under
            float16 the computation is float32, so that nothing overflows on the way.
        implementation: of the layer's ops.
    """

    q_norm: Any = None
    k_norm: Any = None
    implementation: Implementation

    def __init__(
        self,
        hidden: int,
        num_heads: int,
        *,
        rngs: nnx.Rngs,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        qkv_bias: bool = False,
        qk_norm: Literal["head", "all_heads"] | None = None,
        norm_eps: float = 1e-6,
        clip: float | None = None,
        rope_dim: int | None = None,
        rope_theta: float = 10_000.0,
        rope_interleaved: bool = False,
        yarn: Yarn | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
    ):
        num_kv_heads, head_dim, rope_dim = checked_heads(
            hidden, num_heads, num_kv_heads, head_dim, rope_dim
        )
        checks.one_of("qk_norm", qk_norm, ("head", "all_heads", None))
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, got {clip!r}")
        self.window, self.clip = checks.optional_positive("window", window), clip
        self.hidden = hidden
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.rotary = Rotary(rope_dim, rope_theta, rope_interleaved, yarn)
        self.scale = self.rotary.softmax_scale(head_dim) if scale is None else scale
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        qkv_width = (num_heads + 2 * num_kv_heads) * head_dim
        self.qkv = Linear(hidden, qkv_width, kernel_init, param_dtype, rngs)
        self.out = Linear(num_heads * head_dim, hidden, kernel_init, param_dtype, rngs)
        if qkv_bias:
            self.qkv.bias = nnx.data(nnx.Param(jnp.zeros(qkv_width, param_dtype)))
        if qk_norm:
            heads = (num_heads, num_kv_heads) if qk_norm == "all_heads" else (1, 1)
            dtypes = activation_dtype(self.dtype), param_dtype
            norms = (nnx.data(RMSNorm(count * head_dim, norm_eps, *dtypes)) for count in heads)
            self.q_norm, self.k_norm = norms
        use_implementation(self, implementation)

    def __call__(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T H"]:
        """Attends over whole sequences, with no cache. Tokens see only their own segment."""
        check_input(x, self.hidden, ("B", "T"))
        if x.size == 0:
            return x.astype(self.dtype)
        q, k, v = self._project(x, per_token("positions", positions, jnp.arange(x.shape[1]), x))
        attended = causal_attention(
            q, k, v, segment_ids, self.scale, self.window, self.implementation
        )
        return self.out(attended).astype(self.dtype)

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        *,
        quantize: None = None,
        dtype: DTypeLike | None = None,
    ) -> KeyValueCache:
        """An empty paged cache for `step`, by default in the layer's dtype.

        On a TPU its rows are a multiple of 128 wide: narrow heads lie side by side, then zeros.
        """
        check_sizes(num_pages=num_pages, page_size=page_size)
        if quantize is not None:
            raise ValueError(
                f"only a latent cache can be quantized ({quantize!r} was asked for), and this "
                "model has none: its attention caches keys and values"
            )
        rows, width = self.num_kv_heads, self.head_dim
        if Target.expected_for(()).platform == "tpu":
            # XLA would transpose a narrower array, copying all of it, in every step. It does the
            # same to most counts of rows but powers of two.
            if rows.bit_count() == 1:
                abreast = math.gcd(rows, max(LANES // width, 1))
                rows, width = rows // abreast, width * abreast
            width += -width % LANES
        shape = (num_pages, page_size, rows, width)
        dtype = self.dtype if dtype is None else dtype
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def planned_step(
        self, x: Float[Array, "T H"], cache: KeyValueCache, plan: StepPlan
    ) -> tuple[Float[Array, "T H"], KeyValueCache, StepPlan]:
        """`step` with its bookkeeping done, as a model does it once for all layers."""
        q, k, v = self._project(x, plan.positions)
        rows = _CacheRows(self.num_kv_heads, self.head_dim, *cache.keys.shape[2:])
        write = functools.partial(
            ops.write_cache, implementation=unless_pallas(self.implementation)
        )
        keys = write(cache.keys, rows.of_keys(k), plan.slots)
        values = write(cache.values, rows.of_keys(v), plan.slots)
        attended = ops.paged_attention(
            rows.of_queries(q),
            keys,
            values,
            scale=self.scale,
            window=self.window,
            implementation=self.implementation,
            **plan.sequences,
        )
        y = self.out(rows.own_heads(attended).reshape(len(x), -1))
        return y.astype(self.dtype), KeyValueCache(keys, values), plan

    def _project(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        x = x.astype(activation_dtype(self.dtype))
        heads = self.qkv(x).reshape(*x.shape[:-1], -1, self.head_dim)
        q, k, v = jnp.split(heads, [self.num_heads, self.num_heads + self.num_kv_heads], axis=-2)
        if self.q_norm is not None:
            q, k = _normalized(q, self.q_norm), _normalized(k, self.k_norm)
        if self.clip is not None:
            q, k, v = (heads.clip(-self.clip, self.clip) for heads in (q, k, v))
        q, k = (self.rotary(heads, positions, self.implementation) for heads in (q, k))
        return q, k, v


def _normalized(heads: Float[Array, "... N D"], norm: RMSNorm) -> Float[Array, "... N D"]:
    """The norm is as wide as one head, or as all."""
    return norm(heads.reshape(*heads.shape[:-2], -1, *norm.scale.shape)).reshape(heads.shape)
