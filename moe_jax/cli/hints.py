"""One-line hints for a machine that could be faster than it is set up to be."""

import logging
import sys

import jax

from moe_jax import ops
from moe_jax.ops.core import jax_private, tuning
from moe_jax.ops.core.explain import explain
from moe_jax.ops.core.target import Target

_NO_PLUGIN = (
    "moe-jax: running on the CPU, since JAX has no plugin for this machine's NVIDIA GPU; "
    'pip install "jax[cuda13]" adds it'
)


def name_the_missing_plugin() -> None:
    """JAX warns of a GPU that it cannot use when it starts, but does not say what to do."""
    logging.getLogger(jax_private.BACKEND_LOGGER).addFilter(_with_remedy)


def _with_remedy(record: logging.LogRecord) -> bool:
    if "CUDA-enabled jaxlib is not installed" not in record.getMessage():
        return True
    print(_NO_PLUGIN, file=sys.stderr)
    return False


def suggest_tuning() -> None:
    target = Target.expected_for(())
    if target.platform == "cpu" or any(tuning.snapshot().in_force(target.device_kind)):
        return
    logits = jax.ShapeDtypeStruct((8, 64), "float32")
    [choice] = explain(ops.route, logits, 8, device_kind=target.device_kind)
    if choice.regime is not None:  # Otherwise this chip or this jax has no kernels.
        hint = f"run `moe-jax tune` once to check and enable the kernels for {target.device_kind}"
        print(f"moe-jax: {hint}", file=sys.stderr)
