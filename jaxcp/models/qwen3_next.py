"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and experts."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from jaxcp.models.architecture import ATTENTION, Architecture, DeltaSizes, ExpertSizes, LayerKind, Traits


class Qwen3Next(Architecture):
    class_in_transformers: ClassVar = "Qwen3NextForCausalLM"

    model_type: str = "qwen3_next"
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32_768
    hidden_act: Literal["silu", "swish"] = "silu"  # of the convolution too
    attention_bias: bool = False
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    full_attention_interval: PositiveInt = 4
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=1, le=64)
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = ()
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    router_aux_loss_coef: NonNegativeFloat = 0.001

    @property
    def traits(self) -> Traits:
        biased = ATTENTION * self.attention_bias
        return Traits(self.hidden_act, biased, has_qk_norm=True, has_attention_gate=True, norm_offset=1)

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "linear_attention" if (depth + 1) % self.full_attention_interval else "full_attention"
            for depth in range(self.num_hidden_layers)
        )

    @property
    def rotary_dim(self) -> int:
        return int(self.dim * self.partial_rotary_factor)

    @property
    def delta(self) -> DeltaSizes:
        heads = self.linear_num_value_heads, self.linear_num_key_heads
        return DeltaSizes(*heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)

    @property
    def experts(self) -> ExpertSizes:
        return ExpertSizes(
            total=self.num_experts,
            active=self.num_experts_per_tok,
            units=self.moe_intermediate_size,
            shared_units=self.shared_expert_intermediate_size,
            normalises=self.norm_topk_prob,
            gates_shared=True,
            balancing=self.router_aux_loss_coef,
        )

    def has_experts(self, depth: int) -> bool:
        is_sparse = (depth + 1) % self.decoder_sparse_step == 0 and depth not in (self.mlp_only_layers or ())
        return is_sparse and self.num_experts > 0

    @model_validator(mode="after")
    def _check_heads_and_experts(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_key_heads={self.linear_num_key_heads} does not divide "
                f"linear_num_value_heads={self.linear_num_value_heads}; change either."
            )
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok={self.num_experts_per_tok} exceeds num_experts; lower it.")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} of head_dim={self.dim} is {self.rotary_dim}, but "
                "RoPE turns pairs; change either."
            )
        return self
