"""The public `token_log_probs`, which checks its arguments and runs `head.log_probs` on each device's tokens.

log_prob[t] = logits[t, target[t]] - logsumexp(logits[t]),  where logits = hidden @ head.T / temperature
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import is_known, nan_unless, pad_to_multiple, usual_promotion, vary_together
from jaxcp._shapes import Float, Int
from jaxcp.attn.checks import check_array, checked_number, clipped_to_int32, explaining_other_devices
from jaxcp.attn.orders import Ordered, are_ordered, orders_agree
from jaxcp.attn.placement import Placement, find_mesh, place
from jaxcp.ops.head import Head, checked_temperature, log_probs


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
    given: dict[str, Any] = {"hidden": hidden, "targets": targets}
    states, ids = (x.array for x in given.values()) if are_ordered(given) else given.values()
    is_valid = orders_agree(given)
    _check_types(states, head, ids)
    if isinstance(hidden, Ordered):
        ids = jnp.where(hidden.order.places < hidden.order.length, clipped_to_int32(ids), -1)
    if is_known(ids) and (largest := np.asarray(ids).max()) >= len(head):
        raise ValueError(f"targets holds {largest}, but head has {len(head)} rows; use the model's own tokenizer.")
    cap = None if logits_soft_cap is None else checked_number("logits_soft_cap", logits_soft_cap)
    if cap is not None and cap <= 0:
        raise ValueError(f"logits_soft_cap={cap} must be above 0; pass None for no cap.")
    placement = place(find_mesh(mesh, states), axis, states[:, :, None])
    scoring = Head(head, cap, temperature=checked_temperature(temperature))
    result = nan_unless(is_valid, _on_mesh(placement, states, scoring, clipped_to_int32(ids)))
    return hidden.with_array(result) if isinstance(hidden, Ordered) else result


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
