"""One training step, as a pure function of the state and a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, NamedSharding, P
from jax.sharding import Mesh

from jaxcp._shapes import Float
from jaxcp.api.attention import attention
from jaxcp.data.batches import Batch
from jaxcp.models.architecture import Architecture
from jaxcp.models.layers import Context
from jaxcp.models.llama import Llama
from jaxcp.models.loss import token_losses
from jaxcp.models.sharding import MESH_AXES
from jaxcp.train.config import Config
from jaxcp.train.layout import choose_layout
from jaxcp.train.optimizer import learning_rate_schedule, make_optimizer, steps_done


class State(NamedTuple):
    weights: Any  # nested dicts of float32 arrays
    optimizer: Any


class Outcome(NamedTuple):
    loss: Array
    grad_norm: Array  # before clipping
    learning_rate: Array
    tokens: Array  # targets trained on
    is_finite: Array  # if not, the state is as it was


class Trainer:
    """Call its methods under `jax.set_mesh(mesh)`."""

    def __init__(self, config: Config, architecture: Architecture, mesh: Mesh) -> None:
        self.layout = choose_layout(config, architecture, mesh)
        self.batch_sharding = NamedSharding(mesh, P(MESH_AXES["batch"], MESH_AXES["seq"]))
        self._replicated = NamedSharding(mesh, P())

        self._new_model = lambda: Llama(architecture, config.train.dtype, jax.random.key(config.seed))
        self._graph = nnx.graphdef(jax.eval_shape(self._new_model))
        self._optimizer = make_optimizer(config.optimizer, config.train.steps)
        self._learning_rate = learning_rate_schedule(config.optimizer, config.train.steps)

        self.initial_state = jax.jit(self._initial_state, out_shardings=self._replicated)
        self.step = jax.jit(self._step, out_shardings=self._replicated, donate_argnums=0)

    def abstract_state(self) -> State:
        shapes = jax.eval_shape(self._initial_state)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._replicated), shapes)

    def distribute(self, batch: Batch) -> Batch:
        return jax.device_put(self.layout.reorder(batch), self.batch_sharding)

    def token_losses(self, weights: Any, batch: Batch) -> Float[Array, "batch seq"]:
        def attend(q: Array, k: Array, v: Array, **of_layer: Any) -> Array:
            ids = batch.segment_ids
            options = self.layout.options | of_layer | {"segment_ids": ids}
            return attention(*map(ids.with_array, (q, k, v)), **options).array

        model = nnx.merge(self._graph, weights)
        hidden = model.hidden(batch.tokens.array, Context(batch.positions.array, attend))
        return token_losses(hidden, model.head, batch.targets.array)

    def _initial_state(self) -> State:
        weights = nnx.to_pure_dict(nnx.state(self._new_model()))
        return State(weights, self._optimizer.init(weights))

    def _step(self, state: State, batch: Batch) -> tuple[State, Outcome]:
        # One sum over one count: a mean of the devices' means would depend on the layout.
        tokens = jnp.sum(batch.targets.array >= 0)
        loss, gradients = jax.value_and_grad(
            lambda weights: self.token_losses(weights, batch).sum() / jnp.maximum(tokens, 1)
        )(state.weights)
        grad_norm = optax.tree.norm(gradients)

        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.weights)
        updated = State(optax.apply_updates(state.weights, updates), optimizer)
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((loss, grad_norm, updated))]).all()
        learning_rate = jnp.asarray(self._learning_rate(steps_done(optimizer)))
        outcome = Outcome(loss, grad_norm, learning_rate, tokens, is_finite)
        return optax.tree.where(is_finite, updated, state), outcome
