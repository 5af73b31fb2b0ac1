"""Times several functions in turn, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def race(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median seconds per call, after one call that compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, call in contestants.items():
            started = time.perf_counter()
            jax.block_until_ready(call())
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def random_inputs(length: int, heads: int, key_heads: int, dim: int, dtype: str) -> list[jax.Array]:
    """q, k, v and the output's cotangent."""
    rng = np.random.default_rng(0)
    shapes = [(1, length, count, dim) for count in (heads, key_heads, key_heads, heads)]
    return [jax.numpy.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def forward_and_backward(attend: Callable[..., jax.Array], inputs: list[jax.Array], **data: Any) -> Callable[[], Any]:
    """`data` are keyword arguments of `attend` that must not be compiled in as constants."""

    @jax.jit
    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array, data: dict[str, Any]) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, **data), q, k, v)
        return out, pull_back(dout)

    return lambda: both(*inputs, data)


def causal_flops(length: int, heads: int, dim: int, products: int) -> float:
    """Of the visible pairs only. The forward pass needs 2 products, and the backward pass 5."""
    return 2 * products * heads * dim * length * (length + 1) / 2
