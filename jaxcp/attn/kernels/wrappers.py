"""Kernels that prepare the inputs of another kernel, just before each call.

`WithDenseBias` and `WithLatentKeys` keep a large array from being built or sent for the whole sequence. The latent is
that of multi-head latent attention (MLA; DeepSeek-AI, arXiv 2405.04434), which is far smaller than the K and V that are
computed from it. `WithHeadsAsQueries` speeds up decoding.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring, Wrapper


@dataclass(frozen=True)
class WithDenseBias(Wrapper):
    """Selects the bias's columns for the keys at hand, by their token indices.

    `queries.bias` is `[batch or 1, queries, heads or 1, all keys]`, of any float type. Only the selected columns are
    broadcast to all rows and heads.
    """

    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        block = _columns(queries.bias, queries, keys)
        return self.kernel.forward(queries._replace(bias=block), keys, scoring, running)

    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        block, pull_back = jax.vjp(lambda bias: _columns(bias, queries, keys), queries.bias.astype(jnp.float32))
        dq, dkv = self.kernel.backward(queries._replace(bias=block), keys, bwd, scoring, running)
        return Gradients(dq._replace(bias=pull_back(dq.bias)[0]), dkv)


def _columns(bias: Array, queries: Queries, keys: Keys) -> Array:
    # Padding has token indices outside the row. It is masked, so any column will do.
    block = jnp.take_along_axis(bias, keys.labels.token_index[:, None, None, :], axis=-1, mode="clip")
    return jnp.broadcast_to(block.astype(jnp.float32), (*queries.q.shape[:3], keys.k.shape[1]))


class Latent(NamedTuple):
    """MLA's compressed keys and values.

    The product `values @ expansion` has `plain_dim + value_dim` entries for each head. The first `plain_dim` of them,
    followed by `shared`, are the head's key. The remaining ones are its value.
    """

    values: Any  # [batch, keys, 1, rank]
    shared: Any  # [batch, keys, 1, rotary_dim]
    expansion: Any  # [rank, heads, plain_dim + value_dim]

    def heads(self, dim: int) -> tuple[Array, Array]:
        """Computes K and V, for queries whose head dim is `dim`."""
        both = jnp.tensordot(self.values[:, :, 0], self.expansion, axes=1)
        plain, v = jnp.split(both, [dim - self.shared.shape[-1]], axis=-1)
        shared = jnp.broadcast_to(self.shared, (*plain.shape[:3], self.shared.shape[-1]))
        return jnp.concatenate([plain, shared], axis=-1), v


@dataclass(frozen=True)
class WithLatentKeys(Wrapper):
    """Takes a latent's `values` as `Keys.k` and its `shared` part as `Keys.v`, and expands them for the kernel.

    The up-projection is stored with the queries, which never move. So neither it nor its gradient is sent round the
    ring.
    """

    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        return self.kernel.forward(*_expanded(queries, keys), scoring, running)

    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        dq, dkv = self.kernel.backward(*_expanded(queries, keys), bwd, scoring, running)
        dplain, dshared = jnp.split(dkv.k, [queries.q.shape[-1] - keys.v.shape[-1]], axis=-1)
        dexpanded = jnp.concatenate([dplain, dkv.v], axis=-1).astype(keys.k.dtype)

        def product(a: Array, b: Array, over: Any) -> Array:
            return lax.dot_general(a, b, (over, ((), ())), preferred_element_type=jnp.float32)

        dlatent = product(dexpanded, queries.expansion, ((2, 3), (1, 2)))[:, :, None]
        return Gradients(
            dq._replace(expansion=product(keys.k[:, :, 0], dexpanded, ((0, 1), (0, 1)))),
            dkv._replace(k=dlatent, v=dshared.sum(2, keepdims=True)),
        )


def _expanded(queries: Queries, keys: Keys) -> tuple[Queries, Keys]:
    k, v = Latent(keys.k, keys.v, queries.expansion).heads(queries.q.shape[-1])
    return queries._replace(expansion=None), keys._replace(k=k, v=v)


def value_dim(queries: Queries, keys: Keys) -> int:
    """Returns the width of the output, whether or not the keys are a latent."""
    unexpanded = keys.v.shape[-1]
    return unexpanded if queries.expansion is None else queries.expansion.shape[-1] + unexpanded - queries.q.shape[-1]


@dataclass(frozen=True)
class WithHeadsAsQueries(Wrapper):
    """Turns the query heads that share a KV head into extra queries, so that few queries fill a tile better.

    `[batch, queries, kv_heads * group, ...]` becomes `[batch, queries * group, kv_heads, ...]`. The keys must have no
    bias, because that would still differ between the heads of a group.
    """

    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        group = queries.q.shape[2] // keys.k.shape[2]
        queries, running = _folded((queries, running), group)
        return _unfolded(self.kernel.forward(queries, keys, scoring, running), group)

    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        group = queries.q.shape[2] // keys.k.shape[2]
        queries, bwd, running = _folded((queries, bwd, running), group)
        dqueries, dkeys = self.kernel.backward(queries, keys, bwd, scoring, running)
        return Gradients(_unfolded(dqueries, group), dkeys)


def _folded(tree: Any, group: int) -> Any:
    def fold(x: Array) -> Array:
        if x.ndim == 2:  # a label
            return jnp.repeat(x, group, axis=1)
        return lax.collapse(x.reshape(*x.shape[:2], -1, group, *x.shape[3:]).swapaxes(2, 3), 1, 3)

    return jax.tree.map(fold, tree)


def _unfolded(tree: Any, group: int) -> Any:
    return jax.tree.map(lambda x: lax.collapse(x.reshape(len(x), -1, group, *x.shape[2:]).swapaxes(2, 3), 2, 4), tree)
