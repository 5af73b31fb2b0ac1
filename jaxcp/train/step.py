"""One training step, as a pure function of the state and a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, NamedSharding, P
from jax.sharding import Mesh

from jaxcp.data.rows import Batch
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.loss import total_loss
from jaxcp.models.sharding import placed
from jaxcp.train.config import Config
from jaxcp.train.layout import choose_layout
from jaxcp.train.optimizer import learning_rate_schedule, make_optimizer, steps_done


class State(NamedTuple):
    weights: Weights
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
        train = config.train
        self.layout = choose_layout(
            architecture, mesh, config.parallel, config.data.seq_len, train.dtype, train.implementation
        )
        self.model = Decoder.blank(architecture, train.dtype)
        self._seed, self._remat = config.seed, train.remat != "none"
        self._optimizer = make_optimizer(config.optimizer, train.steps)
        self._learning_rate = learning_rate_schedule(config.optimizer, train.steps)

        weights = self.model.weights()
        self.abstract_state = placed(State(weights, jax.eval_shape(self._optimizer.init, weights)), mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self.step = jax.jit(self._step, out_shardings=(self._shardings, NamedSharding(mesh, P())), donate_argnums=0)
        self.score = jax.jit(self._score)

    def initial_state(self, weights: Weights | None = None) -> State:
        """With no weights, fresh ones. All is born on its shards."""
        if weights is None:
            weights = jax.jit(self._fresh_weights, out_shardings=self._shardings.weights)()
        return State(weights, jax.jit(self._optimizer.init, out_shardings=self._shardings.optimizer)(weights))

    def _fresh_weights(self) -> Weights:
        return Decoder(self.model.architecture, self.model.dtype, jax.random.key(self._seed)).weights()

    def _total_loss(self, weights: Weights, batch: Batch) -> Array:
        model = self.model.with_weights(weights)
        return total_loss(self.layout.hidden(model, batch, self._remat), model.head, batch.targets.array)

    def _score(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """The sum of the losses, and their count."""
        return self._total_loss(weights, batch), jnp.sum(batch.targets.array >= 0)

    def _step(self, state: State, batch: Batch) -> tuple[State, Outcome]:
        # One sum over one count: a mean of the devices' means would depend on the layout.
        tokens = jnp.sum(batch.targets.array >= 0)
        loss, gradients = jax.value_and_grad(lambda weights: self._total_loss(weights, batch) / jnp.maximum(tokens, 1))(
            state.weights
        )
        grad_norm = optax.tree.norm(gradients)

        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.weights)
        updated = State(optax.apply_updates(state.weights, updates), optimizer)
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((loss, grad_norm, updated))]).all()
        learning_rate = jnp.asarray(self._learning_rate(steps_done(optimizer)))
        outcome = Outcome(loss, grad_norm, learning_rate, tokens, is_finite)
        return optax.tree.where(is_finite, updated, state), outcome
