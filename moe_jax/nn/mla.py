"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434)."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    Linear,
    RMSNorm,
    activation_group,
    check_input,
    check_sizes,
    operand,
    stacked_param,
    unless_pallas,
    use_implementation,
)
from moe_jax.nn.causal import causal_attention, per_token
from moe_jax.nn.paging import PagedLayer, StepPlan
from moe_jax.nn.rotary import Rotary, Yarn
from moe_jax.ops import Implementation
from moe_jax.ops.core.target import Target
from moe_jax.ops.float16 import activation_dtype
from moe_jax.ops.mla_prefill import is_worth_expanding, mla_prefill
from moe_jax.quant import QArray, to_layout
from moe_jax.quant.layouts.tpu import LANES

# The published models use this in both latent norms, whatever their config says.
_LATENT_EPS = 1e-6
_TPU_PAGE_MULTIPLE = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LatentCache:
    latent: Float[Array, "P S L"] | QArray
    rope: Float[Array, "P S R"]

    @property
    def pages(self) -> tuple[int, ...]:
        return self.rope.shape[:2]

    def partition_spec(self, axes: tuple[str, ...]) -> jax.P:
        return jax.P()  # The latent serves every head.


class MLA(PagedLayer[LatentCache]):
    """Causal attention whose keys and values are expanded from one small latent per token.

    >>> layer = MLA(32, 4, kv_rank=16, nope_dim=8, rope_dim=4, v_dim=8, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 32))).shape
    (1, 5, 32)

    Args:
        q_rank: width of the compressed query; `None` projects queries directly.
        kv_rank: width of the latent.
        nope_dim, rope_dim: a head's query and key features without and with rotation.
        v_dim: a head's value features.
        scale: the softmax scale; by default `(nope_dim + rope_dim) ** -0.5`, with YaRN's gain.
        rope_interleaved: rotate adjacent features together, instead of the two halves.
        fuse_query: without `q_rank`, project the query and the latent in one product.
        dtype: of the computation, the result and the cache; by default `param_dtype`. Under
            float16 the computation is float32, so that nothing overflows on the way.
        implementation: of the layer's ops.
    """

    q: Linear | None = None
    implementation: Implementation

    def __init__(
        self,
        hidden: int,
        num_heads: int,
        *,
        rngs: nnx.Rngs,
        q_rank: int | None = None,
        kv_rank: int = 512,
        nope_dim: int = 128,
        rope_dim: int = 64,
        v_dim: int = 128,
        scale: float | None = None,
        rope_theta: float = 10_000.0,
        rope_interleaved: bool = True,
        yarn: Yarn | None = None,
        fuse_query: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
    ):
        check_sizes(hidden=hidden, num_heads=num_heads, kv_rank=kv_rank)
        check_sizes(nope_dim=nope_dim, rope_dim=rope_dim, v_dim=v_dim)
        self.hidden = hidden
        self.num_heads = num_heads
        self.kv_rank = kv_rank
        self.nope_dim = nope_dim
        self.rotary = Rotary(rope_dim, rope_theta, rope_interleaved, yarn)
        self.scale = self.rotary.softmax_scale(nope_dim + rope_dim) if scale is None else scale
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        activations = activation_dtype(self.dtype)

        q_width = num_heads * (nope_dim + rope_dim)
        if q_rank is not None:
            check_sizes(q_rank=q_rank)
        # Everything that reads x is one product: the (compressed) query, latent and rotary key.
        widths = (q_rank or (q_width if fuse_query else 0)) + kv_rank + rope_dim
        self.q_kv = Linear(hidden, widths, kernel_init, param_dtype, rngs)
        if not (q_rank or fuse_query):
            self.q = nnx.data(Linear(hidden, q_width, kernel_init, param_dtype, rngs))
        self.q_norm = RMSNorm(q_rank, _LATENT_EPS, activations, param_dtype) if q_rank else None
        self.q_up = Linear(q_rank, q_width, kernel_init, param_dtype, rngs) if q_rank else None
        self.kv_norm = RMSNorm(kv_rank, _LATENT_EPS, activations, param_dtype)
        # Stored as decoding reads it, from a query's features to the latent.
        self.w_uk = stacked_param(
            num_heads, (kv_rank, nope_dim), kernel_init, param_dtype, rngs, transposed=True
        )
        self.w_uv = stacked_param(num_heads, (kv_rank, v_dim), kernel_init, param_dtype, rngs)
        self.out = Linear(num_heads * v_dim, hidden, kernel_init, param_dtype, rngs)
        use_implementation(self, implementation)

    def __call__(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T H"]:
        """Attends over whole sequences, with no cache. Tokens see only their own segment.

        Keys and values are expanded, which takes far less arithmetic than decoding's form.
        """
        check_input(x, self.hidden, ("B", "T"))
        positions = per_token("positions", positions, jnp.arange(x.shape[1]), x)
        q_nope, q_rope, latent, k_rope = self._project(x, positions)
        w_uk, w_uv = (operand(w, latent.dtype) for w in (self.w_uk, self.w_uv))
        k_nope, v = (self._expand(latent, w) for w in (w_uk.mT, w_uv))
        q = jnp.concatenate([q_nope, q_rope], axis=-1)
        k = jnp.concatenate([k_nope, k_rope + jnp.zeros_like(q_rope)], axis=-1)
        attended = causal_attention(q, k, v, segment_ids, self.scale, None, self.implementation)
        return self.out(attended).astype(self.dtype)

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        *,
        quantize: Literal["int8"] | None = None,
        dtype: DTypeLike | None = None,
    ) -> LatentCache:
        """An empty paged cache for `step`. It holds only latents and rotary keys.

        With `quantize="int8"` a token's latent is int8 codes and one scale, about half the bytes
        of bfloat16. Its rotary key stays float. `dtype` is by default the layer's.
        """
        check_sizes(num_pages=num_pages, page_size=page_size)
        if quantize not in (None, "int8"):
            raise ValueError(f"a cache's quantize must be None or 'int8', got {quantize!r}")
        rope_width, is_tpu = self.rotary.width, Target.expected_for(()).platform == "tpu"
        if is_tpu:
            # XLA would transpose a narrower array, copying all of it, in every step.
            rope_width += -rope_width % LANES

        def zeros(width: int, dtype: DTypeLike) -> Array:
            return jnp.zeros((num_pages, page_size, width), dtype)

        rope = zeros(rope_width, self.dtype if dtype is None else dtype)
        if quantize is None:
            return LatentCache(zeros(self.kv_rank, rope.dtype), rope)
        codes, scales = zeros(self.kv_rank, jnp.int8), zeros(1, jnp.float32)
        latent = QArray.from_codes(codes, scales, quantize, axis=-1)
        is_for_kernel = is_tpu and page_size % _TPU_PAGE_MULTIPLE == 0
        return LatentCache(to_layout(latent, "tpu_pages" if is_for_kernel else "plain"), rope)

    def planned_step(
        self, x: Float[Array, "T H"], cache: LatentCache, plan: StepPlan
    ) -> tuple[Float[Array, "T H"], LatentCache]:
        """`step` with its bookkeeping done, as a model does it once for all layers.

        The key expansion is absorbed into the query, and the value's into the output. On an
        accelerator, a long prefill expands the keys and values instead, unless a kernel takes it.
        """
        q_nope, q_rope, latent, k_rope = self._project(x, plan.positions)
        if padding := cache.rope.shape[-1] - self.rotary.width:
            q_rope, k_rope = (jnp.pad(a, [(0, 0), (0, 0), (0, padding)]) for a in (q_rope, k_rope))
        how = self.implementation
        write = functools.partial(
            ops.write_cache, slots=plan.slots, implementation=unless_pallas(how)
        )
        cache = LatentCache(write(cache.latent, latent), write(cache.rope, k_rope[:, 0]))
        w_uk, w_uv = (operand(w, q_nope.dtype) for w in (self.w_uk, self.w_uv))
        operands = (q_nope, q_rope, w_uk, w_uv, cache.latent, cache.rope)
        options = {"scale": self.scale, "implementation": how, **plan.sequences}

        def absorbed() -> Array:
            q_latent = _per_head_product(q_nope, w_uk, how)
            attended = ops.mla_attention(q_latent, q_rope, cache.latent, cache.rope, **options)
            return self._output(attended)

        def expanded() -> Array:
            return self.out(mla_prefill(*operands, **options).reshape(len(x), -1))

        if not is_worth_expanding(*operands, **options):
            return absorbed().astype(self.dtype), cache
        # What is traced for an accelerator may yet be compiled for a CPU.
        return jax.lax.platform_dependent(cpu=absorbed, default=expanded).astype(self.dtype), cache

    def _expand(
        self, latent: Float[Array, "B T L"], w: Float[Array, "N L D"]
    ) -> Float[Array, "B T N D"]:
        if any((split := jax.typeof(w).sharding).spec):  # Such an axis cannot join another.
            w = jax.reshard(w, split.update(spec=jax.P()))
        side_by_side = w.swapaxes(0, 1).reshape(self.kv_rank, -1)
        y = ops.matmul(latent, side_by_side, implementation=self.implementation)
        return y.reshape(*y.shape[:2], len(w), -1)

    def _output(self, attended: Float[Array, "T N L"]) -> Float[Array, "T H"]:
        w_uv, how = operand(self.w_uv, attended.dtype), self.implementation
        # post_projection hides the values from an adapter, and rounds them to w_uv's dtype.
        if self.out.adapter is not None or w_uv.dtype == jnp.float16:
            return self.out(_per_head_product(attended, w_uv, how).reshape(len(attended), -1))
        w_o = operand(self.out.kernel, attended.dtype)
        return ops.post_projection(
            attended, w_uv, w_o, activation_group=activation_group(w_o), implementation=how
        )

    def _project(self, x: Array, positions: Array) -> tuple[Array, Array, Array, Array]:
        """Each head's query without and with rotation, the latent, and the one rotary key."""
        x = x.astype(activation_dtype(self.dtype))
        projected = self.q_kv(x)
        rope_start = projected.shape[-1] - self.rotary.width
        q, latent, k_rope = jnp.split(projected, [rope_start - self.kv_rank, rope_start], axis=-1)
        q = self._queries(x, q).reshape(*x.shape[:-1], self.num_heads, -1)
        q_nope, q_rope = jnp.split(q, [self.nope_dim], axis=-1)
        rotate = functools.partial(
            self.rotary, positions=positions, implementation=self.implementation
        )
        k_rope = rotate(k_rope[..., None, :])
        return q_nope, rotate(q_rope), self.kv_norm(latent), k_rope

    def _queries(self, x: Array, projected: Array) -> Array:
        if self.q_norm is None or self.q_up is None:
            return projected if self.q is None else self.q(x)
        return self.q_up(self.q_norm(projected))


def _per_head_product(
    x: Float[Array, "T N I"], w: Float[Array, "N I O"], implementation: Implementation
) -> Float[Array, "T N O"]:
    def as_groups(x: Array, w: Array) -> Array:
        # XLA:CPU would convert all of a 16-bit w to float32 in every step.
        tokens, heads, width = x.shape
        rows, how = x.swapaxes(0, 1).reshape(-1, width), unless_pallas(implementation)
        y = ops.grouped_matmul(rows, w, jnp.full(heads, tokens), implementation=how)
        return y.reshape(heads, tokens, -1).swapaxes(0, 1)

    def batched(x: Array, w: Array) -> Array:
        return jnp.einsum("tni,nio->tno", x, w)

    return jax.lax.platform_dependent(x, w, cpu=as_groups, default=batched)
