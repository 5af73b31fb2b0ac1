"""Gemma 4's attention, whose last layers may read the K and V of an earlier one."""

from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import Init, Norm, rms_normalised
from jaxcp.models.mixers.attention import Attention, AttentionConfig
from jaxcp.models.mixers.contract import MixerState
from jaxcp.models.mixers.head_tiles import HeadTile

# The `LayerSpec.variant` of the layers that pass their K and V on, and of those that compute none of their own.
STORES_KV = "stores_kv"
REUSES_KV = "reuses_kv"


class SharingAttention(Attention):
    """It normalises the values too. With `values_are_keys`, both come from the one projection."""

    def __init__(
        self, init: Init, config: AttentionConfig, bias: bool, epsilon: float, variant: str, values_are_keys: bool
    ) -> None:
        super().__init__(init, config, qkv_bias=bias, out_bias=bias, qk_norm=lambda width: Norm(width, epsilon))
        self.epsilon = epsilon
        self.variant = variant
        self.values_are_keys = values_are_keys
        if values_are_keys or variant == REUSES_KV:
            del self.v_proj
        if variant == REUSES_KV:
            del self.k_proj, self.k_norm

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        if self.variant == STORES_KV:
            context.shared[self.config.kind] = self._projected(x, context)
        return super().__call__(x, context)

    def keys_and_values(self, x: Hidden, context: Context, tile: HeadTile) -> tuple[Array, Array]:
        if self.variant not in (STORES_KV, REUSES_KV):
            return self._projected(x, context)
        k, v = (tile.kv_part(each, axis=2) for each in context.shared[self.config.kind])
        return k, v

    def _projected(self, x: Hidden, context: Context) -> tuple[Array, Array]:
        k = self.heads(self.k_proj(x))
        v = k if self.values_are_keys else self.heads(self.v_proj(x))
        return self.prepared(k, self.k_norm, context), rms_normalised(v, self.epsilon)
