"""A model's attention on one device's shards, by the strategy and the kernel that its layout chose."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcp.attn.checks import Options, checked_scoring
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.attn.plan import Plan
from jaxcp.attn.run import Operands, TokenInfo, run, schedules_for
from jaxcp.attn.strategies.base import Job
from jaxcp.models.visibility import LayerKind, Visibility
from jaxcp.parallel.layout import Layout


@dataclass(frozen=True)
class LayerAttention:
    """What all layers of one kind share while they run on the same rows."""

    plan: Plan
    queries: TokenInfo
    keys: TokenInfo
    schedules: Any = None  # the kernel's lists of live tiles

    @classmethod
    def without_schedules(cls, layout: Layout, kind: LayerKind, segment_ids: Array, visibility: Visibility) -> Self:
        config = layout.architecture.attention_config(kind)
        mask = visibility.of_layer(kind, config.window)
        options = Options(
            is_causal=mask.is_causal,
            local_window_size=mask.local_window_size,
            scale=config.scale,
            logits_soft_cap=config.soft_cap,
            quantize=layout.execution.quantize,
        )
        plan = layout.plan(kind, Job(layout.axis, layout.kernels.attention(kind), checked_scoring(options, config.dim)))
        queries = TokenInfo(segment_ids, visibility.indices, **mask.key_range._asdict())
        keys = TokenInfo(segment_ids, visibility.indices, **mask.query_range._asdict())
        return cls(plan, queries, keys)

    @classmethod
    def of(cls, layout: Layout, kind: LayerKind, segment_ids: Array, visibility: Visibility, dtype: DTypeLike) -> Self:
        layer = cls.without_schedules(layout, kind, segment_ids, visibility)
        config = layout.architecture.attention_config(kind)
        heads, kv_heads = config.heads_at_once(layout.tensor, layout.execution.head_tile)
        shapes = (heads, config.dim), (kv_heads, config.dim), (kv_heads, config.value_dim)
        q, k, v = (jnp.zeros((*segment_ids.shape, *shape), dtype) for shape in shapes)
        return replace(layer, schedules=schedules_for(layer.plan, Operands(q, k, v, layer.queries, layer.keys)))

    def __call__(self, q: Array, k: Array, v: Array, latent: Latent | None = None, sinks: Array | None = None) -> Array:
        operands = Operands(q, k, v, self.queries, self.keys, sinks=sinks, schedules=self.schedules)
        if latent and self.plan.sends_latent:
            compressed, rotary, up_projection = latent
            operands = operands._replace(k=compressed, v=rotary, expansion=up_projection)
        return run(self.plan, operands).out
