import gc
import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# The commands would otherwise keep compiled programs in the home folder.
jax.config.update(
    "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", "")
)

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

OPTIMIZE = os.environ.get("MOE_JAX_TEST_OPTIMIZE") == "1"
ALWAYS_OPTIMIZED = {"optimized", "compile_gpu", "compile_tpu", "granite"}
NEVER_SAMPLED = ("every", "run", "quick", "make")  # The parameters for implementations and ops.

if not OPTIMIZE and jax.__version_info__ < (0, 12):
    # The CPU's older code generator, which jax 0.12 lacks, takes a third of the time.
    OLD_GENERATOR = (
        "--xla_cpu_use_fusion_emitters=false"
        if jax.__version_info__ < (0, 11)
        else "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
    )
    IN_ONE_PIECE = "--xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{OLD_GENERATOR} {IN_ONE_PIECE} {os.environ.get('XLA_FLAGS', '')}"

# Tracing makes millions of objects, and collecting them at the usual rate is slow.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=bool(os.environ.get("MOE_JAX_TEST_AS")))
def as_another_device():
    from tests.ops.simulation import lowering_for

    with lowering_for(os.environ["MOE_JAX_TEST_AS"]):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        choices=["all", "compile_gpu", "compile_tpu"],
        help="of all tests, or of those with this marker, run one case per implementation and op",
    )


def markers_of(item):
    return {marker.name for marker in item.iter_markers()}


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    sampled, seen = config.getoption("sample"), set()

    def is_kept(item):
        markers = markers_of(item) | {"all"}
        if sampled in markers and "lengthy" in markers:
            return False
        if sampled not in markers or "essential" in markers or not hasattr(item, "callspec"):
            return True
        subjects = (id(item.callspec.params.get(name)) for name in NEVER_SAMPLED)
        kind = (item.parent, item.originalname, *subjects)
        is_first = kind not in seen
        seen.add(kind)
        return is_first

    kept = {item: is_kept(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
    items[:] = [item for item in items if kept[item]]


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """With small arrays, LLVM's passes cost far more than they save. XLA's rewrites stay on."""
    is_optimized = OPTIMIZE or markers_of(item) & ALWAYS_OPTIMIZED
    is_quick = not is_optimized and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)  # For child processes.


@pytest.fixture(autouse=True, scope="session")
def ignore_the_users_tuning_table(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_JAX_TUNING", str(tmp_path_factory.mktemp("tuning") / "tuning.json"))
        yield
