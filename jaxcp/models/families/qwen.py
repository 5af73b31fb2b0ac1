"""Qwen2 (arXiv 2407.10671) and Qwen3 (arXiv 2505.09388), with a dense MLP or with MoE."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from jaxcp.models.architecture import LayerSpec
from jaxcp.models.families.common import LlamaLike, SoftmaxExperts
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.visibility import AttentionKind, LayerKind


class _LaterWindows(LlamaLike):
    """The later layers may have a sliding window."""

    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    # This many layers at the start have full attention, and the later ones a window.
    max_window_layers: NonNegativeInt = 28
    layer_types: tuple[AttentionKind, ...] | None = None

    def default_kind(self, depth: int) -> LayerKind:
        return "sliding_attention" if self.window_size and depth >= self.max_window_layers else "full_attention"


class Qwen2(_LaterWindows):
    class_in_transformers: ClassVar = "Qwen2ForCausalLM"

    model_type: str = "qwen2"

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        return replace(super().attention_config(kind), has_qkv_bias=True)


class Qwen3(_LaterWindows):
    """Qwen2 with a norm on each head of q and k, in place of the biases."""

    class_in_transformers: ClassVar = "Qwen3ForCausalLM"
    has_qk_norm: ClassVar = True

    model_type: str = "qwen3"
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False


class QwenMoe(LlamaLike, SoftmaxExperts):
    """The base of Qwen's MoE families, which have experts in every `decoder_sparse_step`-th layer."""

    max_position_embeddings: PositiveInt = 32_768
    attention_bias: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = ()
    num_experts: NonNegativeInt

    def has_experts(self, depth: int) -> bool:
        is_sparse = (depth + 1) % self.decoder_sparse_step == 0 and depth not in (self.mlp_only_layers or ())
        return is_sparse and self.num_experts > 0

    def keys_for_layers(self, layers: Sequence[LayerSpec]) -> dict[str, Any]:
        dense = [depth for depth, layer in enumerate(layers) if not layer.has_experts]
        return super().keys_for_layers(layers) | {"mlp_only_layers": dense, "decoder_sparse_step": 1}


class Qwen3Moe(QwenMoe):
    """It has Qwen3's attention, and MoE with no shared expert. Unlike in Qwen3, a window applies to every layer."""

    class_in_transformers: ClassVar = "Qwen3MoeForCausalLM"
    other_spellings: ClassVar = {"num_local_experts": "num_experts"}
    has_qk_norm: ClassVar = True

    model_type: str = "qwen3_moe"
    num_key_value_heads: PositiveInt | None = 4
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = 128
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
