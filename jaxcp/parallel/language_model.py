"""The model that `jaxcp.hf.load` returns: a `Decoder` that users call on their own mesh, under their own `jit`.

It runs the trainer's forward pass. A user's mesh may have any axes, so here the compiler picks the collectives, and
`AutoContext` only tells it where the weights and the activations lie.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp._arrays import Tree, nan_unless
from jaxcp.attn.checks import explaining_other_devices
from jaxcp.attn.masks import PADDING
from jaxcp.attn.orders import Ordered, TokenOrder
from jaxcp.attn.placement import find_mesh, place
from jaxcp.attn.reshard import from_zigzag
from jaxcp.attn.trees import follow, indices_like
from jaxcp.models.architecture import Architecture
from jaxcp.models.context import Context, LayerKind, RecurrentBlock
from jaxcp.models.decoder import Decoder
from jaxcp.ops.cross_entropy import Head, checked_temperature
from jaxcp.ops.deltanet import gated_deltanet
from jaxcp.ops.log_probs import token_log_probs
from jaxcp.ops.moe import Expert, sharded_experts
from jaxcp.parallel.model_inputs import Inputs, checked_inputs
from jaxcp.parallel.sharding import MESH_AXES, SEQUENCE, weight_spec
from jaxcp.parallel.static import Workload

Axis = tuple[str, ...]


class LanguageModel(Decoder):
    """With no `mesh` of its own, it runs on the mesh in context, or else on one device.

    Its three methods take the same arguments. `tokens` is `[batch, seq]` integers. If it is `Ordered`, the result is in
    the same order.

    Either of `segment_ids` and `positions` follows from the other. Positions restart at each document, and a new
    document starts wherever the positions stop rising. A position that jumps ahead stays in its document.

    `key_range`, `query_range` and `is_causal` are those of `attention`. The model is causal by default, unless a mask
    of `jaxcp.masks` says that it is not. With `masks.tree`, each token follows its parent: positions, windows and
    `log_probs` go along its path, and only a position of 0 starts a document. With `masks.block_diffusion`, the
    positions count from 0 in each copy.
    """

    def __init__(
        self,
        architecture: Architecture,
        dtype: DTypeLike,
        key: Array,
        mesh: Mesh | None = None,
        axis: Axis = (SEQUENCE,),
    ) -> None:
        super().__init__(architecture, dtype, key)
        self.mesh, self.axis = mesh, axis

    def __call__(self, tokens: Any, segment_ids: Any = None, positions: Any = None, **mask: Any) -> Any:
        """Returns the logits, as `[batch, seq, vocab]` in float32."""
        return self._run(_logits, tokens, segment_ids, positions, mask)

    def hidden_states(self, tokens: Any, segment_ids: Any = None, positions: Any = None, **mask: Any) -> Any:
        """Returns the output of the final norm, as `[batch, seq, width]` in the model's `dtype`."""
        return self._run(_hidden_states, tokens, segment_ids, positions, mask)

    def log_probs(
        self, tokens: Any, segment_ids: Any = None, positions: Any = None, *, temperature: float = 1.0, **mask: Any
    ) -> Any:
        """Returns the log-probability of each token, given those before it, as `[batch, seq]` in float32.

        It is 0 at a document's first token and on padding. No whole logits exist in either pass. `temperature` divides
        the logits, as a sampler's does.
        """
        function = partial(_log_probs, temperature=checked_temperature(temperature))
        return self._run(function, tokens, segment_ids, positions, mask)

    @explaining_other_devices()
    def _run(self, function: Callable[..., Array], tokens: Any, ids: Any, positions: Any, mask: dict[str, Any]) -> Any:
        mesh = jax.sharding.get_abstract_mesh() if self.mesh is None else self.mesh.abstract_mesh
        inputs = checked_inputs(self.architecture, tokens, ids, positions, **mask)
        if mesh.explicit_axes:  # the model runs with all axes Auto, and the result is then split as `tokens` is
            spec = jax.typeof(tokens.array if inputs.order else inputs.tokens).sharding.spec
            function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec))
        with jax.sharding.use_abstract_mesh(mesh):
            result = function(inputs, self)
        return tokens.with_array(result) if inputs.order else result


@dataclass(frozen=True, kw_only=True)
class AutoContext(Context):
    """Runs a model on the Auto axes of the mesh in context. Activations stay split by token from end to end."""

    axis: Axis
    dtype: Any
    mask: dict[str, Any]  # the arguments of `attention` that make the mask, apart from the ids and the window
    indices_are_distances: bool = True
    window_start: Array | None = None  # in a tree or a chunk, the oldest key that a local layer's query sees

    def gather(self, module: Tree) -> Tree:
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.auto_axes or mesh.manual_axes:
            return module

        def gather_one(variable: nnx.Variable) -> nnx.Variable:
            if not any(stored := weight_spec(variable.spec, variable.shape, mesh, sequence=self.axis)):
                return variable

            def gathered(x: Array) -> Array:
                # The first constraint sends the gradient back to the shards, and the second gathers the weight.
                sent = x if variable.spec.needs_float32 else x.astype(self.dtype)
                whole = lax.with_sharding_constraint(lax.with_sharding_constraint(sent, stored), P())
                # The gradients of a frequent token's row must add up in the table's own type.
                return whole.astype(x.dtype) if "vocab" in variable.spec.axes else whole

            return jax.tree.map(gathered, variable)

        return jax.tree.map(gather_one, module, is_leaf=lambda x: isinstance(x, nnx.Variable))

    def all_gather(self, x: Array) -> Array:
        return _by_token(x, self.axis)

    def reduce_scatter(self, x: Array) -> Array:
        return _by_token(x, self.axis)

    def attention(self, kind: LayerKind, q: Array, k: Array, v: Array, **options: Any) -> Array:
        mask = self.mask
        if (window := options.get("local_window_size")) and self.window_start is not None:
            start, stop = mask["key_range"]
            start = self.window_start if start is None else jnp.maximum(start, self.window_start)
            mask = mask | {"key_range": (start, stop)}
        if window and not self.indices_are_distances:
            mask = mask | {"local_window_size": None}
        elif window and not mask["is_causal"]:
            mask = mask | {"local_window_size": (window[0], None)}
        return super().attention(kind, q, k, v, **options | mask, axis=self.axis)

    def recurrence(self, block: RecurrentBlock, x: Array) -> Array:
        deltanet = partial(gated_deltanet, segment_ids=self.segment_ids, axis=self.axis)
        return block(x, partial(self._in_token_order, deltanet))

    def experts(self, expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
        return sharded_experts(expert, weights, x, topk_weights, topk_ids, self.axis)


@jax.jit
def _logits(inputs: Inputs, model: LanguageModel) -> Array:
    hidden, head, order = _forward(inputs, model)
    return head.logits(_in_given_order(hidden, order, inputs, model.axis))


@jax.jit
def _hidden_states(inputs: Inputs, model: LanguageModel) -> Array:
    hidden, _, order = _forward(inputs, model)
    return _in_given_order(hidden, order, inputs, model.axis)


@jax.jit(static_argnames="temperature")
def _log_probs(inputs: Inputs, model: LanguageModel, temperature: float) -> Array:
    (hidden, head, order), parents = _forward(inputs, model), inputs.parents
    score = partial(
        token_log_probs, head=head.matrix, axis=model.axis, logits_soft_cap=head.soft_cap, temperature=temperature
    )
    targets = jnp.where(parents != indices_like(parents), inputs.tokens, PADDING)

    def reordered(x: Array, fill: int) -> Array:
        return _by_token(x if order is None else order.reorder(x, fill).array, model.axis)

    if inputs.is_tree:  # a fork has several targets, so each token fetches its parent's hidden state
        slots = parents if order is None else follow(jnp.argsort(order.reorder(parents).order.places), parents)
        fetched = _by_token(jnp.take_along_axis(hidden, reordered(slots, 0)[..., None], axis=1), model.axis)
        found = score(fetched, targets=reordered(targets, PADDING))
        found = nan_unless(inputs.is_valid, found)  # an invalid tree has no targets, so the NaN of `hidden` is not read
        return _in_given_order(found, order, inputs, model.axis)
    # Elsewhere only numbers move: the targets one token back, and their results one token on.
    found = score(hidden, targets=reordered(jnp.roll(targets, -1, axis=1), PADDING))
    found = jnp.roll(found if order is None else order.reorder(targets).with_array(found).restore(), 1, axis=1)
    return reordered(found, 0) if inputs.order else found


def _forward(inputs: Inputs, model: LanguageModel) -> tuple[Array, Head, TokenOrder | None]:
    """Returns the hidden states and the order that they are in. The tokens are reordered once, for all layers."""
    architecture, tokens, positions, order = model.architecture, inputs.tokens, inputs.filled_positions, inputs.order
    placement = place(find_mesh(None, tokens), model.axis, tokens[:, :, None, None])
    workload = Workload(
        architecture, tokens.shape[1], model.dtype.name, placement.devices, placement.devices_per_host()
    )
    if order is None and placement.seq and workload.best_order() != "contiguous":
        order = TokenOrder.zigzag(tokens.shape[1], placement.devices)

    segment_ids: Array | Ordered | None = inputs.documents
    is_token = (ids := jnp.zeros_like(tokens) if inputs.documents is None else inputs.documents) >= 0
    by_token = [tokens, positions, *([inputs.lengths] if architecture.fixed_rope_length < math.inf else [])]
    if order:
        segment_ids, by_token = order.reorder(ids, PADDING), [order.reorder(x).array for x in by_token]
        is_token = segment_ids.array >= 0
    tokens, positions, *lengths = (_by_token(x, model.axis) for x in by_token)
    window, in_chunks = architecture.window_size, architecture.has_chunks
    context = AutoContext(
        cos_sin=architecture.cos_sin(positions, *lengths),
        segment_ids=segment_ids,
        is_token=is_token,
        positions=positions,
        axis=model.axis,
        dtype=model.dtype,
        mask={"is_causal": inputs.is_causal, "key_range": inputs.key_range, "query_range": inputs.query_range},
        indices_are_distances=not (inputs.is_tree or inputs.has_two_copies),
        window_start=inputs.oldest_keys(window, in_chunks) if window and (inputs.is_tree or in_chunks) else None,
    )
    (hidden,), head, _ = model.forward(context, tokens, positions)
    return nan_unless(inputs.is_valid, hidden), head, order


def _in_given_order(x: Array, order: TokenOrder | None, inputs: Inputs, axis: Axis) -> Array:
    """Undoes the move to zigzag order, if `_forward` made one."""
    if order is None or inputs.order:
        return x
    placement = place(find_mesh(None, x), axis, inputs.tokens[:, :, None, None])
    restored = placement.map(partial(from_zigzag, axis=placement.axis), x[:, :, None], check_vma=True)
    return placement.unpadded(restored, order.length)[:, :, 0]


def _by_token(x: Array, axis: Axis) -> Array:
    """Keeps a `[batch, seq, ...]` array on the devices that own its tokens, along the axes that the mesh has."""
    present, batch = jax.sharding.get_abstract_mesh().auto_axes, [x for x in MESH_AXES["batch"] if x not in axis]
    spec = P(*(tuple(name for name in names if name in present) or None for names in (batch, axis)))
    return lax.with_sharding_constraint(x, spec) if any(spec) else x
