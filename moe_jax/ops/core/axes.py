"""Runs an op on each device's share of sharded operands, so that it keeps its kernels.

An op's `axes` name the axes along which it can be cut, as in "T I, I O -> T O". An axis that is
left out or named `_` is never cut. A result that lacks an axis which is cut is summed over the
devices. Operands that lie otherwise are gathered as far as they have to be.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.ops.core.call import Call, Invocation
from moe_jax.quant import Adapted, QArray, base_of

Names = tuple[str, ...]
Run = Callable[[Invocation, tuple[Any, ...]], Any]

_WHOLE = "_"
_EXPERTS = "E"


@dataclasses.dataclass(frozen=True)
class Axes:
    """The names of each leaf's axes."""

    operands: list[Names]
    results: list[Names]

    @classmethod
    def of(cls, call: Call) -> "Axes":
        assert call.op.axes is not None
        left, right = (
            [tuple(names.split()) for names in side.split(",")] for side in call.op.axes.split("->")
        )
        results = call.results if isinstance(call.results, tuple) else (call.results,)
        pairs = [*zip(call.operands, left, strict=True)], [*zip(results, right, strict=True)]
        uncut = {name for x, names in pairs[0] for name in _uncut(x, names)}
        return cls(
            *([n for x, names in side for n in _of_leaves(x, names, uncut)] for side in pairs)
        )


def _uncut(x: Any, names: Names) -> Names:
    """A group of inputs shares a scale, and a kernel's layout mixes inputs and outputs."""
    if not isinstance(x := base_of(x), QArray):
        return ()
    return (names[x.axis],) if x.layout == "plain" else names[-2:]


def _of_leaves(x: Any, names: Names, uncut: set[str]) -> list[Names]:
    names = tuple(_WHOLE if name in uncut else name for name in names)
    if isinstance(x, Adapted):
        factors = [(*names[:-1], _WHOLE), (*names[:-2], _WHOLE, names[-1])]
        return _of_leaves(x.base, names, uncut) + factors
    return [names + (_WHOLE,) * (leaf.ndim - len(names)) for leaf in jax.tree.leaves(x)]


@dataclasses.dataclass(frozen=True)
class Cut:
    """The mesh axes that each of a call's axes is cut over."""

    call: Call
    axes: Axes
    over: Mapping[str, Names]

    @classmethod
    def following(cls, call: Call, specs: Sequence[jax.P], sizes: Mapping[str, int]) -> "Cut":
        """Where operands disagree, experts stay put, and then the first operand does."""
        axes = Axes.of(call)
        found = [
            (name, size, part if isinstance(part, tuple) else (part,))
            for names, leaf, spec in zip(axes.operands, call.leaves, specs, strict=True)
            for name, size, part in zip(names, leaf.shape, spec, strict=False)
            if name != _WHOLE and part
        ]
        over: dict[str, Names] = {}
        for name, size, part in sorted(found, key=lambda each: each[0] != _EXPERTS):
            free = tuple(axis for axis in part if not any(axis in used for used in over.values()))
            if free and name not in over and size % math.prod(sizes[axis] for axis in free) == 0:
                over[name] = free
        return cls(call, axes, over)

    def specs(self, leaves: Sequence[Names]) -> list[jax.P]:
        return [jax.P(*map(self.over.get, names)) for names in leaves]

    def on_each_device(self, run: Run) -> Callable[..., tuple[Any, ...]]:
        """Maps a device's share of the operands' leaves to its share of the results' leaves."""
        invocation, wanted = self.call.invocation, jax.tree.leaves(self.call.results)
        sums = [*map(self._summed_over, self.axes.results)]
        # A device's part of a sum may overflow float16 although the whole fits.
        widens = any(axes and y.dtype == jnp.float16 for y, axes in zip(wanted, sums, strict=True))
        if widens and "out_dtype" in self.call.options:
            options = self.call.options | {"out_dtype": jnp.dtype(jnp.float32)}
            invocation = dataclasses.replace(invocation, option_items=tuple(options.items()))

        def on_device(*leaves: Any) -> tuple[Any, ...]:
            if widens:
                leaves = tuple(
                    x.astype(jnp.float32) if x.dtype == jnp.float16 else x for x in leaves
                )
            operands, own = self.call.tree.unflatten(leaves), invocation
            if _EXPERTS in self.over:
                # The second operand has the experts' ids. Those of other devices are skipped.
                held = len(leaves[[names[0] for names in self.axes.operands].index(_EXPERTS)])
                ids = operands[1] - held * lax.axis_index(self.over[_EXPERTS])
                operands = (operands[0], ids, *operands[2:])
                devices = lax.axis_size(self.over[_EXPERTS])
                hints = dataclasses.replace(own.hints, occupancy=own.hints.occupancy / devices)
                own = dataclasses.replace(own, hints=hints)
            results = zip(jax.tree.leaves(run(own, operands)), sums, wanted, strict=True)
            return tuple(lax.psum(y, axes).astype(like.dtype) for y, axes, like in results)

        return on_device

    def _summed_over(self, names: Names) -> Names:
        return tuple(axis for name, part in self.over.items() if name not in names for axis in part)
