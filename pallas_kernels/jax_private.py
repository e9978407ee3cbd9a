"""Every private name of JAX that the kernels and their interpreters use.

A name is looked up when it is imported from here. If JAX has dropped it, that import raises an
ImportError that says so, and only the modules that need the name are lost.
"""

import contextlib
import inspect
import pkgutil
import threading
from collections.abc import Iterator
from typing import Any

import jax

_MOSAIC = "jax.experimental.mosaic.gpu"
_GPU_INTERPRETER = "jax._src.pallas.mosaic_gpu.interpret"
_NAMES = {
    "jax._src.dispatch": "runtime_tokens",
    "jax._src.state.discharge": "run_state_p",
    "jax._src.pallas.mosaic_gpu.primitives": "commit_smem_p wgmma_wait_p",
    "jax._src.pallas.mosaic.interpret.interpret_pallas_call": "_clean_up_shared_memory races",
    f"{_GPU_INTERPRETER}.shared_memory": "get_memory_space_idx",
    f"{_GPU_INTERPRETER}.gpu_callbacks": """
        HostAllocationKey TOKEN_SHAPE_DTYPE _get_shared_memory _remove_noop_transforms
        call_allocate_buffer call_deallocate_buffer call_get call_make_allocation_request_array
        cluster_finished fail_on_exception get_races reset_gpu_interpret_mode_state wgmma""",
    f"{_GPU_INTERPRETER}.jaxpr_interpret": "JaxprInterpreter",
    f"{_GPU_INTERPRETER}.jaxpr_interpret:JaxprInterpreter": """
        _interpret_commit_smem_p _interpret_get_p _interpret_wgmma_accumulator_deref_p
        _interpret_wgmma_ref_p""",
    f"{_MOSAIC}:FragmentedArray": "_lift_fast_instr _pointwise",
    _MOSAIC: "FragmentedArray TiledLayout",
}
# These classes are public, but not the arguments that the kernels give them.
_KEYWORDS = {
    "FragmentedArray": ("_registers", "_layout", "_is_signed"),
    "TiledLayout": ("_check_canonical",),
}
_OWNERS = {name: owner for owner, names in _NAMES.items() for name in names.split()}
_one_thread_at_a_time = threading.RLock()


def __getattr__(name: str) -> Any:
    if name not in _OWNERS:
        raise AttributeError(f"{name} is not listed in {__name__}")
    lacks = f"the kernel needs {_OWNERS[name]}.{name}{{}}, which jax {jax.__version__} lacks"
    try:
        value = getattr(pkgutil.resolve_name(_OWNERS[name]), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(lacks.format("")) from error
    for keyword in _KEYWORDS.get(name, ()):
        if keyword not in inspect.signature(value).parameters:
            raise ImportError(lacks.format(f"({keyword}=)"))
    return value


def require(*names: str) -> None:
    for name in names:
        __getattr__(name)


@contextlib.contextmanager
def replaced(**replacements: Any) -> Iterator[None]:
    """Puts these in place of JAX's own, in every thread, until the context ends."""
    with _one_thread_at_a_time, contextlib.ExitStack() as restore:
        for name, replacement in replacements.items():
            owner = pkgutil.resolve_name(_OWNERS[name])
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield
