"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from jaxcp.models.architecture import Fused, LayerSpec, TensorNames
from jaxcp.models.families.common import LlamaLike, PartialRope, SoftmaxExperts
from jaxcp.models.families.qwen import QwenMoe
from jaxcp.models.layers.basic import Init
from jaxcp.models.mixers.attention import Attention, AttentionConfig
from jaxcp.models.mixers.contract import Mixer
from jaxcp.models.mixers.deltanet import DeltaNetConfig, GatedDeltaNet, UnfusedDeltaNet
from jaxcp.models.visibility import LayerKind


class QwenHybrid(LlamaLike, PartialRope):
    """The attention, the recurrence and the MTP module that Qwen3-Next and Qwen3.5 have in common."""

    recurrent_block: ClassVar = GatedDeltaNet
    norm_offset: ClassVar = 1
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
        return Attention(init, config, self.make_norm)

    def mixer_of(self, spec: LayerSpec) -> AttentionConfig | DeltaNetConfig:
        if spec.kind != "linear_attention":
            return replace(self.attention_of(spec), has_qk_norm=True, is_gated=True)
        return DeltaNetConfig(
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def default_kind(self, depth: int) -> LayerKind:
        return "linear_attention" if (depth + 1) % self.full_attention_interval else "full_attention"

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


class Qwen35(QwenHybrid):
    """The text tower of Qwen3.5 has the mixers of Qwen3-Next, and a dense MLP in each layer."""

    class_in_transformers: ClassVar = "Qwen3_5ForCausalLM"
    multimodal_type: ClassVar = "qwen3_5"
    recurrent_block: ClassVar = UnfusedDeltaNet
    tensor_names: ClassVar = QwenHybrid.tensor_names._replace(
        fused=(*QwenHybrid.tensor_names.fused, Fused(("in_proj_q", "in_proj_k", "in_proj_v"), "in_proj_qkv", axis=0)),
        files_join_experts=True,
        mtp_count_key="mtp_num_hidden_layers",
    )

    model_type: str = "qwen3_5_text"
    num_key_value_heads: PositiveInt | None = 4

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The multimodal RoPE gives each token three positions. Those of text are equal, so it is the plain RoPE."""
        return keys | {
            name: {key: value for key, value in keys[name].items() if not key.startswith("mrope_")}
            for name in ("rope_parameters", "rope_scaling")
            if isinstance(keys.get(name), dict)
        }


class Qwen35Moe(Qwen35, SoftmaxExperts):
    class_in_transformers: ClassVar = "Qwen3_5MoeForCausalLM"
    multimodal_type: ClassVar = "qwen3_5_moe"
    unused_keys: ClassVar = ("intermediate_size",)

    model_type: str = "qwen3_5_moe_text"
    intermediate_size: PositiveInt = 1  # no layer has a dense MLP
    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
