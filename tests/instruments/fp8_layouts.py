"""Measures how far layouts differ under `train.quantize_linear=fp8`, on a tiny Llama with fresh weights."""

from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from tests.training.helpers import batches_of, make_stepper

_ROWS, _LENGTH = 4, 61
FP8 = "train.quantize_linear=fp8"
LAYOUTS = {
    "context": "parallel.context=4",
    "data and microbatches": "parallel.data=2 train.microbatches=2",
    "fsdp and tensor": "parallel.fsdp=2 parallel.tensor=2",
    "pipeline": "parallel.pipeline=2",
    "tiles": "train.mlp_tile=50 train.head_tile=2 train.remat=products",
    "tiles that split a KV head": "train.head_tile=1",
}


class Step(NamedTuple):
    losses: np.ndarray  # of the tokens that have a target, in their natural order
    gradients: np.ndarray  # of all weights, as one vector


class Distance(NamedTuple):
    """The root mean square of the differences, over that of the values."""

    losses: float
    gradients: float


@cache
def step_with(*overrides: str) -> Step:
    stepper, mesh = make_stepper(f"data={{seq_len: {_LENGTH}, batch_size: {_ROWS}}}", "parallel.context=1", *overrides)
    rng = np.random.default_rng(0)
    batch = batches_of([rng.bytes(size) for size in rng.integers(2, 70, 20)], _LENGTH, _ROWS).read(1)

    @jax.jit
    def run(weights, batch):
        return stepper.sharded.scores(weights, batch).losses, stepper.sharded.metrics_and_gradients(weights, batch)[1]

    with jax.set_mesh(mesh):
        losses, gradients = jax.device_get(run(stepper.start()[0].weights, stepper.layout.distribute(batch)))
    numbers = np.where(batch.targets >= 0, 1 + np.arange(_ROWS * _LENGTH).reshape(_ROWS, _LENGTH), 0)
    places = np.asarray(stepper.layout.reorder(batch._replace(tokens=numbers)).tokens.array).ravel()
    return Step(losses.ravel()[places.argsort()][-np.count_nonzero(numbers) :], np.asarray(ravel_pytree(gradients)[0]))


def distance(found: Step, expected: Step) -> Distance:
    return Distance(*(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, expected, strict=True)))
