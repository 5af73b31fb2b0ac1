"""Skips a test, with the reason, if the installed versions cannot interpret or compile its kernel."""

import jax
import pytest

from jaxcp.attn.kernels.triton import obstacle_to_jax_triton
from jaxcp.kernels.cards import HAS_MMA_SYNC


def skip_without_mosaics_interpreter():
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip(f"interpreting Mosaic GPU needs JAX 0.12.1 or later, not {jax.__version__}")


def skip_without_mma_sync():
    if not HAS_MMA_SYNC:
        pytest.skip(f"mosaic needs JAX 0.11.2 or later on any card but an H100, not {jax.__version__}")


def skip_without_triton():
    if obstacle := obstacle_to_jax_triton():
        pytest.skip(f"triton {obstacle}")


def skip_unless_it_compiles(kernel, card="h100"):
    if kernel == "triton":
        skip_without_triton()
    if kernel == "mosaic" and card != "h100":
        skip_without_mma_sync()
