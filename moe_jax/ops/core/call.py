"""What an op is made of, and the static description of one call to it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from moe_jax.ops import checks
from moe_jax.ops.core.target import NO_HINTS, Hints
from moe_jax.ops.core.tuning import Snapshot

Implementation = Literal["reference", "xla", "native", "pallas"] | None

_NAMES = ("reference", "xla", "native", "pallas", None)


def check_implementation(implementation: Implementation) -> None:
    checks.one_of("implementation", implementation, _NAMES)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """The parts of an op that every device shares. Each takes the op's options by keyword.

    Attributes:
        name: its name in back ends and in the tuning table.
        results: maps the operands' shapes and dtypes to those of the results.
        reference: the plain statement of the op.
        xla: the efficient version for any device. It also takes `target=`.
        backward: maps (operands, results, cotangents) and `target=` to a gradient or None for each
            operand, in XLA. By default `xla` is differentiated.
        row_operands: how many leading operands hold independent rows, as each result then does.
        pull_back: in place of `backward`, makes the gradients from other ops. It gets a function
            that runs an op, the operands, what was kept, the cotangents, and as `wanted=` the
            operands with a flag for each leaf.
        keeping: the op that returns (results, what to keep for `pull_back`). By default the
            results are kept.
        axes: along which the op can be cut; see `core/axes.py`.
    """

    name: str
    results: Callable[..., Any] = dataclasses.field(repr=False)
    reference: Callable[..., Any] = dataclasses.field(repr=False)
    xla: Callable[..., Any] = dataclasses.field(repr=False)
    backward: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    row_operands: int = dataclasses.field(default=0, repr=False)
    pull_back: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    keeping: "Op | None" = dataclasses.field(default=None, repr=False)
    axes: str | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Invocation:
    """All that is static about a call but its shapes."""

    op: Op
    option_items: tuple[tuple[str, Any], ...]
    implementation: Implementation
    table: Snapshot
    interpreters: tuple[str, ...] = ()  # The back ends to try if "pallas" lands on a CPU.
    may_fall_back: bool = False  # Whether a named kernel's refusal leaves the choice open.
    hints: Hints = NO_HINTS


@dataclasses.dataclass(frozen=True)
class Call:
    """An invocation with the shapes and dtypes of its operands."""

    invocation: Invocation
    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, invocation: Invocation, operands: tuple[Any, ...]) -> "Call":
        leaves, tree = jax.tree.flatten(operands)
        return cls(invocation, tree, tuple(spec(leaf) for leaf in leaves))

    @property
    def op(self) -> Op:
        return self.invocation.op

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.tree.unflatten(self.leaves)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.invocation.option_items)

    @property
    def results(self) -> Any:
        return self.op.results(*self.operands, **self.options)

    def __repr__(self) -> str:
        return f"{self.op.name}(implementation={self.invocation.implementation!r})"


def spec(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
