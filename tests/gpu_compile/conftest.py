import importlib.util

import pytest


@pytest.fixture(autouse=True)
def cuda_compiler():
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("compiling for a GPU needs JAX's CUDA plugin, which exists only for Linux")
