import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxcp.train.compile_cache import restoring_compile_cache


@pytest.fixture(autouse=True, scope="module")
def shared_programs(data_cache_of_its_own):
    """Many of these tests compile the same step, so they use the compile cache of the processes that tests start.

    The tests in other folders repeat too few programs to make up for writing them.
    """
    with restoring_compile_cache():
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        compilation_cache.reset_cache()  # JAX reads that setting only once
        yield
