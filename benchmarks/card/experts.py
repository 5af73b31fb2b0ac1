"""Checks the experts' grouped products on one card, and times them beside a dense product of the same FLOPs.

The programs of all models are compiled first. The part's one turn on the card then only runs them.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.card.attention import Result
from benchmarks.card.runner import wait_for_the_card
from jaxcp.kernels.accuracy import most_apart
from jaxcp.ops.grouped_matmul import GroupedCall, GroupedKernel, Groups, choose_grouped_kernel
from jaxcp.tools.timing import Compiled, race

Product = Callable[[Array, Array], Array]
Passes = tuple[Array, ...]  # the product, and the gradients of its rows and of its matrices


class Sizes(NamedTuple):
    rows: int  # of one round, which the experts share equally
    experts: int  # of one device
    inputs: int
    outputs: int


# These are the sizes at 256K tokens on 8 devices.
SIZES = {"qwen3_30b_a3b": Sizes(65_536, 16, 2048, 768), "gpt_oss_20b": Sizes(32_768, 4, 2880, 2880)}
REHEARSED_SIZES = {"rehearsal": Sizes(64, 2, 48, 32), "square rehearsal": Sizes(32, 2, 16, 16)}
VARIATIONS = {}, {"block_n": 128}, {"stages": 4}, {"block_n": 128, "warps": 4, "stages": 4}


class Contest(NamedTuple):
    """The compiled programs of one model, with their inputs on the device."""

    model: str
    sizes: Sizes
    dense: Compiled
    grouped: dict[GroupedKernel, Compiled]
    failures: dict[GroupedKernel, str]  # of the kernels that do not compile
    error_of: Callable[[Passes], Array]


def grouped_products() -> Iterator[Result]:
    """A rehearsal on a CPU interprets the shipped kernel on small problems."""
    device = jax.devices()[0]
    is_rehearsal = device.platform == "cpu"
    shipped = choose_grouped_kernel("pallas", device, GroupedCall("bfloat16", 2048, 768))
    if shipped is None:
        yield {"name": "grouped products", "not_tried": "they cannot run on this card with this JAX"}
        return
    kernels = [shipped] if is_rehearsal else list(dict.fromkeys(replace(shipped, **each) for each in VARIATIONS))
    models = REHEARSED_SIZES if is_rehearsal else SIZES
    contests = [_prepared(model, sizes, kernels) for model, sizes in models.items()]

    wait_for_the_card()
    for contest in contests:
        yield from _measured(contest, shipped)


def _prepared(model: str, sizes: Sizes, kernels: list[GroupedKernel]) -> Contest:
    x, matrices, dout = _random_inputs(sizes)
    grouped, failures = {}, {}
    for kernel in kernels:
        tile_experts = jnp.arange(sizes.rows // kernel.tile) * sizes.experts * kernel.tile // sizes.rows
        try:
            grouped[kernel] = _compiled(Groups(kernel, tile_experts).matmul, x, matrices, dout)
        except Exception as error:  # one that does not compile does not stop the others
            failures[kernel] = repr(error)[:300]
    dense = _compiled(jnp.matmul, x, matrices[0], dout)
    shapes = jax.eval_shape(partial(_both_passes, _batched_product), x, matrices, dout)
    error_of = jax.jit(_error).lower(x, matrices, dout, shapes).compile()
    return Contest(model, sizes, dense, grouped, failures, partial(error_of, x, matrices, dout))


def _measured(contest: Contest, shipped: GroupedKernel) -> Iterator[Result]:
    for kernel, failure in contest.failures.items():
        yield {"name": contest.model, **asdict(kernel), "failure": failure}
    seconds = race({"dense": contest.dense, **contest.grouped}, rounds=9)
    flops = 6 * contest.sizes.rows * contest.sizes.inputs * contest.sizes.outputs
    for kernel, call in contest.grouped.items():
        error = contest.error_of(call()).item()
        result = {"name": contest.model, "is_shipped": kernel == shipped, **asdict(kernel), "error": error}
        if error > most_apart("bfloat16"):
            yield result | {"failure": f"it differs from a dense product by {error:.1e}"}
            continue
        ratio = {"peer": "a dense product", "speed_over_peer": seconds["dense"] / seconds[kernel]}
        yield result | {"seconds": seconds[kernel], "tflops": flops / seconds[kernel] / 1e12} | ratio


@partial(jax.jit, static_argnums=0)
def _random_inputs(sizes: Sizes) -> list[Array]:
    """Returns the rows, the experts' matrices and the gradient of the result."""
    shapes = (sizes.rows, sizes.inputs), (sizes.experts, sizes.inputs, sizes.outputs), (sizes.rows, sizes.outputs)
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True)]


def _both_passes(product: Product, x: Array, matrices: Array, dout: Array) -> Passes:
    out, pull_back = jax.vjp(product, x, matrices)
    return out, *pull_back(dout)


def _compiled(product: Product, *inputs: Array) -> Compiled:
    return Compiled(jax.jit(partial(_both_passes, product)).lower(*inputs).compile(), inputs)


def _batched_product(x: Array, matrices: Array) -> Array:
    """All experts have equally many rows here, so a batched product gives the grouped one's result."""
    by_expert = x.reshape(len(matrices), -1, x.shape[1])
    return (by_expert @ matrices).reshape(len(x), -1)


def _error(x: Array, matrices: Array, dout: Array, found: Passes) -> Array:
    """Returns the largest difference relative to each array's largest value, or a huge number if there is a NaN."""
    errors = []
    for ours, plain in zip(found, _both_passes(_batched_product, x, matrices, dout), strict=True):
        gaps = jnp.abs(ours.astype(jnp.float32) - plain)
        errors.append(jnp.nan_to_num(gaps, nan=1e30).max() / jnp.abs(plain).max())
    return jnp.stack(errors).max()
