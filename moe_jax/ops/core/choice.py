"""Which implementation a call takes on a target, and why."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from moe_jax.ops import backends
from moe_jax.ops.backends import Kernel, Tiles, implementation_of
from moe_jax.ops.core import forms, jax_private
from moe_jax.ops.core.call import Call
from moe_jax.ops.core.target import Target
from moe_jax.quant import Adapted


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation that one call of an op takes.

    Attributes:
        op: the op's name.
        implementation: "reference", "xla", "native" or "pallas".
        reason: why, in words.
        regime: the call's key in the tuning table; None if no kernel can take the call.
        tiles: the settings that the table gives the kernel.
        form: the call's dtypes, formats and sizes, with which a Pallas kernel must have passed.
    """

    op: str
    implementation: str
    reason: str
    regime: str | None = None
    tiles: Tiles = dataclasses.field(default_factory=dict)
    form: str = "*"


@dataclasses.dataclass(frozen=True)
class Plan:
    choice: Choice
    kernel: Kernel | None = None
    interpreter: str | None = None


_interpreters = contextvars.ContextVar[tuple[str, ...]]("interpreters", default=("tpu", "hopper"))


@contextlib.contextmanager
def interpreting(backend: str) -> Iterator[None]:
    """Makes "pallas" on a CPU mean this back end's interpreter, and raises if it saw a race."""
    token = _interpreters.set((backend,))
    try:
        yield
        jax.effects_barrier()
    finally:
        _interpreters.reset(token)
        with contextlib.suppress(ImportError):  # Then it has refused every call.
            if backends.load(backend).unavailable() is None:
                backends.load_interpreter(backend).finish()


def interpreters_for(arrays: Iterable[Any]) -> tuple[str, ...]:
    """The interpreters that "pallas" may need. Their side effects are declared before lowering."""
    return _interpreters.get() if Target.expected_for(arrays).platform == "cpu" else ()


def plan(call: Call, target: Target) -> Plan:
    """Raises a ValueError if an implementation that was named cannot take the call."""
    name = call.invocation.implementation
    if name is None:
        return _fastest(call, target)
    if name in ("reference", "xla"):
        return Plan(Choice(call.op.name, name, "it was asked for by name"))
    return _named_kernel(call, target, name)


def _fastest(call: Call, target: Target) -> Plan:
    op, backend = call.op.name, target.backend
    if backend is None:
        return Plan(Choice(op, "xla", f"there are no kernels for {target.device_kind}"))
    name = implementation_of(backend)
    kernel = _kernel_or_refusal(call, target, backend)
    if isinstance(kernel, str):
        return Plan(Choice(op, "xla", f"{name} refuses the call: {kernel}"))

    regime, form = _keys(call, kernel, backend)
    entry = call.invocation.table.find(target.device_kind, op, regime, form)
    choose = functools.partial(Choice, op, regime=regime, form=form)
    if entry is not None and entry.implementation == name:
        return Plan(choose(name, "the tuning table says so", tiles=entry.tiles), kernel)
    if entry is not None:
        reason = f"the tuning table says {entry.implementation!r} rather than {name!r}"
        return Plan(choose("xla", reason))
    if name == "pallas":  # Some faults show only on the real chip.
        reason = (
            f"the kernel has not passed in this form on {target.device_kind}; run `moe-jax tune`"
        )
        return Plan(choose("xla", reason))
    return Plan(choose(name, f"it is the default on {target.device_kind}"), kernel)


def _named_kernel(call: Call, target: Target, name: str) -> Plan:
    op = call.op.name
    is_interpreted = name == "pallas" and target.platform == "cpu"
    if is_interpreted:
        candidates = call.invocation.interpreters
    else:
        candidates = tuple(b for b in [target.backend] if b and implementation_of(b) == name)

    refusals = []
    for backend in candidates:
        kernel = _kernel_or_refusal(call, target, backend)
        if isinstance(kernel, str):
            refusals.append(f"{backend}: {kernel}" if len(candidates) > 1 else kernel)
            continue
        regime, form = _keys(call, kernel, backend)
        entry = call.invocation.table.find(target.device_kind, op, regime, form)
        is_for_kernel = entry is not None and entry.implementation in (name, "xla")
        tiles = entry.tiles if entry and is_for_kernel else {}
        how = f", and runs in the {backend} interpreter" if is_interpreted else ""
        choice = Choice(op, name, f"it was asked for by name{how}", regime, tiles, form)
        return Plan(choice, kernel, backend if is_interpreted else None)

    if call.invocation.may_fall_back:
        return _fastest(call, target)
    if is_interpreted and not candidates:
        refusals.append("to interpret it, trace the call with the CPU as the default device")
    reason = "; ".join(refusals) or "it has no kernels for this kind of device"
    raise ValueError(f"{op} cannot use implementation={name!r} on {target.device_kind}: {reason}")


def _kernel_or_refusal(call: Call, target: Target, name: str) -> Kernel | str:
    if target.is_sharded:
        return "the call spans several devices, and a kernel runs on one; wrap it in shard_map"
    backend = backends.load(name)
    if reason := backend.unavailable():
        return reason
    is_pallas = implementation_of(name) == "pallas"
    if is_pallas and target.in_shard_map and jax_private.check_vma is None:
        return f"under shard_map it needs the switch check_vma, which jax {jax.__version__} lacks"
    try:
        kernel = backend.kernel(call.op.name)
        if is_pallas and target.platform == "cpu":
            backends.load_interpreter(name)
    except ImportError as error:
        return str(error)
    if kernel is None:
        return f"there is no {name} kernel for {call.op.name}"
    has_adapter = any(isinstance(x, Adapted) for x in call.operands)
    if is_pallas and has_adapter and not kernel.takes_adapters:
        return "its weights have an adapter"
    return kernel.refusal(*call.operands, **call.options) or kernel


def _keys(call: Call, kernel: Kernel, backend: str) -> tuple[str, str]:
    """The regime and the form. The native kernels need no proof, so all their forms are one."""
    regime = kernel.regime(*call.operands, **call.options)
    return regime, "*" if backend == "native" else forms.form_of(call)
