"""One training step, as a pure function of the state and a batch.

`Stepper._step` takes the gradients from the `ShardedModel`, lets the optimizer update the weights, and updates the MoE
routers. If any result is not finite, it returns the state that it was given.

With the usual settings, the loss and the gradient's norm decide that before the update, which then passes over the
state once. That rests on a state that starts finite, which `Stepper.start` checks.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh

from jaxcp._arrays import to_host
from jaxcp._errors import InputError
from jaxcp._xla_flags import xla_flags
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import KEEPING_PRODUCTS, OFFLOADING, Remat
from jaxcp.models.lora import like, overlaid
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.sharded_model import Frozen, ShardedModel, StepMetrics, count_real
from jaxcp.train.config import Config
from jaxcp.train.layouts import balancing_of
from jaxcp.train.optimizer import MAX_CHANGE, MAX_GRADIENT_NORM, BuiltInOptimizer, Optimizer


def compiler_options(mesh: Mesh, remat: Remat = "layer", is_dynamic: bool = False) -> dict[str, Any]:
    """Returns jaxcp's XLA options, except those that the user has set in `XLA_FLAGS`."""
    if mesh.devices.flat[0].platform not in ("gpu", "cuda"):
        return {}
    options: dict[str, Any] = {}
    if mesh.size > 1:  # otherwise cards before Hopper do not overlap an all-gather of weights with a matrix product
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
    # XLA's own remat repeats work in silence to make room. It would hide that a policy which keeps the products does
    # not fit, and it counts the host's arrays as the device's.
    if remat in (*KEEPING_PRODUCTS, *OFFLOADING):
        options["xla_disable_hlo_passes"] = "rematerialization"
    if is_dynamic:  # the XOR ring's backward pass makes two exchanges beside each kernel, and XLA's default allows one
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 2
    return {name: value for name, value in options.items() if name not in xla_flags()}


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Outcome(NamedTuple):
    metrics: StepMetrics
    grad_norm: Array  # before clipping
    learning_rate: Array | None
    flops: Array
    is_finite: Array  # if not, the step has left the state unchanged
    processed_tokens: Array  # all tokens except padding, whether or not they are targets

    @property
    def loss(self) -> Array:
        return self.metrics.losses[0]

    @property
    def tokens(self) -> Array:
        """The number of targets that the step trained on."""
        return self.metrics.targets[0]


class Score(NamedTuple):
    """The result of one held-out batch. Its means are `sums / weight`."""

    sums: dict[str, Array]
    weight: Array  # the targets, or under an `Objective` the samples
    targets: Array


class Stepper:
    """`State.weights` are those that are trained. Its functions take the frozen weights as a third argument."""

    def __init__(self, config: Config, sharded: ShardedModel, optimizer: Optimizer | None = None) -> None:
        """The default `optimizer` is that of the config."""
        self.sharded = sharded
        self.layout = sharded.layout
        self.model = sharded.model
        self.counts = ModelCounts(self.model, sharded.teacher.model if sharded.teacher else None)
        self._seed = config.seed
        self.optimizer = optimizer or BuiltInOptimizer(config, sharded)
        # Besides the optimizer, only the balancing changes a weight: it moves a router's bias by its strength.
        self._stays_finite = self.optimizer.stays_finite and abs(sharded.loss_weights.balancing) <= MAX_CHANGE
        self._pools_loads = balancing_of(config, self.model.architecture).is_pooled
        mesh = self.layout.mesh
        everywhere = NamedSharding(mesh, P())
        moments = self.optimizer.abstract_state
        self._for_update = _shardings(moments) if config.train.offload_optimizer else None
        stored = jax.tree.map(_on_host, moments) if self._for_update else moments
        self.abstract_state = State(sharded.shapes, stored)
        self._shardings = _shardings(self.abstract_state)
        shardings = (self._shardings, everywhere)
        options = compiler_options(mesh, sharded.layout.execution.remat, config.parallel.dynamic)
        self.step = jax.jit(self._step, out_shardings=shardings, donate_argnums=0, compiler_options=options)
        self.score = jax.jit(self._score, out_shardings=everywhere)
        self.log_probs = jax.jit(sharded.under("layer").log_probs, out_shardings=everywhere)

    @property
    def source_shapes(self) -> Weights:
        """The shapes and the types in which to read the model that the run starts from."""
        return self.model.at_start(overlaid(self.sharded.frozen_shapes.base, self.sharded.shapes))

    def start(self, weights: Weights | None = None) -> tuple[State, Frozen]:
        """Returns the first state and the base. Weights that are not given are initialised directly on their shards."""
        base = self.sharded.frozen_shapes.base
        if weights:
            _check_finite(self.model.trained(weights))
        weights = self.model.completed(weights or {}, overlaid(base, self.sharded.shapes), self._seed)
        trained = like(weights, self.sharded.shapes)
        # The step overwrites the trained weights, so a reference needs copies.
        if base and (copied := like(base, trained)):
            weights = overlaid(weights, _copied_as(copied, like(trained, copied)))
        optimizer = jax.jit(self.optimizer.init, out_shardings=self._shardings.optimizer)(trained)
        return State(trained, optimizer), Frozen(like(weights, base) if base else None)

    def _score(self, weights: Weights, batch: Batch, frozen: Frozen = Frozen()) -> Score:
        # With no backward pass, another policy could only unroll the layers, which takes a longer compile.
        sharded = self.sharded.under("layer")
        if sharded.objective:
            found = sharded.objective_value(weights, batch, frozen)
            assert found.samples is not None
            means = {"loss": found.losses[0]} | found.objective_metrics
            return Score({name: found.samples * x for name, x in means.items()}, found.samples, found.targets[0])
        scores = sharded.scores(weights, batch, frozen)
        targets = count_real(batch.targets, batch)
        copies = 1 if batch.tree is None else batch.copies.array
        by_name = {"loss": scores.losses} | scores.metrics
        return Score({name: jnp.sum(x * copies) for name, x in by_name.items()}, targets, targets)

    def _step(self, state: State, batch: Batch, frozen: Frozen = Frozen()) -> tuple[State, Outcome]:
        weights = self.optimizer.differentiated(state.optimizer, state.weights)
        weights = self._with_pooled_loads(weights, batch, frozen) if self._pools_loads else weights
        metrics, gradients = self.sharded.metrics_and_gradients(weights, batch, frozen)
        if self._for_update:  # the barrier keeps the moments on the host until the activations are gone
            optimizer, gradients = lax.optimization_barrier((state.optimizer, gradients))
            state = state._replace(optimizer=jax.device_put(optimizer, self._for_update))
        grad_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(metrics.losses).all() & (grad_norm <= MAX_GRADIENT_NORM)
        updated = self._updated(state, gradients, metrics)
        if not self._stays_finite:
            checked = updated.weights, self.optimizer.must_be_finite(state.optimizer, updated.optimizer)
            is_finite &= _are_finite(checked).all()
            if self.optimizer.is_elementwise:
                # Until that check is done, the new state would have to lie beside the old. Computing it again after
                # the check lets XLA write it in place. The barrier keeps XLA from merging the two computations.
                state, gradients, is_finite = lax.optimization_barrier((state, gradients, is_finite))
                updated = self._updated(state, gradients, metrics)

        learning_rate = self.optimizer.learning_rate(updated.optimizer)
        is_token = batch.segment_ids.array >= 0
        flops = self.counts.flops(batch.positions.array, is_token, self.sharded.uses_reference)
        outcome = Outcome(metrics, grad_norm, learning_rate, flops, is_finite, is_token.sum())
        return optax.tree.where(is_finite, updated, state), outcome

    def _with_pooled_loads(self, weights: Weights, batch: Batch, frozen: Frozen) -> Weights:
        """Gives every router the loads of this batch over all layers, with which its loss is that of transformers.

        Counting takes one more forward pass. Nothing reads its gradients, so they are not computed.
        """
        alone = replace(self.sharded, teacher=None)
        counts = alone.metrics_and_gradients(weights, batch, frozen._replace(teacher=None))[0].counts
        pooled = jnp.vstack(counts).sum(axis=0, dtype=jnp.float32)
        return self.model.rebalanced(weights, [jnp.broadcast_to(pooled, each.shape) for each in counts], rate=0.0)

    def _updated(self, state: State, gradients: Weights, metrics: StepMetrics) -> State:
        weights, optimizer = self.optimizer.update(state.optimizer, state.weights, gradients, metrics.losses[0])
        if not self.model.lora:  # LoRA freezes the routers
            weights = self.model.rebalanced(weights, metrics.counts, self.sharded.loss_weights.balancing)
        return State(weights, optimizer)


def _are_finite(arrays: Any) -> Array:
    """Returns one truth value for each leaf."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)], bool)


def _check_finite(weights: Weights) -> None:
    """A step would not notice a weight that no token reads, such as the embedding of a rare one."""
    verdicts = to_host(jax.jit(_are_finite)(weights))
    for (path, _), is_finite in zip(jax.tree.leaves_with_path(weights), verdicts, strict=True):
        if not is_finite:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise InputError(
                f"the model's {name} holds NaN or infinity, but the weights to train must be finite; "
                "mend that tensor, or set model.source to another copy of the model."
            )


def _on_host(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Counters stay on the device."""
    return x.update(sharding=x.sharding.with_memory_kind("pinned_host")) if x.ndim else x


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)


def _copied_as(shapes: Weights, weights: Weights) -> Weights:
    """Copies the weights into the types and the shardings of `shapes`."""

    def copy(weights: Weights) -> Weights:
        return jax.tree.map(lambda x, shape: jnp.array(x, shape.dtype), weights, shapes)

    return jax.jit(copy, out_shardings=_shardings(shapes))(weights)
