"""The `Context` of one step of decoding, which runs the newest token of each sample.

All devices of the sequence axes hold the same tokens. Each attends to its own part of the cache, and they then combine
their results. So what a step sends does not depend on the length of the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.generation.cache import LayerCache, Reach, appended
from jaxcp.generation.layout import GenerationLayout
from jaxcp.models.context import Context, RecurrentBlock
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.contract import MixerState
from jaxcp.models.mixers.deltanet import DeltaNetConfig
from jaxcp.models.mixers.mla import latent_state
from jaxcp.models.visibility import LayerKind
from jaxcp.ops.delta_rule.contract import Tokens
from jaxcp.ops.delta_rule.step import deltanet_step
from jaxcp.ops.grouped_matmul import GroupedKernel
from jaxcp.ops.head import Head
from jaxcp.ops.moe import Expert, routed_experts
from jaxcp.parallel.sharded_context import local_rows


@dataclass(frozen=True, kw_only=True)
class DecodeContext(Context):
    """Its arrays are `[rows * samples, 1, ...]`. The model must be that of `weights.decoding_model`."""

    layout: GenerationLayout
    index: Array  # of the tokens in their answers
    reach: dict[LayerKind, Reach]
    caches: list[LayerCache]
    grouped_kernel: GroupedKernel | None
    depth: int = 0

    def run_layers(self, x: Any, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        for depth, layer in enumerate(layers):
            x, _ = layer(x, replace(self, depth=depth))
        return x, []

    def scan_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        return x, []  # an unrolled model has no repeats

    def reduce_scatter(self, x: Array) -> Array:
        """One token cannot be split, so every device of a tensor group gets the whole sum."""
        return lax.psum(x, self.layout.axes.tensor)

    def mean_over_features(self, x: Array) -> Array:
        return lax.pmean(x, self.layout.axes.tensor)

    def look_up(self, table: Array, ids: Array, rows: int) -> Array:
        axes = self.layout.axes
        if len(table) == rows:
            return local_rows(table, ids, axes.tensor)
        return lax.psum(local_rows(table, ids, axes.tensor + axes.sequence), axes.sequence)

    def head(self, table: Array, rows: int, soft_cap: float | None) -> Head:
        axes = self.layout.axes
        return Head(table, soft_cap, axes.tensor + axes.sequence if len(table) < rows else ())

    def experts(self, expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
        moe = self.layout.architecture.moe
        assert moe
        count = len(jax.tree.leaves(weights)[0])
        axes = self.layout.axes.sequence if count < moe.num_experts else ()
        local_ids = topk_ids - lax.axis_index(axes) * count
        local_ids = jnp.where((local_ids >= 0) & (local_ids < count), local_ids, -1)
        kernel = self.grouped_kernel and self.grouped_kernel.for_rows(topk_ids.size / moe.num_experts)
        out = routed_experts(expert, weights, x, topk_weights, local_ids, kernel)
        return lax.psum(out.astype(jnp.float32), axes).astype(out.dtype)

    def recurrence(self, block: RecurrentBlock, x: Array) -> tuple[Array, MixerState]:
        cache = self.caches[self.depth]
        config = cache.config
        assert isinstance(config, DeltaNetConfig)

        def step(*arrays: Array, convolution: tuple[Array, ...], return_state: bool) -> Array:
            q, k, v, log_decay, beta = arrays
            tokens = Tokens(q, k, v, log_decay, beta, normalize=True, scale=config.dim**-0.5)
            out, cache.answers = deltanet_step(cache.answers, tokens, convolution, self.layout.value_axes(config))
            return out

        return block(x, step)

    def attention(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array,
        *,
        sinks: Array | None = None,
        latent: Latent | None = None,
    ) -> Array:
        cache = self._cache_for(config)
        if config.computes_kv:
            state = latent_state(latent.values, latent.shared) if latent else {"k": k, "v": v}
            cache.answers = appended(self.layout, cache.answers, state, self.index)
        if latent is None:
            return self._attend(config.kind, cache, q[:, 0], sinks)[:, None]
        # MLA's up-projection is absorbed into the queries and the output, so that the cache is never expanded. Both
        # products take all of it, since cutting out the keys' or the values' part would copy it in every step.
        plain_dim = config.dim - latent.shared.shape[-1]
        q_plain, q_rope = jnp.split(q[:, 0], [plain_dim], axis=-1)
        q_plain = jnp.pad(q_plain, ((0, 0), (0, 0), (0, config.value_dim)))
        absorbed = jnp.concatenate([jnp.einsum("shd,rhd->shr", q_plain, latent.expansion), q_rope], axis=-1)
        out = self._attend(config.kind, cache, absorbed, sinks)
        return jnp.einsum("shr,rhd->shd", out, latent.expansion)[:, None, :, plain_dim:]

    def _cache_for(self, config: AttentionConfig) -> LayerCache:
        """A layer that computes no K and V reads those of the last layer of its kind that does."""
        earlier = reversed(self.caches[: self.depth + 1])
        return next(each for each in earlier if each.prompt and getattr(each.config, "kind", None) == config.kind)

    def _attend(self, kind: LayerKind, cache: LayerCache, q: Array, sinks: Array | None) -> Array:
        """`q` is `[rows * samples, heads, dim]`. A prompt's samples read it together (Hydragen, arXiv 2402.05099)."""
        kernel = self.layout.kernels[kind]
        call = self.layout.calls[kind]
        reach = self.reach[kind]
        _, rows, kv_heads, _, dim = cache.prompt["k"].shape
        by_sample = q.reshape(len(q), kv_heads, -1, dim)
        group = by_sample.shape[2]
        by_prompt = by_sample.reshape(rows, -1, kv_heads, group, dim).swapaxes(1, 2).reshape(rows, kv_heads, -1, dim)

        def joined(prompt_parts: Array, answer_parts: Array) -> Array:
            per_head = answer_parts.shape[4:]
            regrouped = prompt_parts.reshape(len(prompt_parts), rows, kv_heads, -1, group, *per_head).swapaxes(2, 3)
            return jnp.concatenate([x.reshape(len(x), *q.shape[:2], *per_head) for x in (regrouped, answer_parts)])

        prompt_parts = kernel.attend(by_prompt, reach.prompt_keys(cache), call)
        answer_parts = kernel.attend(by_sample, reach.answer_keys(cache), call)
        return self._merged(jax.tree.map(joined, prompt_parts, answer_parts), sinks).astype(q.dtype)

    def _merged(self, parts: AttentionOutput, sinks: Array | None) -> Array:
        """Merges the parts of all devices. A sink joins after the sum over the devices, so that it counts once."""
        axes = self.layout.axes.sequence
        peak = lax.pmax(parts.lse.max(axis=0), axes)
        peak = peak if sinks is None else jnp.maximum(peak, sinks)
        peak = jnp.where(jnp.isneginf(peak), 0, peak)  # a sample that has stopped sees nothing
        weights = jnp.exp(parts.lse - peak)[..., None]
        terms = jnp.where(weights == 0, 0, weights * parts.out)
        sums = lax.psum(jnp.concatenate([terms, weights], axis=-1).sum(axis=0), axes)
        out, total = jnp.split(sums, [terms.shape[-1]], axis=-1)
        total = total if sinks is None else total + jnp.exp(sinks - peak)[..., None]
        return out / jnp.where(total == 0, 1, total)
