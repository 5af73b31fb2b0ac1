from tests.training.conftest import shared_programs  # noqa: F401
