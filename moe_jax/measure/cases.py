"""For each op: random operands of given sizes, the call, and the work it must do."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure.values import RandomValues
from moe_jax.ops.core.call import Implementation
from moe_jax.quant import Weight, total_bytes
from moe_jax.quant.layouts import Kind

Operands = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Precision:
    """How weights are stored, and how the activations that meet them are quantized."""

    kind: Kind | None = None
    group_size: int | None = None
    activation_group: int | None = None

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int8", "int4")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    """One call of one op. Results have a row for each token, or for each of its slots."""

    op: ClassVar[str]
    dtype: str = "bfloat16"
    precision: Precision = Precision()  # of its weights, or of those that its result meets
    edge: bool = False  # small and awkward: every row is checked, and nothing is timed
    values: RandomValues = dataclasses.field(default_factory=RandomValues)

    @abc.abstractmethod
    def operands(self, key: Array, device_kind: str | None) -> Operands:
        """Made under `jit`, so on the device, with weights packed for it."""

    def options(self) -> dict[str, Any]:
        """The op's keywords."""
        return {}

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        return getattr(mj, self.op)(*operands, implementation=implementation, **self.options())

    def sample(self, rows: Array, *operands: Any) -> Operands | None:
        """Operands that give just these rows of the result, if the whole is slow to check."""
        return None

    def expected(self, rows: np.ndarray, *operands: Any) -> Any:
        """The reference's result: only these rows of it, if the whole is slow to check."""
        sample = None if self.edge else self.sample(jnp.asarray(rows), *operands)
        with jax.default_matmul_precision("highest"):
            return self.call(*(sample or operands), implementation="reference")

    def operations(self) -> int:
        """Multiplications plus additions in the op's matrix products."""
        return 0

    def float_operations(self) -> int:
        """Those of them that are not in int8."""
        return 0 if self.precision.is_integer else self.operations()

    def unread_bytes(self, *operands: Any) -> int:
        return 0

    def least_bytes(self, operands: Operands, out: Any) -> int:
        """Each operand that is used read once, and the result written once."""
        return total_bytes((operands, out)) - self.unread_bytes(*operands)

    def worst_error(self, row_errors: Any) -> float:
        rank = -1 - self.undecided_rows()
        return max(float(np.sort(np.asarray(leaf))[rank]) for leaf in jax.tree.leaves(row_errors))

    def tolerance(self) -> float:
        """On the relative norm of each row's error. Rounding to bfloat16 gives about 2e-3."""
        return 1e-2

    def undecided_rows(self) -> int:
        """How many rows may differ because they hinge on the last bit of a float."""
        return 0

    def normal(self, key: Array, *shape: int, deviation: float = 1.0) -> Array:
        return self.values.normal(key, shape, self.dtype, deviation)

    def weight(self, key: Array, device_kind: str | None, *shape: int) -> Weight:
        kind, group_size = self.precision.kind, self.precision.group_size
        if kind is None:
            return self.normal(key, *shape, deviation=shape[-2] ** -0.5)
        return self.values.quantized(key, shape, kind, group_size, device_kind)


class _Chained(Case):
    def options(self) -> dict[str, Any]:
        return {"activation_group": self.precision.activation_group}

    def tolerance(self) -> float:
        # One product's result is quantized for the next, where a last bit can move a whole code.
        return 3e-2 if self.precision.is_integer else super().tolerance()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route(Case):
    op = "route"
    tokens: int
    experts: int
    top_k: int
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    num_groups: int = 1
    top_groups: int = 1
    group_score: Literal["top2", "max"] = "top2"
    normalize: bool = True

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        logits_key, bias_key = jax.random.split(key)
        bias = 0.1 * jax.random.normal(bias_key, (self.experts,))
        logits = jax.random.normal(logits_key, (self.tokens, self.experts))
        return logits, bias if self.scoring == "sigmoid" else None

    def options(self) -> dict[str, Any]:
        names = "top_k", "scoring", "num_groups", "top_groups", "group_score", "normalize"
        return {name: getattr(self, name) for name in names}

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        logits, bias = operands
        routing = mj.route(logits, bias=bias, implementation=implementation, **self.options())
        return routing.experts, routing.weights

    def tolerance(self) -> float:
        return 1e-5

    def undecided_rows(self) -> int:
        return self.tokens // 1000  # two experts' scores can be one rounding apart


class ChooseExperts(Route):
    """The choice inside `compat.noaux_tc`, which is given its scores."""

    op = "choose_experts"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        logits, bias = super().operands(key, device_kind)
        return jax.nn.sigmoid(logits), jax.nn.sigmoid(logits) + bias

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        scores, biased = operands
        groups = self.num_groups, self.top_groups
        return mj.compat.noaux_tc(
            scores, biased, *groups, self.top_k, 1.0, implementation=implementation
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Routed(Case):
    tokens: int
    hidden: int
    experts: int
    top_k: int

    def chosen_experts(self) -> np.ndarray:
        preference = np.random.default_rng(0).random((self.tokens, self.experts))
        experts = preference.argsort(axis=1)[:, : self.top_k].astype(np.int32)
        return np.where(self.edge & (experts == 1), -1, experts)  # skipped slots, an idle expert


class Dispatch(_Routed):
    op = "dispatch"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        return self.normal(key, self.tokens, self.hidden), jnp.asarray(self.chosen_experts())

    def options(self) -> dict[str, Any]:
        kind = "int8" if self.precision.kind else None
        group = self.precision.activation_group
        return {"num_experts": self.experts, "quantize": kind, "group_size": group}


class Combine(_Routed):
    op = "combine"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        rows_key, weights_key = jax.random.split(key)
        experts = self.chosen_experts()
        x = jnp.zeros((self.tokens, 1))  # only the order matters
        experts = jax.lax.optimization_barrier(experts)  # or the compiler would do the sort
        return (
            self.normal(rows_key, experts.size, self.hidden),
            mj.dispatch(x, experts, self.experts, implementation="xla"),
            jax.random.uniform(weights_key, experts.shape),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Product(Case):
    depth: int
    columns: int
    out_dtype: str | None = None

    def options(self) -> dict[str, Any]:
        return {"activation_group": self.precision.activation_group, "out_dtype": self.out_dtype}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(_Product):
    op = "matmul"
    rows: int

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        x_key, w_key = jax.random.split(key)
        w = self.weight(w_key, device_kind, self.depth, self.columns)
        return self.normal(x_key, self.rows, self.depth), w

    def sample(self, rows: Array, *operands: Any) -> Operands:
        x, w = operands
        return x[rows], w

    def operations(self) -> int:
        return 2 * self.rows * self.depth * self.columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedMatmul(_Product):
    """The rows come as `dispatch` leaves them: in int8 already, if the weights are integers.

    Experts with adapters pass float rows, of `rows_dtype`, instead.
    """

    op = "grouped_matmul"
    sizes: tuple[int, ...]
    rows_dtype: str | None = None

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        x_key, w_key = jax.random.split(key)
        x: Any = self.normal(x_key, sum(self.sizes), self.depth)
        if self.rows_dtype:
            x = x.astype(self.rows_dtype)
        elif self.precision.is_integer:
            x = mj.quantize(x, "int8", axis=-1, group_size=self.precision.activation_group)
        w = self.weight(w_key, device_kind, len(self.sizes), self.depth, self.columns)
        return x, w, jnp.array(self.sizes, jnp.int32)

    def options(self) -> dict[str, Any]:
        return super().options() | {"out_dtype": self.out_dtype or self.dtype}

    def sample(self, rows: Array, *operands: Any) -> Operands:
        x, w, sizes = operands
        sampled_sizes = jnp.diff((rows < jnp.cumsum(sizes)[:, None]).sum(axis=1), prepend=0)
        return jax.tree.map(lambda leaf: leaf[rows], x), w, sampled_sizes

    def operations(self) -> int:
        return 2 * sum(self.sizes) * self.depth * self.columns

    def unread_bytes(self, *operands: Any) -> int:
        return total_bytes(operands[1]) * self.sizes.count(0) // len(self.sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeFfn(_Routed, _Chained):
    op = "moe_ffn"
    width: int

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        keys = jax.random.split(key, 5)
        experts = jnp.asarray(self.chosen_experts())
        return (
            self.normal(keys[0], self.tokens, self.hidden),
            mj.Routing(experts, jax.random.uniform(keys[1], experts.shape)),
            self.weight(keys[2], device_kind, self.experts, self.hidden, self.width),
            self.weight(keys[3], device_kind, self.experts, self.hidden, self.width),
            self.weight(keys[4], device_kind, self.experts, self.width, self.hidden),
        )

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return *jax.tree.map(lambda leaf: leaf[rows], operands[:2]), *operands[2:]

    def operations(self) -> int:
        return 6 * self.tokens * self.top_k * self.hidden * self.width

    def unread_bytes(self, *operands: Any) -> int:
        used = len(np.unique(self.chosen_experts()))
        return total_bytes(operands[2:]) * (self.experts - used) // self.experts


class EvenMoeFfn(MoeFfn):
    """Tokens draw experts from one shuffled deck after another, so all get as many rows."""

    def chosen_experts(self) -> np.ndarray:
        slots = self.tokens * self.top_k
        decks = np.random.default_rng(0).random((-(-slots // self.experts), self.experts))
        return decks.argsort().astype(np.int32).ravel()[:slots].reshape(-1, self.top_k)

    def sample(self, rows: Array, *operands: Any) -> Operands:
        """Only the experts that these rows use, since the reference visits all that it gets."""
        x, routing, *weights = super().sample(rows, *operands)
        used = routing.experts.ravel()
        renumbered = mj.Routing(jnp.arange(used.size).reshape(-1, self.top_k), routing.weights)
        return x, renumbered, *jax.tree.map(lambda leaf: leaf[used], weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PostProjection(_Chained):
    op = "post_projection"
    tokens: int
    heads: int
    hidden: int
    latent: int = 512
    value: int = 128

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        keys = jax.random.split(key, 3)
        return (
            self.normal(keys[0], self.tokens, self.heads, self.latent),
            self.normal(keys[1], self.heads, self.latent, self.value, deviation=self.latent**-0.5),
            self.weight(keys[2], device_kind, self.heads * self.value, self.hidden),
        )

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return operands[0][rows], *operands[1:]

    def operations(self) -> int:
        return 2 * self.tokens * self.heads * self.value * (self.latent + self.hidden)

    def float_operations(self) -> int:
        return super().float_operations() or 2 * self.tokens * self.heads * self.value * self.latent
