import pytest

from jaxcp.parallel import sharding

pytest.register_assert_rewrite("tests.generation.helpers")


@pytest.fixture(autouse=True)
def split_even_tiny_matrices(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_SPLIT_MATRIX", 1)
