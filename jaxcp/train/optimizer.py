"""What a step needs of an optimizer, and the built-in ones with their schedules and their bounds against overflow."""

import math
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict
from jax import Array, NamedSharding, P

from jaxcp._errors import InputError
from jaxcp.models.decoder import Weights
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.train.config import Config, OptimizerConfig

# Muon's updates are scaled to about the RMS of Adam's, so that one rate serves both (Liu et al., arXiv 2502.16982).
_MUON_RMS = 0.2
# float32 ends at 2**128, so the square of a gradient this large still leaves room for rounding.
MAX_GRADIENT_NORM = 2.0**63
# The last float32 numbers lie 2**104 apart, so no finite number is rounded to infinity when this is added to it.
MAX_CHANGE = 2.0**102


class Optimizer(Protocol):
    """Its methods take the trained weights and their gradients as a run stores them."""

    abstract_state: optax.OptState  # the shapes, with their shardings; the last part has the `count` of the updates
    stays_finite: bool  # whether a bounded gradient is sure to keep a finite state finite
    is_elementwise: bool  # if so, an update is cheap enough to compute twice

    def init(self, weights: Weights) -> optax.OptState: ...

    def differentiated(self, state: optax.OptState, weights: Weights) -> Weights:
        """Returns the weights at which the gradients are to be taken."""

    def update(
        self, state: optax.OptState, weights: Weights, gradients: Weights, loss: Array
    ) -> tuple[Weights, optax.OptState]:
        """Returns the new weights and the new state."""

    def must_be_finite(self, before: optax.OptState, after: optax.OptState) -> optax.OptState:
        """Returns those values of the state after an update in which a NaN or an infinity is a fault."""

    def learning_rate(self, state: optax.OptState) -> Array | None:
        """Returns the rate of the update that has made this state, if it is known."""


class BuiltInOptimizer:
    """The `Optimizer` that the config's section describes."""

    def __init__(self, config: Config, sharded: ShardedModel) -> None:
        model = sharded.model
        self._chain = make_optimizer(config.optimizer, config.train.last_step, model.trained(model.param_specs()))
        self._schedule = learning_rate_schedule(config.optimizer, config.train.last_step)
        self.stays_finite = stays_finite(config.optimizer)
        self.is_elementwise = config.optimizer.name != "muon"
        everywhere = NamedSharding(sharded.layout.mesh, P())
        by_path = flatten_dict(sharded.shapes)

        def place(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """A moment is sharded as its weight is. It has that weight's keys, and under Muon a label before them."""
            keys = tuple(step.key for step in path if isinstance(step, jax.tree_util.DictKey))
            return by_path.get(keys) or by_path.get(keys[1:]) or x.update(sharding=everywhere)

        self.abstract_state = jax.tree.map_with_path(place, jax.eval_shape(self.init, model.trained(model.weights())))

    def init(self, weights: Weights) -> optax.OptState:
        return self._chain.init(weights)

    def differentiated(self, state: optax.OptState, weights: Weights) -> Weights:
        return weights

    def update(
        self, state: optax.OptState, weights: Weights, gradients: Weights, loss: Array
    ) -> tuple[Weights, optax.OptState]:
        updates, state = self._chain.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    def must_be_finite(self, before: optax.OptState, after: optax.OptState) -> optax.OptState:
        return after

    def learning_rate(self, state: optax.OptState) -> Array:
        return jnp.asarray(self._schedule(updates_made(state)))


def learning_rate_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Maps a step, counted from 1, to its rate. The rate rises to its peak, and then decays until the last step."""
    warmup = config.warmup_steps if config.warmup_ratio is None else _part_of(steps, config.warmup_ratio)
    peak = config.learning_rate
    last = peak * config.final_ratio
    peak_step = max(warmup, 1)
    decay_steps = max(steps - peak_step, 1)
    falling = min(_part_of(steps, config.decay_ratio), decay_steps)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, decay_steps, config.final_ratio),
        "linear": optax.linear_schedule(peak, last, decay_steps),
        "wsd": optax.linear_schedule(peak, last, falling, transition_begin=decay_steps - falling),
        "constant": optax.constant_schedule(peak),
    }[config.decay]
    return optax.join_schedules([optax.linear_schedule(0.0, peak, peak_step), decay], [peak_step])


def _part_of(steps: int, ratio: float) -> int:
    return math.ceil(round(steps * ratio, 6))  # in floats, 100 * 0.07 is a little more than 7


def make_optimizer(config: OptimizerConfig, steps: int, specs: Weights) -> optax.GradientTransformation:
    """`specs` has the `ParamSpec` of each trained weight.

    The shape of the state depends only on `config.name`, so the other settings may change on resuming.
    """
    schedule = learning_rate_schedule(config, steps)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm or jnp.inf),
        _direction(config, specs),
        optax.add_decayed_weights(config.weight_decay, mask=jax.tree.map(lambda spec: spec.is_matrix, specs)),
        optax.scale_by_learning_rate(lambda done: schedule(done + 1)),
    )


def _direction(config: OptimizerConfig, specs: Weights) -> optax.GradientTransformation:
    if config.name == "sgd":
        return optax.identity()
    if config.name == "adamw":
        return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)

    def axes(spec: ParamSpec) -> optax.contrib.MuonDimensionNumbers | None:
        """Stacked layers and experts are orthogonalised one by one. Tables of embeddings are left to Adam."""
        is_hidden = spec.is_matrix and (spec.axes[-1] != "embed" or spec.axes[-2] in ("features", "rank"))
        return optax.contrib.MuonDimensionNumbers(-2, -1) if is_hidden else None

    is_adam_idle = all(map(axes, jax.tree.leaves(specs)))
    for key in ("beta1", "beta2"):
        if is_adam_idle and (value := getattr(config, key)) != OptimizerConfig.model_fields[key].default:
            raise InputError(
                f"optimizer.{key}={value} has no effect, since Muon takes all the weights that this run trains and "
                "leaves none to Adam; remove it. Muon's own constant is optimizer.momentum."
            )
    # With a rate of -1 it returns the direction alone, and the chain then applies the decay and the rate.
    return optax.contrib.muon(
        -1.0,
        beta=config.momentum,
        eps=config.epsilon,
        adam_b1=config.beta1,
        adam_b2=config.beta2,
        muon_weight_dimension_numbers=jax.tree.map(axes, specs),
        consistent_rms=_MUON_RMS,
    )


def stays_finite(config: OptimizerConfig) -> bool:
    """Whether an update is sure to keep a finite state finite, if the gradient's norm is at most `MAX_GRADIENT_NORM`.

    A weight `w` becomes `w - rate * (direction + weight_decay * w)`. It stays finite, however large it is, if the
    decay only shrinks it and the rest is at most `MAX_CHANGE`. Adam's moments are means of gradients and of their
    squares. Earlier steps may have had other settings, so the bound assumes only that those squares were finite.
    """
    if config.name not in ("adamw", "sgd"):
        return False
    direction = 2 * MAX_GRADIENT_NORM
    if config.name == "adamw":
        if max(config.beta1, config.beta2) > 1 - 1e-5:  # the bias correction, which Adam divides by, may round to 0
            return False
        direction /= 1 - config.beta1
        direction /= config.epsilon
    is_change_small = direction * max(config.learning_rate, 1) <= MAX_CHANGE
    does_decay_shrink = config.weight_decay <= 1 and config.learning_rate * config.weight_decay <= 0.5
    is_clip_normal = (config.clip_norm or 1) >= 1e-15  # clipping divides by a norm, whose square must not round to 0
    return is_change_small and does_decay_shrink and is_clip_normal


def updates_made(state: optax.OptState) -> Array:
    """Counts the updates. A skipped step makes none, so it does not advance the schedule."""
    return state[-1].count
