"""Where in a model adapters can go."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_jax.nn.attention import Attention
from moe_jax.nn.basic import MLP, Adapter, Linear
from moe_jax.nn.mla import MLA
from moe_jax.nn.moe import MoE, Router
from moe_jax.nn.nsa import NSA
from moe_jax.parallel.exchange import AllReduce

# How names start in a decoder's multi-token-prediction layer, which it may be loaded without.
MTP_PREFIX = "mtp."


class Site(NamedTuple):
    """Where a matrix, or a stack of them, can have an adapter."""

    name: str
    owner: MoE | Linear
    attribute: str
    weight: nnx.Variable

    @property
    def adapter(self) -> Adapter | None:
        return getattr(self.owner, self.attribute)

    @property
    def weight_attribute(self) -> str:
        return self.attribute.removesuffix("_adapter") if isinstance(self.owner, MoE) else "kernel"

    def factor_shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        *stack, inputs, outputs = self.weight.get_value().shape
        return (*stack, inputs, rank), (*stack, rank, outputs)

    def attach(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._place(adapter)
            setattr(self.owner, self.attribute, nnx.data(adapter))
        elif self.adapter is not None:
            delattr(self.owner, self.attribute)

    def _place(self, adapter: Adapter) -> None:
        """On a mesh, an expert's factors lie on the devices that hold it."""
        weight = jax.tree.leaves(self.weight)[0]
        sharding = (
            None if isinstance(weight, jax.core.Tracer) else getattr(weight, "sharding", None)
        )
        if isinstance(sharding, jax.NamedSharding):
            by_expert = sharding.update(spec=jax.P(*sharding.spec[: adapter.a.ndim - 2]))
            for factor in (adapter.a, adapter.b):
                factor.set_value(jax.device_put(factor.get_value(), by_expert))


def _check_layout(node: Any) -> None:
    """Factors are stored whole and in the experts' order, so the weights must be too."""
    held = node.exchange if isinstance(node, MoE) else None
    exchange = None if held is None else held.get_value()
    is_narrow = isinstance(node, Linear) and len(node.kernel.get_value().shape) > 2
    if is_narrow or isinstance(exchange, AllReduce):
        raise ValueError(
            'a model loaded with mesh= cannot have adapters unless the mesh has an axis "data"'
        )
    if exchange is None or isinstance(
        table := exchange.placement.table, jax.core.Tracer | jax.ShapeDtypeStruct
    ):
        return
    if not np.array_equal(np.asarray(table).ravel(), np.arange(exchange.placement.num_experts)):
        raise ValueError(
            "adapters need experts that divide evenly among the devices, with no placements"
        )


def sites_of(model: nnx.Module) -> Iterator[Site]:
    if not isinstance(model, nnx.Module):
        raise ValueError(f"model must be a Flax NNX module, got {type(model).__name__}")
    for path, node in nnx.iter_graph(model):
        _check_layout(node)
        if isinstance(node, MoE):
            for matrix in ("gate", "up", "down"):
                attribute = f"{matrix}_adapter"
                yield Site(_name(*path, attribute), node, attribute, getattr(node, matrix))
        elif isinstance(node, MLP | MLA | Attention | NSA):
            # Not an indexer's matrices, which the language-model loss gives no gradient.
            for key, child in sorted(vars(node).items()):
                if isinstance(child, Linear):
                    yield Site(_name(*path, key, "adapter"), child, "adapter", child.kernel)


def routing_biases(model: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Router) and node.bias is not None:
            yield _name(*path, "bias"), node.bias


def _name(*path: Any) -> str:
    return ".".join(map(str, path))
