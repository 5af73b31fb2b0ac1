"""Measures how far a kernel's results are from those of a reference."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

KernelT = TypeVar("KernelT")

# These are relative to each result's largest value.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def most_apart(dtype: str) -> float:
    """Returns the tolerance between two kernels. Both round, and a GPU rounds float32 operands to TF32."""
    return 2 * max(TOLERANCES[dtype], TOLERANCES["float16"])


def fault_of(kernel: KernelT, error_of: Callable[[KernelT], float], tolerance: float) -> str | None:
    """Says how a kernel fails its comparison, in words that follow its name, or returns None if it passes.

    The reference must have run before. If an earlier kernel has broken the device, that is then not blamed on this one.
    """
    try:
        error = error_of(kernel)
    except Exception as failure:  # compilers fail with errors of many types
        first_line = (str(failure).splitlines() or [repr(failure)])[0]
        return f"fails ({first_line[:200]})"
    return f"differs from plain JAX by {error:.1e}" if error > tolerance else None


def largest_error(found: object, expected: object) -> float:
    """Returns the largest difference relative to each array's largest value, or a huge number if there is a NaN."""
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in _pairs(found, expected)]
    return float(np.nan_to_num(np.max(errors), nan=1e30))


def token_error(found: object, expected: object) -> float:
    """Returns the larger of `largest_error` and an error per token, which also detects a tile that was left out.

    Such a tile changes late tokens by little, compared with the large values at the start of a document. So the error
    of each token's head is divided by that head's norm, or by the median norm if that is larger. Rounding alone makes
    this figure several times `largest_error`, so it is divided by 5.
    """
    errors = [largest_error(found, expected)]
    for a, b in _pairs(found, expected):
        lengths = np.linalg.norm(b, axis=-1)
        errors.append((np.linalg.norm(a - b, axis=-1) / np.maximum(lengths, np.median(lengths))).max() / 5)
    return float(np.nan_to_num(np.max(errors), nan=1e30))


def _pairs(found: object, expected: object) -> list[tuple[np.ndarray, np.ndarray]]:
    leaves = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in leaves]
