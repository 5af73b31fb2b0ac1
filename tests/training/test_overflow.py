"""No step makes a finite state infinite, whether it decides by the gradient's norm or looks at the new state."""

import itertools

import jax
import numpy as np
import optax
import pytest

from jaxcp._errors import InputError
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.train.config import OptimizerConfig
from jaxcp.train.optimizer import MAX_GRADIENT_NORM, make_optimizer, stays_finite
from tests.training.helpers import batches_of, make_stepper

LARGEST = np.finfo(np.float32).max
BATCH = batches_of([b"some text"], 16, 1).read(1)


def small_stepper(*overrides):
    return make_stepper("data={seq_len: 16, batch_size: 1}", "parallel.context=1", *overrides)[0]


def worst_updates(config):
    """Updates every combination of extreme weights, gradients and moments, each as a step of its own."""
    weights = [0, LARGEST, -LARGEST]
    gradients = [0, 1e-30, MAX_GRADIENT_NORM, -MAX_GRADIENT_NORM]
    means = [0, np.sqrt(LARGEST), -np.sqrt(LARGEST)]
    squares = [0, LARGEST]
    counts = [0, 10**6]
    optimizer = make_optimizer(config, 10, {"w": ParamSpec(("embed", "features"))})

    def update(weight, gradient, mean, square, count):
        state = optimizer.init({"w": weight})
        if config.name == "adamw":
            state = state[0], optax.ScaleByAdamState(count.astype(int), {"w": mean}, {"w": square}), *state[2:]
        updates, state = optimizer.update({"w": gradient}, state, {"w": weight})
        return optax.apply_updates({"w": weight}, updates), state

    cases = np.float32([*itertools.product(weights, gradients, means, squares, counts)])
    return np.stack(jax.tree.leaves(jax.jit(jax.vmap(update))(*cases.T)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learning_rate": 270, "clip_norm": None},
        {"learning_rate": 0.5, "weight_decay": 1, "epsilon": 4e-11, "clip_norm": 1e-15},
        {"beta1": 0.99998, "beta2": 0.99998, "epsilon": 2e-7, "clip_norm": None},
        {"beta1": 0, "beta2": 0, "clip_norm": None},
        {"name": "sgd", "learning_rate": 2e11, "weight_decay": 2e-12, "clip_norm": None},
    ],
)
def test_settings_within_the_bounds_keep_the_worst_state_finite(settings):
    config = OptimizerConfig(**settings)
    assert stays_finite(config)
    assert np.isfinite(worst_updates(config)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 1e4},
        {"epsilon": 1e-30},
        {"weight_decay": 1.5},
        {"learning_rate": 4, "weight_decay": 0.9},
        {"beta1": 1 - 1e-9, "epsilon": 1},
        {"beta2": 1 - 1e-9},
        {"clip_norm": 1e-50},
        {"name": "sgd", "learning_rate": 1e13, "clip_norm": None},
    ],
)
def test_settings_that_can_overflow_are_outside_the_bounds(settings):
    config = OptimizerConfig(**settings)
    assert not np.isfinite(worst_updates(config)).all()
    assert not stays_finite(config)


@pytest.mark.parametrize(
    "optimizer",
    ["{beta2: 0.999999999}", pytest.param("{name: muon, learning_rate: 1e39}", marks=pytest.mark.exhaustive)],
)
def test_an_update_that_overflows_from_a_finite_gradient_changes_nothing(optimizer):
    stepper = small_stepper(f"optimizer={optimizer}")
    state, _ = stepper.start()
    before = jax.tree.map(np.array, state)
    after, outcome = stepper.step(state, stepper.layout.distribute(BATCH))
    assert np.isfinite([outcome.loss, outcome.grad_norm]).all()
    assert not outcome.is_finite
    jax.tree.map(np.testing.assert_array_equal, before, after)


def test_a_weight_that_no_token_reads_must_be_finite_too():
    stepper = small_stepper()
    weights = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), stepper.source_shapes)
    weights["embed_tokens"]["embedding"][255, 3] = np.nan
    with pytest.raises(InputError, match=r"embed_tokens\.embedding holds NaN or infinity"):
        stepper.start(weights)
