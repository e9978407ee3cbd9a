"""The contract between the ops and their kernels.

A back end is a module in this package, imported when first needed. It computes on
one device. The chain rule, `vmap`, meshes and empty arrays are handled before it is reached.

Operands go by position and options by keyword. Both are checked, and no axis is empty. Integer
operands are int32 but hold whatever the user put there. Weights are float arrays or QArrays in any
layout. `activation_group` is None unless a weight is int8 or int4. The native `matmul` and
`moe_ffn` ops also take `Adapted` weights.

    route(logits[T,E], bias f32[E] | None, *, top_k, scoring, num_groups, top_groups, group_score,
          normalize, scale) -> (experts i32[T,K], weights f32[T,K])
    choose_experts(scores f32[T,E], *, top_k, num_groups, top_groups, group_score) -> i32[T,K]
    dispatch(x[T,H], experts[T,K], *, num_experts, quantize, group_size)
        -> (rows[T*K,H], group_sizes i32[E], positions i32[T,K])
    combine(y[M,H], positions[T,K], weights f32[T,K]) -> [T,H]
    matmul(x[M,I], w[I,O], *, activation_group, out_dtype) -> [M,O]
    grouped_matmul(x[M,I], w[E,I,O], group_sizes[E], *, activation_group, out_dtype) -> [M,O]
    moe_ffn(x[T,H], experts[T,K], weights f32[T,K], gate, up, down, *, activation_group) -> [T,H]
    write_cache(cache[P,S,...], rows[T,...], slots[T]) -> cache
    mla_attention(q_latent, q_rope, latent_cache, rope_cache, block_table, kv_lens, q_lens | None,
                  *, scale, max_q_len, causal) -> (out[T,N,L], lse f32[T,N])
    paged_attention(q, k_cache, v_cache, block_table, kv_lens, q_lens | None,
                    *, scale, max_q_len, causal, window) -> (out[T,N,V], lse f32[T,N])
    choose_tokens(q[T,J,D], weights f32[T,J], k_cache[P,S,D], block_table, kv_lens, q_lens | None,
                  starts[T] | None, *, top_k, max_q_len) -> i32[T,top_k]
    mla_selected_attention(q_latent, q_rope, latent_cache, rope_cache, slots[T,K], lens[T],
                           *, scale) -> (out[T,N,L], lse f32[T,N])
    nsa_compress(x[T,G,D], weight f32[block,G], seq_lens[B], *, stride) -> [T // stride,G,D]
    nsa_compressed_attention(q, k_cache, v_cache, block_table, kv_lens, q_lens | None,
                             *, scale, max_q_len, block, stride, select_block, num_selected)
        -> (out[T,N,V], lse f32[T,N], blocks i32[T,G,num_selected])
    nsa_selected_attention(q, k_cache, v_cache, pages[T,G,W], lens[T,G], *, scale)
        -> (out[T,N,V], lse f32[T,N])
    post_projection(attention[T,N,L], w_uv, w_o, *, activation_group) -> [T,H]
    rms_norm(x[T,H], scale[H], *, eps, out_dtype) -> [T,H]
    rotate(x[T,N,D], turns f32[T,2,pairs], *, interleaved) -> [T,N,D]
    draw(logits f32[B,V], temperatures f32[B], top_ps f32[B], top_ks[B], keys u32[B,2],
         positions[B]) -> i32[B]
    attention(q[B,T,G,R,D], k[B,T,G,D], v[B,T,G,V], segments[B,T] | None, *, scale, causal, window)
        -> (out[B,T,G,R,V], lse f32[B,T,G,R]); q, k and v are finite

Backward passes are made of these. Without `group_sizes`, a weight is one matrix. Rows in no group
may hold NaN. If `out_dtype` is bfloat16, the two products may round their operands to it. A Pallas
back end binds only those two, and `training.py` makes `moe_ffn`'s ops of them.

    transposed_matmul(dy[M,O], w[E,I,O], group_sizes[E] | None, *, out_dtype) -> [M,I]
    weight_gradient(x[M,I], dy[M,O], group_sizes[E] | None, *, out_dtype) -> [E,I,O]
    moe_ffn_keeping(as moe_ffn) -> ([T,H], kept[T,K,2,F])
    moe_ffn_backward(x, experts, weights, kept, dy[T,H], gate, up, down, *, wanted,
                     activation_group) -> (dx, d_weights, *`wanted_parts` of the stacks' gradients)
    attention_backward(q, k, v, segments, out, lse, d_out, *, as attention) -> (dq, dk, dv)

`positions` is the row of each slot, or -1 for a skipped one; rows that no slot fills are zero in
every leaf. `dispatch` may get a plain-layout QArray, or a float array and `quantize="int8"`. The
`x` of the two products may be a plain int8 QArray in groups of `activation_group`, but only with
int8 or int4 weights. `attention` already has the dtype of the result.

`latent_cache` may be an int8 QArray with one scale a token, in the plain or the tpu_pages layout.
`write_cache` gets such a cache's codes and scales in separate calls.

In `nsa_selected_attention` each key head of each token has its own row of `pages`, all in range,
and sees the first `lens` keys in them, at most W * S. A page is then at most one selected block.
`mla_selected_attention` is `mla_attention(indices=)`: query t sees the tokens in the first
`lens[t]` of its `slots`. All slots are in range, and `lens` is between 0 and K.
"""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, cast

import jax

from moe_jax.ops.core.target import Target
from moe_jax.quant import QArray

Tiles = Mapping[str, int]

_OLDEST_JAX_FOR_PALLAS = (0, 11, 2)
_PALLAS_MODULES = {
    "routing": ("route", "choose_experts", "dispatch", "combine"),
    "products": ("matmul", "grouped_matmul", "moe_ffn", "post_projection"),
    "gradients": ("transposed_matmul", "weight_gradient"),
    "attention": (
        "mla_attention",
        "mla_selected_attention",
        "choose_tokens",
        "paged_attention",
        "nsa_compressed_attention",
        "nsa_selected_attention",
    ),
    "compression": ("nsa_compress",),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One op in one back end. All but `run` get `jax.ShapeDtypeStruct`s in place of arrays.

    Attributes:
        run: computes the op. It also takes `tiles=`, from the tuning table, and has its own
            default for each setting that is missing there.
        refusal: says why the kernel cannot take the call, or returns None.
        regime: names the calls that share an entry of the tuning table, such as "int8 decode".
        candidates: lists the tile settings worth timing.
        takes_adapters: whether a Pallas kernel's weights may be `Adapted`.
    """

    run: Callable[..., Any]
    refusal: Callable[..., str | None]
    regime: Callable[..., str] = lambda *operands, **options: "any"
    candidates: Callable[..., Sequence[Tiles]] = lambda *operands, **options: ({},)
    takes_adapters: bool = False


class Backend(Protocol):
    def unavailable(self) -> str | None:
        """Why nothing here can run, such as too old a jax, or None. It is asked first."""

    def kernel(self, op: str) -> Kernel | None:
        """The kernel for the op of this name, if there is one.

        Raises an ImportError if the kernel needs something that this jax lacks.
        """

    def preferred_layout(self, w: QArray) -> str:
        """The layout that `pack` gives a weight `[..., in, out]`, quantized along `in`."""


class Interpreter(Protocol):
    def interpret_mode(self) -> AbstractContextManager[None]:
        """Kernels that are traced and lowered in this context run in the interpreter."""

    def finish(self) -> None:
        """Raises if the interpreter saw a race since the last call, and resets it either way."""


def load(name: str) -> Backend:
    """Imports "native", "hopper" or "tpu"."""
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def load_interpreter(name: str) -> Interpreter:
    """That of "hopper" or "tpu". Raises an ImportError if this jax cannot support it."""
    package = "gpu" if name == "hopper" else name
    return cast(Interpreter, importlib.import_module(f"pallas_kernels.{package}.interpret"))


def implementation_of(name: str) -> Literal["native", "pallas"]:
    return "native" if name == "native" else "pallas"


def pallas_unavailable() -> str | None:
    if jax.__version_info__ < _OLDEST_JAX_FOR_PALLAS:
        oldest = ".".join(map(str, _OLDEST_JAX_FOR_PALLAS))
        return f"the Pallas kernels need jax {oldest} or newer, and this is {jax.__version__}"
    return None


def pallas_kernel(package: str, op: str) -> Kernel | None:
    """Imports only the module of the package that binds this op."""
    if op in ("moe_ffn_keeping", "moe_ffn_backward"):
        training = importlib.import_module(f"{__name__}.training")
        target = Target.of_kind("TPU" if package.endswith("tpu") else "NVIDIA")
        return training.kernel(op, functools.partial(pallas_kernel, package), target)
    for module, ops in _PALLAS_MODULES.items():
        if op in ops:
            return importlib.import_module(f"{package}.{module}").KERNELS.get(op)
    return None


def tile_grid(**settings: Sequence[int]) -> list[Tiles]:
    """The defaults, then every combination of the settings."""
    combinations = itertools.product(*settings.values())
    return [{}, *(dict(zip(settings, values, strict=True)) for values in combinations)]
