"""What JAX and XLA are told of the compile cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax._src.compiler import get_compile_options
from jax.experimental.compilation_cache import compilation_cache

from jaxcp.distributed.hosts import Hosts
from jaxcp.train.compile_cache import use_compile_cache

SETTINGS = "jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"


@pytest.fixture(autouse=True)
def jaxs_defaults():
    before = {name: jax.config.values[name] for name in SETTINGS}
    for name, value in zip(SETTINGS, (True, None, "xla_gpu_per_fusion_autotune_cache_dir"), strict=True):
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def path_given_to_xla():
    options = get_compile_options(1, 1)  # its parts do not keep it alive
    return options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir


def test_xla_keeps_its_own_cache_on_a_disk(tmp_path):
    use_compile_cache(str(tmp_path), "run", Hosts())
    assert path_given_to_xla().startswith(str(tmp_path))


@pytest.mark.parametrize("given_to", ["jaxcp", "jax", "nobody"])
def test_xla_is_never_handed_a_url(gcs, monkeypatch, given_to):
    hosts = Hosts()
    if given_to == "jax":
        jax.config.update("jax_compilation_cache_dir", gcs / "run/compiled")
    if given_to == "nobody":  # the default of several processes with GPUs
        hosts.count, hosts.exchange = 2, lambda value: [value, value]
        hosts.machines *= 2
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    use_compile_cache(gcs / "run/compiled" if given_to == "jaxcp" else "auto", gcs / "run", hosts)
    assert compilation_cache_in_use() == gcs / "run/compiled"
    assert path_given_to_xla() == ""
    assert gcs.keys() == []


def compilation_cache_in_use():
    return jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir


def in_two_threads(*choices):
    values, barrier = [None, None], threading.Barrier(2, timeout=60)

    def start(index):
        def exchange(value):
            values[index] = value
            barrier.wait()
            found = values.copy()
            barrier.wait()
            return found

        hosts = Hosts()
        hosts.count, hosts.is_first, hosts.exchange = 2, index == 0, exchange
        use_compile_cache(choices[index], "run", hosts)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, (0, 1)))


@pytest.mark.parametrize(
    ("second", "is_used", "has_xlas_cache"),
    [("first", True, True), ("link", True, False), ("other", False, False), (None, False, False)],
)
def test_all_processes_use_one_cache_with_one_key_or_none_does(tmp_path, capsys, second, is_used, has_xlas_cache):
    (tmp_path / "first").mkdir()
    (tmp_path / "link").symlink_to("first")
    in_two_threads(str(tmp_path / "first"), second and str(tmp_path / second))
    assert bool(compilation_cache_in_use()) == is_used
    assert bool(path_given_to_xla()) == has_xlas_cache
    assert ("do not share a compile cache" in capsys.readouterr().out) != is_used
    assert not any((tmp_path / "first").iterdir())
