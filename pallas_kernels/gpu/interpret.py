"""Runs the Mosaic GPU kernels on a CPU, in JAX's GPU interpreter, with race detection.

The stock interpreter treats `wgmma` as instantaneous and hides its reads from the race detector.
Here a `wgmma` reads shared memory from its issue until the wait that retires it, so a missing
`barrier_wait`, `commit_smem`, `wgmma_wait` or `delay_release` is reported as a race. On jax 0.11
this module also supplies a left operand in registers, `pl.run_state`, and an error for each race.

All of this leans on JAX's private modules.
"""

# These private modules differ in the older jax that types are checked against.
# mypy: disable-error-code="attr-defined, call-arg, misc, union-attr"

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import callback, dispatch
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import (
    gpu_callbacks,
    jaxpr_interpret,
    shared_memory,
)
from jax._src.state import discharge
from jax._src.state.types import AbstractRef
from jax.experimental.pallas import mosaic_gpu

plgpu: Any = mosaic_gpu
_Operands = Callable[[], Sequence[Any]]
_NEEDS_BACKPORTS = jax.__version_info__ < (0, 12, 1)


@contextlib.contextmanager
def interpret_mode() -> Iterator[None]:
    """Kernels traced in this context are interpreted when they run, which may be after it ends.

    A race or an out-of-range access raises from the computation; call `reset` before the next
    one. A wrong barrier count hangs, so give tests a timeout.
    """
    _extend_interpreter()
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


def reset() -> None:
    """Forgets a failed kernel, whose error would otherwise be raised by every later one."""
    gpu_callbacks.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()


@functools.cache
def _extend_interpreter() -> None:
    # JAX builds the interpreter when it lowers a kernel, long after tracing, so these stay.
    jaxpr_interpret.JaxprInterpreter = _Interpreter
    gpu_callbacks.wgmma = _with_tracked_reads(gpu_callbacks.wgmma)
    if _NEEDS_BACKPORTS:
        gpu_callbacks.cluster_finished = _raising_on_races(gpu_callbacks.cluster_finished)


def _raising_on_races(finish_block: Callable[..., Any]) -> Callable[..., Any]:
    @gpu_callbacks.fail_on_exception
    def checked(*, token: Any) -> Any:
        if gpu_callbacks.get_races().races_found:
            raise RuntimeError("RACE DETECTED; the two accesses are named on standard output")
        return finish_block(token=token)

    return checked


def _tensor_core(memory: Any, thread: Any) -> tuple[int, list[int]]:
    """The vector-clock entry that counts a warpgroup's wgmmas, and the counts still in flight."""
    in_flight = vars(memory).setdefault("wgmmas_in_flight", {}).setdefault(thread, [])
    return memory.thread_to_vc_position(thread.warp(0)), in_flight


def _with_tracked_reads(wgmma: Callable[..., Any]) -> Callable[..., Any]:
    @gpu_callbacks.fail_on_exception
    def tracked(*, token: Any, thread: Any, source_info: Any, **operands: Any) -> Any:
        memory = gpu_callbacks._get_shared_memory()
        if memory.detect_races:
            entry, in_flight = _tensor_core(memory, thread)
            # Ahead of the warpgroup's own clock, so nothing follows these reads until a wait.
            reading = memory.get_clock(thread).async_smem_clock
            reading.clock[entry] = max([reading.clock[entry], *in_flight]) + 1
            in_flight.append(reading.clock[entry])
            for side in "b" if operands.get("a_is_value") else "ab":
                key = gpu_callbacks.HostAllocationKey.from_array(
                    operands[f"{side}_allocation_key_as_array"]
                )
                if key.memory_space_id == shared_memory.get_memory_space_idx(plgpu.SMEM):
                    window = memory.access(key, _indexers(operands[f"{side}_transforms"]))
                    gpu_callbacks.get_races().check_read(thread, reading, key, window, source_info)
        return wgmma(token=token, thread=thread, source_info=source_info, **operands)

    return tracked


def _indexers(transforms: Any) -> Any:
    if _NEEDS_BACKPORTS:
        transforms = gpu_callbacks._remove_noop_transforms(transforms)
    return jax.tree.map(int, transforms)


def _retire_wgmmas(token: Any, thread: Any, allowed_in_flight: Any) -> Any:
    memory = gpu_callbacks._get_shared_memory()
    entry, in_flight = _tensor_core(memory, thread)
    while len(in_flight) > int(allowed_in_flight):
        count = in_flight.pop(0)
        with memory.lock:
            clocks = memory.clocks[thread]
            for proxy in (clocks.generic_clock, clocks.async_smem_clock):
                proxy.clock[entry] = max(proxy.clock[entry], count)
    return token


class _Interpreter(jaxpr_interpret.JaxprInterpreter):
    def interpret(self, jaxpr: Any, token: Any, *args: Any) -> Any:
        # The base class has no hook for these two, so they ride on a primitive that has one.
        eqns = [
            eqn.replace(primitive=primitives.commit_smem_p, params={"stands_for": eqn})
            if eqn.primitive in (primitives.wgmma_wait_p, discharge.run_state_p)
            else eqn
            for eqn in jaxpr.eqns
        ]
        rewritten = types.SimpleNamespace(
            constvars=jaxpr.constvars, invars=jaxpr.invars, eqns=eqns, outvars=jaxpr.outvars
        )
        return super().interpret(rewritten, token, *args)

    def _interpret_commit_smem_p(self, eqn: Any, token: Any, operands: _Operands) -> Any:
        original = eqn.params.get("stands_for")
        if original is None:
            return super()._interpret_commit_smem_p(eqn, token, operands)
        if original.primitive is primitives.wgmma_wait_p:
            return self._wait(token, original.params["n"]), []
        token, results = self._run_state(original, token, operands)
        return self._wait(token, 0), results

    def _interpret_wgmma_accumulator_deref_p(
        self, eqn: Any, token: Any, operands: _Operands
    ) -> Any:
        if eqn.params["wait_n"] is not None:
            token = self._wait(token, eqn.params["wait_n"])
        return super()._interpret_wgmma_accumulator_deref_p(eqn, token, operands)

    def _interpret_get_p(self, eqn: Any, token: Any, operands: _Operands) -> Any:
        if eqn.invars[0].aval.memory_space == plgpu.REGS:  # reading an accumulator waits for it
            token = self._wait(token, 0)
        return super()._interpret_get_p(eqn, token, operands)

    def _interpret_wgmma_ref_p(self, eqn: Any, token: Any, operands: _Operands) -> Any:
        if not _NEEDS_BACKPORTS or isinstance(eqn.invars[1].aval, AbstractRef):
            return super()._interpret_wgmma_ref_p(eqn, token, operands)
        accumulator, left, *rest = operands()
        token, left = self._hold(token, left)
        token, _ = super()._interpret_wgmma_ref_p(eqn, token, lambda: [accumulator, left, *rest])
        return self._release(token, left), []

    def _run_state(self, eqn: Any, token: Any, operands: _Operands) -> Any:
        refs, held = list(operands()), []
        for i, var in enumerate(eqn.invars):
            if not isinstance(var.aval, AbstractRef):
                token, refs[i] = self._hold(token, refs[i])
                held.append(i)
        token, _ = self.interpret(eqn.params["jaxpr"], token, *refs)
        results = list(refs)
        for i in held:
            token, results[i] = gpu_callbacks.call_get(
                token=token,
                result_shape_and_dtype=eqn.params["jaxpr"].invars[i].aval.inner_aval,
                mesh_location=self.mesh_location,
                thread=self.thread,
                allocation_key_as_array=refs[i],
                transforms=(),
            )
            token = self._release(token, refs[i])
        return token, results

    def _wait(self, token: Any, allowed_in_flight: Any) -> Any:
        result = gpu_callbacks.TOKEN_SHAPE_DTYPE
        return callback.io_callback(_retire_wgmmas, result, token, self.thread, allowed_in_flight)

    def _hold(self, token: Any, value: Any) -> Any:
        """Puts a value in a buffer private to this warpgroup, and returns the buffer's key."""
        token, request = gpu_callbacks.call_make_allocation_request_array(
            token=token,
            compute_unit=self.thread,
            memory_space_id=shared_memory.get_memory_space_idx(plgpu.REGS),
        )
        return gpu_callbacks.call_allocate_buffer(
            token=token,
            mesh_location=self.mesh_location,
            thread=self.thread,
            allocation_request_as_array=request,
            value=value,
        )

    def _release(self, token: Any, key: Any) -> Any:
        return gpu_callbacks.call_deallocate_buffer(
            token=token,
            mesh_location=self.mesh_location,
            thread=self.thread,
            allocation_key_as_array=key,
        )
