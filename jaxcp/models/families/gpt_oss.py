"""gpt-oss (arXiv 2508.10925): attention with sinks, short windows in every second layer, and MoE with biases."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from jaxcp.models.architecture import Fused, TensorNames, Theta
from jaxcp.models.context import Hidden
from jaxcp.models.families.common import Alternating, LocalExperts
from jaxcp.models.layers.basic import Init, param
from jaxcp.models.layers.moe import ByExpert, Experts, Moe, MoeConfig, SoftmaxRouter
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.visibility import LayerKind

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class _BiasedRouter(SoftmaxRouter):
    def __init__(self, init: Init, width: int, config: MoeConfig) -> None:
        super().__init__(init, width, config)
        self.bias = param(jnp.zeros(config.num_experts, jnp.float32), None)

    def logits(self, x: Hidden) -> ByExpert:
        return super().logits(x) + self.bias[...]


class _ClampedExperts(Experts):
    """SwiGLU with a steeper sigmoid, with both inputs clamped, and with 1 added to the linear one."""

    def __init__(self, *sizes: Any, alpha: float, limit: float) -> None:
        super().__init__(*sizes, bias=True)
        self.alpha = alpha
        self.limit = limit

    def gated(self, gate: Array, up: Array) -> Array:
        # At the limit itself the gradient passes whole, as in PyTorch. That of `jnp.clip` would be halved there.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(jnp.abs(up) > self.limit, self.limit * jnp.sign(up), up)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


class GptOss(LocalExperts, Alternating):
    class_in_transformers: ClassVar = "GptOssForCausalLM"
    tensor_names: ClassVar = TensorNames(
        renamed=((r"\.mlp\.gate\.", ".mlp.router."),),
        files_join_experts=True,
        joined_experts=Fused(("gate_proj", "up_proj"), "gate_up_proj", axis=-1, is_interleaved=True),
    )

    model_type: str = "gpt_oss"
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: Theta = 150_000.0
    sliding_window: PositiveInt | None = 128
    attention_bias: bool = True
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        return replace(super().attention_config(kind), has_sinks=True)

    def make_moe(self, init: Init) -> Moe:
        router = _BiasedRouter(init, self.hidden_size, self.moe)
        experts = partial(_ClampedExperts, alpha=self.swiglu_alpha, limit=self.swiglu_limit)
        return Moe(init, self.hidden_size, router, self.activation, experts)

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Where a config names no scaling, transformers takes that of the releases."""
        return keys if keys.get("rope_parameters") or keys.get("rope_scaling") else keys | {"rope_scaling": _YARN}

    def as_exported(self) -> Self:
        """vLLM has no defaults for this family's `beta_fast` and `beta_slow`."""
        return super().as_exported().changed(rope_scaling=self.scaling and self.scaling.with_betas().as_json())

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        return keys | {"rope_scaling": keys["rope_scaling"] or {"rope_type": "default"}}
