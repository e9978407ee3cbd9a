"""One workload in one process: compile every variant, then check and time each on the device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure import timing
from moe_jax.measure.cases import Case
from moe_jax.ops import backends
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.core.explain import trace_calls
from moe_jax.quant import QArray, to_layout

_SAMPLED_ROWS = 16
_KERNELS: dict[str, tuple[Implementation, str]] = {
    "cpu": ("native", "native"),
    "gpu": ("pallas", "hopper"),
    "tpu": ("pallas", "tpu"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What became of one implementation, with one tiling, on one workload."""

    workload: str
    op: str
    implementation: Any  # its name, or "-" if the workload failed as a whole
    regime: str | None = None  # None if no kernel takes the call
    tiles: dict[str, int] = dataclasses.field(default_factory=dict)
    status: Literal["ok", "failed", "skipped"] = "failed"
    reason: str = ""
    error: float | None = None
    seconds: float | None = None
    launches: tuple[tuple[str, float], ...] = ()
    bytes: int = 0  # each operand that is used read once, and the result written once
    operations: int = 0

    def failed(self, reason: str) -> "Result":
        return dataclasses.replace(self, status="failed", reason=reason)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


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


def _unpacked(operands: Any) -> Any:
    """XLA would rearrange packed weights on every call, which is no fair comparison."""
    return tuple(to_layout(x, "plain") if isinstance(x, QArray) else x for x in operands)


def _compile(function: Callable[..., Any], *specs: Any, **options: Any) -> Any:
    # A new function each time, or JAX would reuse a trace made with other tiles.
    return jax.jit(lambda *operands: function(*operands)).lower(*specs).compile(options)


class Trial:
    """Building one compiles everything, so that `results` can have the device to itself."""

    def __init__(self, workload: str, case: Case, *, tune: bool) -> None:
        self._case, self._tune = case, tune
        self._make = _compile(lambda: case.operands(jax.random.key(0), None))
        self._specs = self._make.out_info
        self._unpack = _compile(lambda *operands: _unpacked(operands), *self._specs)
        xla = functools.partial(case.call, implementation="xla")
        out = jax.eval_shape(xla, *self._specs)
        self._compile_checks(out)
        common = Result(
            workload=workload,
            op=case.op,
            implementation="xla",
            bytes=case.least_bytes(self._specs, out),
            operations=case.operations(),
        )
        kernels = self._kernel_variants(common)
        variants = [dataclasses.replace(common, regime=kernels[0].regime), *kernels]
        self._variants = [self._compile_variant(variant) for variant in variants]
        if tune and not case.edge:
            timing.prepare()

    @property
    def planned(self) -> list[Result]:
        return [result for result, _ in self._variants]

    def results(self) -> Iterator[Result]:
        """In the order of `planned`.

        Each variant is compared with the reference, on a sample of rows if the workload is large.
        Kernels are also compared on every row with the XLA version, once that has passed.
        """
        packed = self._make()
        reference = self._reference(*packed)
        timer = timing.Timer() if self._tune and not self._case.edge else None
        trusted = None
        for result, compiled in self._variants:
            if compiled is None:
                yield result
                continue
            try:
                operands = self._unpack(*packed) if result.implementation == "xla" else packed
                jax.block_until_ready(self._poison())  # freed at once, for the result to reuse
                out = compiled(*operands)
                errors = self._compare(out, reference, out if trusted is None else trusted)
                result = self._judge(result, errors)
                if result.status == "ok" and trusted is None:
                    trusted = out
                del out
                if result.status == "ok" and timer:
                    taken = timer(functools.partial(compiled, *operands))
                    result = dataclasses.replace(result, **vars(taken))
            except Exception as error:
                result = result.failed(one_line(error))
            yield result

    def _compile_checks(self, out: Any) -> None:
        count = jax.tree.leaves(out)[0].shape[0]
        rows = np.unique(np.linspace(0, count - 1, _SAMPLED_ROWS).astype(np.int32))

        def reference(*operands: Any) -> Any:
            sample = None if self._case.edge else self._case.sample(jnp.asarray(rows), *operands)
            return self._case.call(*(sample or operands), implementation="reference")

        def compare(out: Any, reference: Any, trusted: Any) -> Any:
            sampled = jax.tree.map(lambda a, b: a if len(a) == len(b) else a[rows], out, reference)
            return row_errors(sampled, reference), row_errors(out, trusted)

        def poison() -> Any:
            return jax.tree.map(lambda leaf: jnp.full(leaf.shape, -77, leaf.dtype), out)

        with jax.default_matmul_precision("highest"):
            # The reference is not timed, and tuning its products would take longer than they do.
            self._reference = _compile(reference, *self._specs, xla_gpu_autotune_level=0)
        self._compare = _compile(compare, out, self._reference.out_info, out)
        self._poison = _compile(poison)

    def _judge(self, result: Result, errors: Any) -> Result:
        error = self._case.worst_error(errors)
        result = dataclasses.replace(result, error=error if math.isfinite(error) else None)
        if error > (tolerance := self._case.tolerance()):
            return result.failed(f"error {error:.1e} is over {tolerance:.0e}")
        return dataclasses.replace(result, status="ok")

    def _kernel_variants(self, common: Result) -> list[Result]:
        implementation, backend = _KERNELS[jax.default_backend()]
        common = dataclasses.replace(common, implementation=implementation)
        call = functools.partial(self._case.call, implementation=implementation)
        try:
            [choice] = mj.explain(call, *self._specs)
        except ValueError as refusal:
            return [dataclasses.replace(common, status="skipped", reason=str(refusal))]
        tilings = [dict(choice.tiles)]
        if self._tune:
            [traced] = trace_calls(call, *self._specs)
            kernel = backends.load(backend).kernel(common.op)
            assert kernel is not None
            tilings = [{}]
            candidates = kernel.candidates(*traced.operands, **traced.options)
            tilings += [dict(tiles) for tiles in candidates if tiles]
        return [dataclasses.replace(common, regime=choice.regime, tiles=t) for t in tilings]

    def _compile_variant(self, result: Result) -> tuple[Result, Any]:
        if result.status == "skipped":
            return result, None
        entry = mj.tuning.Entry("*", result.op, "*", result.implementation, result.tiles)
        call = functools.partial(self._case.call, implementation=result.implementation)
        specs = self._unpack.out_info if result.implementation == "xla" else self._specs
        with mj.tuning.override(entry):
            try:
                return result, _compile(call, *specs)
            except Exception as error:
                return result.failed(one_line(error)), None
