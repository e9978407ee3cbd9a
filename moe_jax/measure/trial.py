"""One op's workload in one process: compile every variant, then check and time each."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure import timing
from moe_jax.measure.cases import Case, Operands
from moe_jax.measure.results import Result
from moe_jax.ops import backends
from moe_jax.ops.core import forms
from moe_jax.ops.core.explain import trace_calls
from moe_jax.ops.core.target import Target
from moe_jax.ops.packing import xla_layout
from moe_jax.quant import QArray, to_layout

_SAMPLED_ROWS = 16


def row_errors(actual: Any, expected: Any) -> Array:
    """The relative error of each row, leaf after leaf. NaN or a wrong index is infinite."""

    def errors(a: Array, b: Array) -> Array:
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        if b.dtype == jnp.int32:
            return jnp.where((a == b).all(axis=1), 0.0, jnp.inf)
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        error = jnp.linalg.norm(a - b, axis=1) / jnp.maximum(jnp.linalg.norm(b, axis=1), 1e-30)
        return jnp.where(jnp.isnan(error), jnp.inf, error)

    return jax.tree.map(errors, actual, expected)


def spaced_rows(out: Any, count: int) -> np.ndarray:
    last = jax.tree.leaves(out)[0].shape[0] - 1
    return np.unique(np.linspace(0, last, count).astype(np.int32))


def sampled_errors(out: Any, expected: Any, rows: np.ndarray) -> Array:
    """Against what `Case.expected` gave for these rows. It gives None for what it leaves out."""
    out = jax.tree.map(lambda a, b: None if b is None else a, out, expected)
    sampled = jax.tree.map(lambda a, b: a if len(a) == len(b) else a[rows], out, expected)
    return row_errors(sampled, expected)


def kernels_of(target: Target) -> Any:
    """The name of the implementation that is tried against XLA."""
    return "native" if target.platform == "cpu" else "pallas"


def compiled(function: Callable[..., Any], *specs: Any, **options: Any) -> Any:
    # A new function each time, or JAX would reuse a trace made with other tiles.
    return jax.jit(lambda *operands: function(*operands)).lower(*specs).compile(options)


def _is_weight(operand: Any) -> bool:
    return isinstance(operand, QArray) and operand.axis == -2


class OpTrial:
    """Building one only traces. With `tune` it has every candidate tiling, and times them."""

    def __init__(self, workload: str, case: Case, *, tune: bool, device_kind: str | None = None):
        self._case, self._is_timed = case, tune and not case.edge
        self._target = Target.of_kind(device_kind) if device_kind else Target.expected_for(())
        self._specs = jax.eval_shape(self._packed_operands)
        self._out = jax.eval_shape(functools.partial(case.call, implementation="xla"), *self._specs)
        self._bytes = case.least_bytes(self._specs, self._out)
        self._calls = timing.calls_per_program(self._bytes) if self._is_timed else 1
        self._programs: dict[Hashable, Any] = {}
        self.planned = self._plan(workload, tune)

    def prepare(self) -> None:
        self._make = compiled(self._packed_operands)
        if any(variant.unpacked for variant in self.planned):
            self._unpack = compiled(self._for_xla, *self._specs)
        self._compile_checks()
        if self._is_timed:
            timing.prepare()

    def compile(self, variant: Result) -> None:
        call = functools.partial(self._case.call, implementation=variant.implementation)
        specs = self._unpack.out_info if variant.unpacked else self._specs
        entry = mj.tuning.Entry("*", variant.op, "*", variant.implementation, variant.tiles)
        with mj.tuning.override(entry):
            program = compiled(timing.in_a_row(call), *[specs] * self._calls)
        self._programs[variant.variant] = program

    def start(self) -> None:
        self._operands = [self._make() for _ in range(self._calls)]  # equal, but not shared
        self._expected = jax.block_until_ready(self._reference(*self._operands[0]))
        self._trusted = None

    def run(self, variant: Result) -> Result:
        """Compares it with the reference, on a sample of rows if the workload is large.

        It is also compared on every row with the XLA version, once that has passed.
        """
        operands = self._operands
        if variant.unpacked:
            operands = [self._unpack(*packed) for packed in operands]
        run = functools.partial(self._programs[variant.variant], *operands)
        jax.block_until_ready([self._poison() for _ in operands])  # freed for the results to reuse
        outs = run()
        trusted = outs[0] if self._trusted is None else self._trusted
        errors = [self._compare(out, self._expected, trusted) for out in outs]
        error = max(map(self._case.worst_error, errors))
        result = dataclasses.replace(variant, error=error if math.isfinite(error) else None)
        if error > (tolerance := self._case.tolerance()):
            return result.failed(f"error {error:.1e} is over {tolerance:.0e}")
        self._trusted = trusted
        seconds = timing.Timer()(run) / self._calls if self._is_timed else None
        return dataclasses.replace(result, status="ok", seconds=seconds)

    def _packed_operands(self) -> Operands:
        with mj.tuning.override(mj.tuning.Entry("*", "*", "*", kernels_of(self._target))):
            return self._case.operands(jax.random.key(0), self._target.device_kind)

    def _for_xla(self, *operands: Any) -> Operands:
        return tuple(
            to_layout(x, xla_layout(x, self._target)) if _is_weight(x) else x for x in operands
        )

    def _plan(self, workload: str, tune: bool) -> list[Result]:
        weights = [x for x in self._specs if _is_weight(x)]
        kernel = Result(
            workload=workload,
            op=self._case.op,
            implementation=kernels_of(self._target),
            edge=self._case.edge,
            weight_type=forms.type_of(weights[0]) if weights else None,
            bytes=self._bytes,
            operations=self._case.operations(),
        )
        kernels = self._kernel_variants(kernel, tune)
        regime, form = kernels[0].regime, kernels[0].form
        xla = dataclasses.replace(kernel, implementation="xla", regime=regime, form=form)
        # An accelerator's weights are laid out for XLA unless a kernel wins for some call on them.
        is_packed = any(w.layout != xla_layout(w, self._target) for w in weights)
        if kernel.implementation == "pallas" and is_packed:
            return [dataclasses.replace(xla, unpacked=True), xla, *kernels]
        return [xla, *kernels]

    def _kernel_variants(self, common: Result, tune: bool) -> list[Result]:
        call = functools.partial(self._case.call, implementation=common.implementation)
        try:
            [choice] = mj.explain(call, *self._specs, device_kind=self._target.device_kind)
        except ValueError as refusal:
            return [dataclasses.replace(common, status="skipped", reason=str(refusal))]
        tilings = [dict(choice.tiles)]
        if tune:
            [traced] = trace_calls(call, *self._specs)
            kernel = backends.load(str(self._target.backend)).kernel(common.op)
            assert kernel is not None
            candidates = kernel.candidates(*traced.operands, **traced.options)
            tilings = [{}, *(dict(tiles) for tiles in candidates if tiles)]
        common = dataclasses.replace(common, regime=choice.regime, form=choice.form)
        return [dataclasses.replace(common, tiles=tiles) for tiles in tilings]

    def _compile_checks(self) -> None:
        out = self._out
        rows = spaced_rows(out, _SAMPLED_ROWS)

        def compare(out: Any, reference: Any, trusted: Any) -> Any:
            return sampled_errors(out, reference, rows), row_errors(out, trusted)

        def poison() -> Any:
            return jax.tree.map(lambda leaf: jnp.full(leaf.shape, -77, leaf.dtype), out)

        reference = functools.partial(self._case.expected, rows)
        # The reference is not timed, and tuning its products would take longer than they do.
        self._reference = compiled(reference, *self._specs, xla_gpu_autotune_level=0)
        self._compare = compiled(compare, out, self._reference.out_info, out)
        self._poison = compiled(poison)
