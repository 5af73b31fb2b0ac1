import gc
import importlib.util
import os
from pathlib import Path

# Set before JAX is imported, and inherited by the processes that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # XLA copies each operation's source lines many times
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the idle threads of torch and NumPy spin on the other worker's core

import jax
import pytest

# This import also keeps every cloud client on loopback, in all tests.
from tests.buckets import gcs, gcs_server, s3, s3_server  # noqa: F401
from tests.stand_in_hub import hub  # noqa: F401

jax.config.update("jax_num_cpu_devices", 16)

# Most of these tests' time is compiling, and these flags cut that to a third. XLA_FLAGS="" turns them off.
if "XLA_FLAGS" not in os.environ and os.environ["JAX_PLATFORMS"] == "cpu":
    old_emitters = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1" + old_emitters
    )
elif "XLA_FLAGS" not in os.environ:  # and on a GPU, timing the products of the dense reference
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
gc.set_threshold(200_000)  # tracing makes many objects, and few of them are garbage
paths = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), TESTS_START_QUICKLY="1")

# The tests for a GPU also run where only JAX, NumPy and pytest are installed.
if importlib.util.find_spec("jaxtyping") and importlib.util.find_spec("beartype"):
    import jaxtyping

    # The public functions are left out, since they answer wrong shapes with their own messages.
    CHECKED = "attn.masks", "attn.block_map", "attn.schedule", "attn.kernels.xla", "ops.delta_rule.xla", "ops.head"
    OF_MODELS = "models.decoder", "models.layers", "models.mixers", "models.rope"
    jaxtyping.install_import_hook([f"jaxcp.{name}" for name in (*CHECKED, *OF_MODELS)], "beartype.beartype")


def pytest_ignore_collect(collection_path, config):
    """The other files import more than a machine that runs the GPU tests may have."""
    if config.option.markexpr.split()[:1] != ["gpu"]:
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(path.suffix == ".py" and "mark.gpu" in path.read_text() for path in files) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # the imported modules stay to the end, so no search for garbage needs to visit them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU and JAX_PLATFORMS=cuda,cpu")


@pytest.fixture(autouse=True, scope="session")
def data_cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Models stay where the hub's client keeps them.
        hub = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(hub)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Many of the processes that tests start compile the same program. The workers of xdist share a parent folder.
        base = tmp_path_factory.getbasetemp()
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
        yield


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    yield
    jax.clear_caches()
