"""`nn.MoE` and `nn.Attention`, forward and backward, taking turns with PyTorch on the CPU.

PyTorch runs sorted rows through a product for each expert, and its fused attention. Both sides have
the same weights and compute every gradient, and the input's must agree. Needs the `parity` extra.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from torch import Tensor

import moe_jax as mj
from moe_jax.cli.arguments import positive
from moe_jax.measure.timing import Timer

HIDDEN, WIDTH, EXPERTS, TOP_K, HEADS = 1024, 512, 32, 8, 16
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}

Peer = tuple[Callable[[Tensor], Tensor], list[Tensor]]  # The forward pass and its parameters.


def leaf(array: jax.Array) -> Tensor:
    values = torch.from_numpy(np.array(array, np.float32))
    return values.to(getattr(torch, array.dtype.name)).requires_grad_()


def moe_peer(layer: mj.nn.MoE) -> Peer:
    router = leaf(layer.router.kernel[...])
    # Tensors of their own, since the gradient of a slice would fill the whole stack.
    gate_ups = [leaf(w) for w in jnp.concatenate([layer.gate[...], layer.up[...]], axis=-1)]
    downs = [leaf(w) for w in layer.down[...]]

    def expert(rows: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = (rows @ gate_up).chunk(2, dim=-1)
        return (F.silu(gate) * up * weights) @ down

    def forward(x: Tensor) -> Tensor:
        scores, ids = torch.sigmoid(x.float() @ router.float()).topk(TOP_K)
        order = ids.ravel().argsort()
        weights = (scores / scores.sum(-1, keepdim=True)).reshape(-1, 1)[order].to(x.dtype)
        sizes, tokens = ids.ravel().bincount(minlength=EXPERTS).tolist(), order // TOP_K
        groups = x.index_select(0, tokens).split(sizes), weights.split(sizes), gate_ups, downs
        return torch.zeros_like(x).index_add(0, tokens, torch.cat([*map(expert, *groups)]))

    return forward, [router, *gate_ups, *downs]


def attention_peer(layer: mj.nn.Attention) -> Peer:
    qkv, out = leaf(layer.qkv.kernel[...]), leaf(layer.out.kernel[...])
    frequencies = torch.from_numpy(layer.rotary.frequencies())

    def forward(x: Tensor) -> Tensor:
        angles = torch.arange(len(x))[:, None] * frequencies
        cos, sin = (turn.repeat(1, 2).to(x.dtype) for turn in (angles.cos(), angles.sin()))

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        q, k, v = (x @ qkv).view(1, len(x), 3 * HEADS, -1).transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return attended.transpose(1, 2).reshape(len(x), -1) @ out

    return forward, [qkv, out]


def compare(name: str, dtype: str, args: argparse.Namespace) -> None:
    options: dict[str, Any] = {"rngs": nnx.Rngs(0), "param_dtype": jnp.dtype(dtype)}
    layer: Any
    if name == "MoE":
        layer = mj.nn.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, use_bias=False, **options)
    else:
        layer = mj.nn.Attention(HIDDEN, HEADS, **options)
    forward, parameters = (moe_peer if name == "MoE" else attention_peer)(layer)
    x, dy = jax.random.normal(jax.random.key(1), (2, args.tokens, HIDDEN), dtype)
    their_x, their_dy = leaf(x), leaf(dy).detach()

    def both_passes(layer: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, pull_back = jax.vjp(lambda layer, x: layer(x[None])[0], layer, x)
        return y, pull_back(dy)

    def theirs() -> Any:
        return torch.autograd.grad(forward(their_x), [their_x, *parameters], their_dy)

    ours = jax.jit(both_passes).lower(layer, x, dy).compile()
    found, wanted = np.float32(ours(layer, x, dy)[1][1]), theirs()[0].float().numpy()
    if not (error := np.linalg.norm(found - wanted) / np.linalg.norm(wanted)) < TOLERANCE[dtype]:
        raise SystemExit(f"{name} in {dtype}: the input's gradients differ by {error:.2g}")
    times = Timer().in_turns({"ours": lambda: ours(layer, x, dy), "theirs": theirs}, args.rounds)
    own, other = (1e3 * summary.median for summary in times.values())
    print(
        f"{name} in {dtype}: {own:.0f} ms, {other / own:.2f} times as fast as PyTorch's "
        f"{other:.0f} ms; {ours.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB of temporaries",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    layers = ["MoE", "Attention"]
    parser.add_argument("--layers", nargs="+", choices=layers, default=layers)
    parser.add_argument("--dtypes", nargs="+", choices=list(TOLERANCE), default=list(TOLERANCE))
    parser.add_argument("--tokens", type=positive, default=2048)
    parser.add_argument("--rounds", type=positive, default=5)
    args = parser.parse_args()
    for dtype in args.dtypes:
        for name in args.layers:
            compare(name, dtype, args)


if __name__ == "__main__":
    main()
