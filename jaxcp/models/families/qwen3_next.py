"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and MoE with a shared expert."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from jaxcp.models.architecture import Fused, LayerSpec, TensorNames
from jaxcp.models.families.common import LlamaLike, PartialRope
from jaxcp.models.families.qwen import QwenMoe
from jaxcp.models.layers.basic import Init, Norm
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.mixers.attention import Attention, AttentionConfig
from jaxcp.models.mixers.contract import Mixer
from jaxcp.models.mixers.deltanet import DeltaNetConfig, GatedDeltaNet
from jaxcp.models.visibility import LayerKind


class QwenHybrid(LlamaLike, PartialRope):
    """The attention, the recurrence and the MTP module that Qwen3-Next and Qwen3.5 have in common."""

    recurrent_block: ClassVar = GatedDeltaNet
    tensor_names: ClassVar = TensorNames(
        renamed=((r"\.self_attn\.(?=in_proj|out_proj|conv1d|A_log|dt_bias|norm)", ".linear_attn."),),
        fused=(Fused(("q_conv", "k_conv", "v_conv"), "conv1d", axis=0),),
        mtp_parts=(
            ("enorm", "pre_fc_norm_embedding"),
            ("hnorm", "pre_fc_norm_hidden"),
            ("eh_proj", "fc"),
            ("layer", "layers.0"),
        ),
    )

    max_position_embeddings: PositiveInt = 32_768
    attention_bias: bool = False
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution uses it too, and takes no other
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    full_attention_interval: PositiveInt = 4
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=1, le=64)

    def make_mixer(self, init: Init, spec: LayerSpec) -> Mixer:
        if isinstance(config := self.mixer_of(spec), DeltaNetConfig):
            return self.recurrent_block(init, self.hidden_size, config, self.rms_norm_eps)
        bias = self.attention_bias
        return Attention(init, config, qkv_bias=bias, out_bias=bias, qk_norm=self.make_norm, is_gated=True)

    def mixer_of(self, spec: LayerSpec) -> AttentionConfig | DeltaNetConfig:
        if spec.kind != "linear_attention":
            return self.attention_of(spec)
        return DeltaNetConfig(
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def make_norm(self, width: int | None = None) -> Norm:
        return Norm(width or self.hidden_size, self.rms_norm_eps, offset=1)

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "linear_attention" if (depth + 1) % self.full_attention_interval else "full_attention"
            for depth in range(self.num_hidden_layers)
        )

    def mtp_prefix(self, index: int) -> str | None:
        return "mtp." if index == 0 else None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_key_heads={self.linear_num_key_heads} does not divide "
                f"linear_num_value_heads={self.linear_num_value_heads}; change either."
            )
        return self


class Qwen3Next(QwenHybrid, QwenMoe):
    class_in_transformers: ClassVar = "Qwen3NextForCausalLM"

    model_type: str = "qwen3_next"
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True

    @property
    def moe(self) -> MoeConfig:
        return super().moe._replace(shared_intermediate_size=self.shared_expert_intermediate_size)
