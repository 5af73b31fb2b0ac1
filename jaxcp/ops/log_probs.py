"""Each token's log-probability, with a gradient for any cotangent, and with no whole logits in either pass.

    log_prob[t] = logits[t, target[t]] - logsumexp(logits[t]),  where logits = hidden @ head.T / temperature

The tokens that have a target are taken a chunk at a time, and the others cost nothing. A loss such as DPO's knows each
token's cotangent only once all chunks are done, so the backward pass computes each chunk's logits again.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import (
    ceil_div,
    is_known,
    pad_to_multiple,
    power_of_two_from,
    take_rows,
    usual_promotion,
    vary_together,
)
from jaxcp._shapes import Float, Int
from jaxcp.attn.checks import check_array, checked_number, clipped_to_int32, explaining_other_devices
from jaxcp.attn.orders import Ordered, are_ordered, orders_agree
from jaxcp.attn.placement import Placement, find_mesh, place
from jaxcp.ops.head import (
    MAX_CHUNK,
    Head,
    HeadLabels,
    checked_temperature,
    chunk_gradients,
    chunk_scores,
    cross_entropy,
)

_LEAST_CHUNK = 128


@explaining_other_devices()
@usual_promotion()
def token_log_probs(
    hidden: Float[Array, "batch seq width"] | Ordered,
    head: Float[Array, "vocab width"],
    targets: Int[Array, "batch seq"] | Ordered,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    axis: str | tuple[str, ...] = "sequence",
    logits_soft_cap: float | None = None,
    temperature: float = 1.0,
) -> Any:
    """Returns the log-probability of each target under the logits `hidden @ head.T`, which never exist whole.

    The result is `[batch, seq]` in float32, and is differentiable in `hidden` and `head`.

    Args:
        hidden: The model's last hidden states, after its final norm. The products are in their type.
        head: The output matrix, with a row for each token of the vocabulary.
        targets: The token that each hidden state predicts, so they are shifted already. A negative target gives 0.
            One beyond the vocabulary is refused, or under `jit` gives NaN. If `hidden` is `Ordered`, the targets must
            be in the same order, and so is the result.
        mesh: As in `attention`.
        axis: As in `attention`. Each device computes its own tokens.
        logits_soft_cap: It turns each logit x into `cap * tanh(x / cap)`.
        temperature: It divides the logits, after the soft cap. To score sampled tokens, pass the sampler's.
    """
    given = {"hidden": hidden, "targets": targets}
    if are_ordered(given):
        ordered: Any = hidden
        is_valid, arrays = orders_agree(given), [x.array for x in given.values()]  # type: ignore[union-attr]
        _check_types(arrays[0], head, arrays[1])
        ids = jnp.where(ordered.order.places < ordered.order.length, clipped_to_int32(arrays[1]), -1)
        result = token_log_probs(
            arrays[0], head, ids, mesh=mesh, axis=axis, logits_soft_cap=logits_soft_cap, temperature=temperature
        )
        return ordered.with_array(result if is_valid is None else jnp.where(is_valid, result, jnp.nan))
    _check_types(hidden, head, targets)
    _check_in_vocabulary(targets, head.shape[0])
    cap = None if logits_soft_cap is None else checked_number("logits_soft_cap", logits_soft_cap)
    if cap is not None and cap <= 0:
        raise ValueError(f"logits_soft_cap={cap} must be above 0; pass None for no cap.")
    states: Any = hidden
    placement = place(find_mesh(mesh, states), axis, states[:, :, None])
    scoring = Head(head, cap, temperature=checked_temperature(temperature))
    return _on_mesh(placement, states, scoring, clipped_to_int32(targets))


def _check_types(hidden: Any, head: Any, targets: Any) -> None:
    check_array("hidden", hidden, ("batch", "seq", "width"))
    check_array("head", head, ("vocab", "width"))
    if head.shape[1] != hidden.shape[2]:
        raise ValueError(
            f"head has shape {head.shape}, but must be [vocab, {hidden.shape[2]}]; for a Flax kernel, pass kernel.T."
        )
    is_integers = isinstance(targets, Array | np.ndarray) and jnp.issubdtype(targets.dtype, jnp.integer)
    if not is_integers or targets.shape != hidden.shape[:2]:
        found = f"{getattr(targets, 'dtype', type(targets).__name__)}{list(getattr(targets, 'shape', ()))}"
        raise ValueError(f"targets is {found}, but must be an array of integers of shape {list(hidden.shape[:2])}.")


def _check_in_vocabulary(targets: Any, rows: int) -> None:
    if is_known(targets) and (largest := np.asarray(targets).max()) >= rows:
        raise ValueError(f"targets holds {largest}, but head has {rows} rows; use the model's own tokenizer.")


@jax.jit(static_argnums=0)
def _on_mesh(placement: Placement, hidden: Array, head: Head, targets: Array) -> Array:
    def on_shards(*shards: Any) -> Array:
        matrix, x, ids = vary_together(shards)
        found = log_probs(x[:, :, 0], replace(head, matrix=matrix[0, 0, 0]), ids[:, :, 0])
        return jnp.where(ids < head.matrix.shape[0], found[:, :, None], jnp.nan)

    # A placement takes arrays of [batch, seq, heads, ...], and replicates an axis of size 1.
    shards, length = placement.size(placement.seq), targets.shape[1]
    tokens = (pad_to_multiple(x, shards, value=-1)[:, :, None] for x in (hidden, targets))
    found = placement.map(on_shards, head.matrix[None, None, None], *tokens, check_vma=True)
    return placement.unpadded(found, length)[:, :, 0]


@jax.custom_vjp
def log_probs(hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"]) -> Array:
    """Does the work of `token_log_probs` on one device."""
    rounded = head.rounded(hidden.dtype)

    def visit(indices: Array, x: Array, ids: Array, found: Array) -> Array:
        scores = chunk_scores(cross_entropy, rounded, rounded.products(x), HeadLabels(ids))
        return found.at[indices].set(-scores.losses, mode="drop")

    return _fold_chunks(hidden, targets, visit, jnp.zeros_like(targets.ravel(), jnp.float32)).reshape(targets.shape)


def _gradients(inputs: tuple[Array, Head, Array], cotangent: Array) -> tuple[Array, Head, None]:
    hidden, head, targets = inputs
    rounded = head.rounded(hidden.dtype)

    def visit(indices: Array, x: Array, ids: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        dhidden, dmatrix = sums
        labels = HeadLabels(ids, weights=-take_rows(cotangent.ravel(), indices))
        gradients = chunk_gradients(cross_entropy, rounded, x, labels)
        return dhidden.at[indices].set(gradients.hidden, mode="drop"), dmatrix + gradients.matrix

    zeros = jnp.zeros_like(lax.collapse(hidden, 0, 2)), jnp.zeros_like(head.matrix, jnp.float32)
    dhidden, dmatrix = _fold_chunks(hidden, targets, visit, zeros)
    return dhidden.reshape(hidden.shape), replace(head, matrix=dmatrix.astype(head.matrix.dtype)), None


log_probs.defvjp(lambda *inputs: (log_probs(*inputs), inputs), _gradients)


def _fold_chunks(hidden: Array, targets: Array, visit: Callable[..., Any], start: Any) -> Any:
    """Visits the tokens that have a target. The last chunk is filled up with indices past the end."""
    hidden = lax.collapse(hidden, 0, 2)
    targets = targets.ravel()
    size = min(max(power_of_two_from(ceil_div(targets.size, 8)), _LEAST_CHUNK), MAX_CHUNK, targets.size)
    wanted = jnp.flatnonzero(targets >= 0, size=size * ceil_div(targets.size, size), fill_value=targets.size)

    def step(number: Array, state: Any) -> Any:
        indices = lax.dynamic_slice_in_dim(wanted, number * size, size)
        return visit(indices, take_rows(hidden, indices), take_rows(targets, indices, -1), state)

    return lax.fori_loop(0, ceil_div(jnp.sum(targets >= 0), size), step, start)  # type: ignore[arg-type]
