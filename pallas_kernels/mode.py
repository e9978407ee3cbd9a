"""Whether the kernel being traced is for a chip or for an interpreter."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from pallas_kernels import jax_private

_is_interpreting = contextvars.ContextVar("is_interpreting", default=False)


def interpreting() -> bool:
    return _is_interpreting.get()


@contextlib.contextmanager
def interpreted(jax_mode: contextlib.AbstractContextManager[Any], **hooks: Any) -> Iterator[None]:
    """Enters one of JAX's interpret modes, with `hooks` in place of parts of its interpreter.

    JAX reads the hooks when it lowers a kernel, so the kernel keeps them after the context ends.
    """
    token = _is_interpreting.set(True)
    try:
        with jax_mode, jax_private.replaced(**hooks):
            yield
    finally:
        _is_interpreting.reset(token)
