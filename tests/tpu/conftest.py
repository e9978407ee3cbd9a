import pytest

import moe_jax as mj


@pytest.fixture
def every_tpu_kernel():
    """As if all had passed: each is the default wherever it takes the call."""
    with mj.tuning.override(mj.tuning.Entry("TPU*", "*", "*", "pallas")):
        yield
