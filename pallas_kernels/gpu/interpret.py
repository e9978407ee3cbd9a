"""Runs the Mosaic GPU kernels on a CPU, in JAX's GPU interpreter, with race detection.

The stock interpreter treats `wgmma` as instantaneous and hides its reads from the race detector.
Here a `wgmma` reads shared memory from its issue until the wait that retires it, so a missing
`barrier_wait`, `commit_smem`, `wgmma_wait` or `delay_release` is reported as a race. On jax 0.11
this module also supplies a left operand in registers, `pl.run_state`, and an error for each race.
"""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu
from jax.ref import AbstractRef

from pallas_kernels.jax_private import (
    TOKEN_SHAPE_DTYPE,
    HostAllocationKey,
    JaxprInterpreter,
    _get_shared_memory,
    call_allocate_buffer,
    call_deallocate_buffer,
    call_get,
    call_make_allocation_request_array,
    commit_smem_p,
    fail_on_exception,
    get_memory_space_idx,
    get_races,
    require,
    reset_gpu_interpret_mode_state,
    run_state_p,
    runtime_tokens,
    wgmma,
    wgmma_wait_p,
)
from pallas_kernels.mode import interpreted

plgpu: Any = mosaic_gpu
_Operands = Callable[[], Sequence[Any]]
_NEEDS_BACKPORTS = jax.__version_info__ < (0, 12, 1)
if _NEEDS_BACKPORTS:
    from pallas_kernels.jax_private import _remove_noop_transforms, cluster_finished


def interpret_mode() -> AbstractContextManager[None]:
    """Kernels lowered in this context are interpreted when they run, which may be after it ends.

    A race or an out-of-range access raises from the computation; call `finish` before the next
    one. A wrong barrier count hangs, so give tests a timeout.
    """
    mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    backports = {"cluster_finished": _raise_on_races} if _NEEDS_BACKPORTS else {}
    return interpreted(mode, JaxprInterpreter=_Interpreter, wgmma=_tracked_wgmma, **backports)


def finish() -> None:
    """Forgets a failed kernel, whose error would otherwise be raised by every later one."""
    reset_gpu_interpret_mode_state()
    runtime_tokens.clear()


@fail_on_exception
def _raise_on_races(*, token: Any) -> Any:
    if get_races().races_found:
        raise RuntimeError("RACE DETECTED; the two accesses are named on standard output")
    return cluster_finished(token=token)


def _tensor_core(memory: Any, thread: Any) -> tuple[int, list[int]]:
    """The vector-clock entry that counts a warpgroup's wgmmas, and the counts still in flight."""
    in_flight = vars(memory).setdefault("wgmmas_in_flight", {}).setdefault(thread, [])
    return memory.thread_to_vc_position(thread.warp(0)), in_flight


@fail_on_exception
def _tracked_wgmma(*, token: Any, thread: Any, source_info: Any, **operands: Any) -> Any:
    memory = _get_shared_memory()
    if memory.detect_races:
        entry, in_flight = _tensor_core(memory, thread)
        # Ahead of the warpgroup's own clock, so nothing follows these reads until a wait.
        reading = memory.get_clock(thread).async_smem_clock
        reading.clock[entry] = max([reading.clock[entry], *in_flight]) + 1
        in_flight.append(reading.clock[entry])
        for side in "b" if operands.get("a_is_value") else "ab":
            key = HostAllocationKey.from_array(operands[f"{side}_allocation_key_as_array"])
            if key.memory_space_id == get_memory_space_idx(plgpu.SMEM):
                window = memory.access(key, _indexers(operands[f"{side}_transforms"]))
                get_races().check_read(thread, reading, key, window, source_info)
    return wgmma(token=token, thread=thread, source_info=source_info, **operands)


def _indexers(transforms: Any) -> Any:
    if _NEEDS_BACKPORTS:
        transforms = _remove_noop_transforms(transforms)
    return jax.tree.map(int, transforms)


def _retire_wgmmas(token: Any, thread: Any, allowed_in_flight: Any) -> Any:
    memory = _get_shared_memory()
    entry, in_flight = _tensor_core(memory, thread)
    while len(in_flight) > int(allowed_in_flight):
        count = in_flight.pop(0)
        with memory.lock:
            clocks = memory.clocks[thread]
            for proxy in (clocks.generic_clock, clocks.async_smem_clock):
                proxy.clock[entry] = max(proxy.clock[entry], count)
    return token


class _Interpreter(JaxprInterpreter):
    def interpret(self, jaxpr: Any, token: Any, *args: Any) -> Any:
        # The base class has no hook for these two, so they ride on a primitive that has one.
        eqns = [
            eqn.replace(primitive=commit_smem_p, params={"stands_for": eqn})
            if eqn.primitive in (wgmma_wait_p, run_state_p)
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
        if original.primitive is wgmma_wait_p:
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
            token, results[i] = call_get(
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
        return io_callback(_retire_wgmmas, TOKEN_SHAPE_DTYPE, token, self.thread, allowed_in_flight)

    def _hold(self, token: Any, value: Any) -> Any:
        """Puts a value in a buffer private to this warpgroup, and returns the buffer's key."""
        token, request = call_make_allocation_request_array(
            token=token,
            compute_unit=self.thread,
            memory_space_id=get_memory_space_idx(plgpu.REGS),
        )
        return call_allocate_buffer(
            token=token,
            mesh_location=self.mesh_location,
            thread=self.thread,
            allocation_request_as_array=request,
            value=value,
        )

    def _release(self, token: Any, key: Any) -> Any:
        return call_deallocate_buffer(
            token=token,
            mesh_location=self.mesh_location,
            thread=self.thread,
            allocation_key_as_array=key,
        )


# An override of a method that JAX has renamed would never be called.
require(*(name for name in vars(_Interpreter) if name.startswith("_interpret_")))
