"""What a layer is told about the batch, and the operations that it leaves to the layout.

`Context` does each operation on one device, and is the reference of `jaxcp verify`. Its subclass `ShardedContext` does
the same on a mesh, for the trainer, `jaxcp.hf.load` and `jaxcp eval`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcp._arrays import Tree, ceil_div, pad_to_multiple
from jaxcp._shapes import Float, Int
from jaxcp.attn.api import call
from jaxcp.attn.checks import Options
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.attn.strategies.base import SAVED_NAMES
from jaxcp.models.execution import Execution, Remat
from jaxcp.models.rope import CosSin
from jaxcp.models.visibility import LayerKind, Visibility
from jaxcp.ops.deltanet import gated_deltanet
from jaxcp.ops.grouped_matmul import ROUTING
from jaxcp.ops.head import Head
from jaxcp.ops.linear import PRODUCT
from jaxcp.ops.moe import Expert, routed_experts

if TYPE_CHECKING:
    from jaxcp.models.mixers.attention import AttentionConfig

Hidden = Float[Array, "batch seq width"]
# From a layer, its input and `Context.shared` to its output, its `Byproducts` and what it adds to `shared`.
RunLayer = Callable[[Any, Any, dict[str, Any]], tuple[Array, Any, dict[str, Any]]]
# From an input and `gated_deltanet` to an output and a state.
RecurrentBlock = Callable[[Array, Callable[..., Any]], tuple[Array, dict[str, Array]]]
# From a mixer's config and its state to the form in which the state leaves the layer, such as only its window.
KeepState = Callable[[Any, dict[str, Array]], dict[str, Array]]

_LAYER_INPUT = "layer_input"


@dataclass(frozen=True, kw_only=True)
class Context:
    """Runs a model on one device."""

    cos_sin: dict[LayerKind, CosSin]  # RoPE's tables for each kind of layer that has RoPE
    segment_ids: Array  # [batch, seq]
    is_token: Array  # [batch, seq]; false on padding
    positions: Array  # [batch, seq]
    copies: Array | None = None  # [batch, seq]; where prefixes are shared, how many documents each token stands for
    execution: Execution = field(default_factory=Execution)
    unrolls_layers: bool = False  # whether the scan over the layers is unrolled
    keep_state: KeepState | None = None  # without it, the mixers return no states
    # Arrays of [batch, ...] that later layers read, such as shared K and V. A layer that repeats must not add any.
    shared: dict[str, Any] = field(default_factory=dict)

    def gather(self, module: Tree) -> Tree:
        """Returns the module with the weights that this device computes with. FSDP all-gathers them here."""
        return module

    def all_gather(self, x: Array) -> Array:
        """Turns the residual stream into a block's input. Tensor parallelism all-gathers the tokens here."""
        return x

    def reduce_scatter(self, x: Array) -> Array:
        """Turns a block's output into a term of the residual stream. Tensor parallelism sums its parts here."""
        return x

    def as_partial_sum(self, x: Array) -> Array:
        """Makes an array that all devices of a tensor group hold ready for `reduce_scatter`."""
        return x

    def mean_over_features(self, x: Array) -> Array:
        """Averages a mean over this device's heads or features with those that tensor parallelism gives to others."""
        return x

    def look_up(self, table: Array, ids: Int[Array, "batch seq"], rows: int) -> Array:
        """Returns the embeddings of `ids`, ready for `reduce_scatter`. The whole table has `rows` rows."""
        return jnp.take(table, ids, axis=0)

    def head(self, table: Array, rows: int, soft_cap: float | None) -> Head:
        return Head(table, soft_cap)

    def attention(
        self,
        config: "AttentionConfig",
        q: Array,
        k: Array,
        v: Array,
        *,
        sinks: Array | None = None,
        latent: Latent | None = None,
    ) -> Array:
        """Causal attention within each document. A layout may send `latent` in place of the K and V that it gives."""
        mask = Visibility(indices=jnp.arange(q.shape[1]), depths=self.positions).of_layer(config.kind, config.window)
        options = Options(segment_ids=self.segment_ids, scale=config.scale, logits_soft_cap=config.soft_cap)
        return call(q, k, v, replace(options, sinks=sinks, **mask._asdict()))

    def recurrence(self, block: RecurrentBlock, x: Array) -> tuple[Array, dict[str, Array]]:
        """Calls `block` with `x`, and with a `gated_deltanet` that knows the documents and the tokens' order."""
        return block(x, partial(gated_deltanet, segment_ids=self.segment_ids, implementation="xla"))

    def experts(self, expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
        """Runs each token through the experts that it chose, and returns the weighted sum of their outputs."""
        return routed_experts(expert, weights, x, topk_weights, topk_ids)

    def in_tiles(self, block: Callable[[Array], Array], x: Array) -> Array:
        """Runs a block that treats each token alone. With `mlp_tile`, both passes take that many tokens at a time."""
        if not self.execution.mlp_tile:
            return block(x)
        tokens = x.reshape(-1, x.shape[-1])
        count = ceil_div(len(tokens), self.execution.mlp_tile)
        tiles = pad_to_multiple(tokens, count, axis=0).reshape(count, 1, -1, x.shape[-1])
        return lax.collapse(lax.map(jax.checkpoint(block), tiles), 0, 3)[: len(tokens)].reshape(*x.shape[:2], -1)

    def stream_in_tiles(self, block: Callable[[Array, "Context"], Array], x: Array) -> Array:
        """Is `in_tiles` for a block that takes the residual stream and returns it, with its norms and its sum."""
        return self.in_tiles(lambda tile: block(tile, self._with_mlp_tile(None)), x)

    def run_layers(self, x: Any, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        """Runs the layers one after another. It also returns the `Byproducts` of each."""
        all_byproducts = []
        for layer in layers:
            x, byproducts, added = self._run_layer(layer, x, self.shared)
            self.shared.update(added)
            all_byproducts.append(byproducts)
        return x, all_byproducts

    def scan_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        """Repeats `run_layers` along the first axis of the layers' weights. A pipeline splits that axis into stages."""
        if len(jax.tree.leaves(layers)[0]) == 1:  # such a layer may add to `shared`, which cannot leave a scan
            x, stats = self.run_layers(x, jax.tree.map(lambda weight: weight[0], layers))
            return x, jax.tree.map(lambda each: each[None], stats)
        return lax.scan(self.run_layers, x, list(layers), unroll=self.unrolls_layers)

    @cached_property
    def _run_layer(self) -> RunLayer:
        def run(layer: Any, x: Any, shared: dict[str, Any]) -> tuple[Array, Any, dict[str, Any]]:
            context = replace(self, shared=dict(shared))
            # The gather is inside the rematerialised function, so the backward pass keeps no gathered weights.
            x, stats = self.gather(layer)(x, context)
            return x, stats, {name: each for name, each in context.shared.items() if name not in shared}

        return _rematerialised(run, self.execution.remat)

    def _with_mlp_tile(self, size: int | None) -> Self:
        return replace(self, execution=self.execution.model_copy(update={"mlp_tile": size}))


def _rematerialised(run: RunLayer, remat: Remat) -> RunLayer:
    """Decides what a layer keeps for the backward pass, which computes everything else again.

    "layer" keeps the layer's input and attention's output, which saves a second forward pass round the ring. "full"
    keeps only the input. "offload" and "offload_inputs" keep what those two keep, but in the host's memory.
    "products" keeps the result of every matrix product too, so that only norms, RoPE and activations run again.
    """
    policies = jax.checkpoint_policies
    match remat:
        case "none":
            return run
        case "products":
            return jax.checkpoint(run, policy=policies.save_only_these_names(PRODUCT, ROUTING, *SAVED_NAMES))
        case "layer":
            return jax.checkpoint(run, policy=policies.save_only_these_names(ROUTING, *SAVED_NAMES))
        case "full":
            return jax.checkpoint(run)
        case "offload" | "offload_inputs":
            to_host = policies.save_and_offload_only_these_names(
                names_which_can_be_saved=(),
                names_which_can_be_offloaded=(_LAYER_INPUT, *(SAVED_NAMES if remat == "offload" else ())),
                offload_src="device",
                offload_dst="pinned_host",
            )
            return jax.checkpoint(
                lambda layer, x, shared: run(layer, checkpoint_name(x, _LAYER_INPUT), shared), policy=to_host
            )
