"""Olmo 3: norms after each block and none before, a norm over all heads of q and of k, and mostly sliding layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from pydantic import PositiveFloat

from jaxcp.models.architecture import LayerSpec, Theta
from jaxcp.models.context import Context, Hidden
from jaxcp.models.families.common import LlamaLike, TwoRopes
from jaxcp.models.layers.basic import Init, Linear, Norm, fused, param
from jaxcp.models.layers.stack import POST_NORM
from jaxcp.models.mixers.attention import Attention, AttentionConfig
from jaxcp.models.mixers.contract import MixerState

_THETA = 500_000.0


def _mean_square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)


class _NormOverHeads(nnx.Module):
    """`Context.shared` holds the mean square under the norm's `name`, if `x` is only a tile of the heads."""

    def __init__(self, name: str, width: int, epsilon: float) -> None:
        self.name = name
        self.epsilon = epsilon
        self.scale = param(jnp.ones(width, jnp.float32), "features")

    def __call__(self, x: Array, context: Context) -> Array:
        flat = lax.collapse(x, 2)
        mean_square = context.shared[self.name] if context.execution.head_tile else _mean_square(flat)
        mean_square = context.mean_over_features(mean_square)
        return (flat * lax.rsqrt(mean_square + self.epsilon) * self.scale[...]).astype(x.dtype).reshape(x.shape)


class _Attention(Attention):
    def __init__(self, init: Init, config: AttentionConfig, make_norm: Callable[[int], Norm], epsilon: float) -> None:
        super().__init__(init, config, make_norm)
        self.q_norm = nnx.data(_NormOverHeads("q", config.heads * config.dim, epsilon))
        self.k_norm = nnx.data(_NormOverHeads("k", config.kv_heads * config.dim, epsilon))

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        def mean_square_of(projection: Linear) -> Array:
            return context.in_tiles(fused(lambda x: _mean_square(projection(x))), x)

        if context.execution.head_tile:
            context = replace(context, shared={"q": mean_square_of(self.q_proj), "k": mean_square_of(self.k_proj)})
        return super().__call__(x, context)

    def prepared(self, x: Array, norm: Any, context: Context) -> Array:
        return super().prepared(norm(x, context), None, context)


class Olmo3(LlamaLike, TwoRopes):
    class_in_transformers: ClassVar = "Olmo3ForCausalLM"
    layer_norms: ClassVar = POST_NORM
    full_every: ClassVar = 4

    model_type: str = "olmo3"
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: Theta = _THETA
    rope_local_base_freq: Theta = _THETA
    pad_token_id: int | None = 1
    attention_bias: bool = False

    def make_mixer(self, init: Init, spec: LayerSpec) -> Attention:
        return _Attention(init, self.attention_of(spec), self.make_norm, self.rms_norm_eps)

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("rope_theta", _THETA) != _THETA and not keys.keys() & {"rope_parameters", "rope_local_base_freq"}:
            raise ValueError(
                f"transformers 4 gives rope_theta={keys['rope_theta']} to all of Olmo 3's layers, and 5 only to the "
                "full ones; give each type of layer its own under rope_parameters."
            )
        return keys

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        if self.rope_theta == self.rope_local_base_freq == _THETA:
            return {key: value for key, value in keys.items() if key != "rope_local_base_freq"}
        return self.with_rope_by_kind(keys)
