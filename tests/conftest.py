import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("MOE_JAX_TEST_EXAMPLES", "6")),
    # Every new shape is a compilation, so shrinking would take minutes.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def ignore_the_users_tuning_table(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_JAX_TUNING", str(tmp_path_factory.mktemp("tuning") / "tuning.json"))
        yield
