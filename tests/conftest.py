import gc
import os

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
# These two only shorten tracing.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--optimized",
        action="store_true",
        help="compile every test with all of XLA's optimizations, as users do",
    )


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory):
    """Shares executables between tests whose functions lower to the same program."""
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") or tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def optimization_level(request):
    """Compilation dominates the run time, so XLA optimizes only the tests marked `optimized`."""
    optimized = request.config.getoption("optimized") or "optimized" in request.keywords
    jax.config.update("jax_disable_most_optimizations", not optimized)


@pytest.fixture
def strict():
    """Forbids implicit dtype and rank promotion."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
