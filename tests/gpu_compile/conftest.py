import importlib.util

import jax
import pytest


@pytest.fixture(autouse=True)
def cuda_compiler(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # a cached program would leave no dump to read
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # ptxas runs often and briefly, and tcmalloc slows its start
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("compiling for a GPU needs JAX's CUDA plugin, which exists only for Linux")


@pytest.fixture(autouse=True)
def source_lines(monkeypatch):
    """Programs for a GPU keep their source lines, as a user's do, because those are a part of each kernel."""
    limit = jax.config.jax_traceback_in_locations_limit
    monkeypatch.delenv("JAX_TRACEBACK_IN_LOCATIONS_LIMIT")
    jax.config.update("jax_traceback_in_locations_limit", 10)  # JAX's default
    yield
    jax.config.update("jax_traceback_in_locations_limit", limit)
