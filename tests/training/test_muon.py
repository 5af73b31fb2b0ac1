"""Muon's constants reach optax, or are refused."""

import numpy as np
import pytest

from jaxcp._errors import InputError
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.train.config import OptimizerConfig
from jaxcp.train.optimizer import make_optimizer
from tests.training.helpers import make_stepper


@pytest.mark.parametrize(("options", "sign"), [({}, -1), ({"momentum": 0.5}, 1)])
def test_the_matrices_follow_the_momentum(options, sign):
    """After three gradients of 1, one of -1 turns the update around only if the momentum is low."""
    config = OptimizerConfig(name="muon", learning_rate=1, decay="constant", clip_norm=None, **options)
    optimizer = make_optimizer(config, 10, {"w": ParamSpec(("embed", "features"))})
    weights = {"w": np.zeros((2, 2), np.float32)}
    state = optimizer.init(weights)
    for gradient in (1, 1, 1, -1):
        updates, state = optimizer.update({"w": gradient * np.eye(2, dtype=np.float32)}, state, weights)
    assert sign * updates["w"][0, 0] > 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer={name: muon, beta1: 0.8}", "lora.rank=2"], "beta1=0.8 has no effect, since Muon takes all"),
        (["optimizer={name: muon, beta2: 0.8}", "lora.rank=2"], "beta2=0.8 has no effect, since Muon takes all"),
        (["optimizer={name: adamw, momentum: 0.8}"], "momentum=0.8 has no effect with optimizer.name=adamw"),
        (["optimizer={name: sgd, momentum: 0.8}"], "momentum=0.8 has no effect with optimizer.name=sgd"),
    ],
)
def test_a_constant_with_no_effect_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        make_stepper(*overrides)


def test_the_betas_serve_the_norms_that_lora_trains_too():
    stepper, _ = make_stepper("optimizer={name: muon, beta1: 0.8}", "lora={rank: 2, also_train: [norms]}")
    assert "norm" in stepper.abstract_state.weights
