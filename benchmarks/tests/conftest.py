"""The benchmarks' own tests run with the same devices, flags and caches as those in tests/."""

from tests.conftest import data_cache_of_its_own, forget_compiled_programs, pytest_ignore_collect  # noqa: F401
