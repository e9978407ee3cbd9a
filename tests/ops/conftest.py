import jax
import pytest

from tests.ops.harness import Runner

QUICK = [pytest.param(Runner(name), id=name) for name in ("xla", "native")]
PALLAS = [
    pytest.param(Runner("pallas", name), id=f"pallas_{name}_interpreter", marks=pytest.mark.pallas)
    for name in ("hopper", "tpu")
]
if jax.default_backend() != "cpu":
    PALLAS.append(pytest.param(Runner("pallas"), id="pallas_on_device"))


@pytest.fixture(params=[pytest.param(Runner("reference"), id="reference"), *QUICK, *PALLAS])
def every(request):
    """Every implementation, for cases whose answer is known."""
    return request.param


@pytest.fixture(params=QUICK + PALLAS)
def run(request):
    """Every implementation that is compared with the reference."""
    return request.param


@pytest.fixture(params=QUICK)
def quick(request):
    """Those that are cheap enough for many shapes."""
    return request.param
