"""Qwen2 (arXiv 2407.10671) and Qwen3 (arXiv 2505.09388), and the keys that Qwen's MoE families share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from jaxcp.models.architecture import LayerSpec
from jaxcp.models.families.common import AttentionBias, LlamaLike, RouterLoss
from jaxcp.models.layers.basic import Init
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.mixers.attention import Attention
from jaxcp.models.mixers.contract import Mixer
from jaxcp.models.visibility import AttentionKind, LayerKind


class Qwen2(LlamaLike):
    """Llama with biases on q, k and v, and with optional sliding windows in the later layers."""

    class_in_transformers: ClassVar = "Qwen2ForCausalLM"

    model_type: str = "qwen2"
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    # This many layers at the start have full attention, and the later ones a window.
    max_window_layers: NonNegativeInt = 28
    layer_types: tuple[AttentionKind, ...] | None = None

    def make_mixer(self, init: Init, spec: LayerSpec) -> Mixer:
        return Attention(init, self.attention_of(spec), qkv_bias=True)

    @property
    def window_size(self) -> int | None:
        return (self.sliding_window or None) if self.use_sliding_window else None

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if self.window_size and depth >= self.max_window_layers else "full_attention"
            for depth in range(self.num_hidden_layers)
        )


class Qwen3(AttentionBias, Qwen2):
    """Qwen2 with a norm on each head of q and k, in place of the biases."""

    class_in_transformers: ClassVar = "Qwen3ForCausalLM"
    has_qk_norm: ClassVar = True

    model_type: str = "qwen3"
    head_dim: PositiveInt | None = 128


class QwenMoe(AttentionBias, LlamaLike, RouterLoss):
    """The base of Qwen's MoE families, which have experts in every `decoder_sparse_step`-th layer."""

    max_position_embeddings: PositiveInt = 32_768
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = ()
    moe_intermediate_size: PositiveInt
    num_experts: NonNegativeInt
    num_experts_per_tok: PositiveInt
    norm_topk_prob: bool

    @property
    def moe(self) -> MoeConfig:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoeConfig(*sizes, 0, normalises=self.norm_topk_prob, balancing=self.router_aux_loss_coef)

    def has_experts(self, depth: int) -> bool:
        is_sparse = (depth + 1) % self.decoder_sparse_step == 0 and depth not in (self.mlp_only_layers or ())
        return is_sparse and self.num_experts > 0

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        return {"num_experts": count, "num_experts_per_tok": top_k}

    def keys_for_layers(self, layers: Sequence[LayerSpec]) -> dict[str, Any]:
        dense = [depth for depth, layer in enumerate(layers) if not layer.has_experts]
        return super().keys_for_layers(layers) | {"mlp_only_layers": dense, "decoder_sparse_step": 1}
