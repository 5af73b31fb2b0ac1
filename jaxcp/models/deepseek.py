"""DeepSeek-V3: latent attention, and experts in all but the first few layers."""

import math
from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import Activation, Architecture, ExpertSizes, LatentSizes, Traits


class DeepseekV3(Architecture):
    class_in_transformers: ClassVar = "DeepseekV3ForCausalLM"
    other_spellings: ClassVar = {"num_local_experts": "n_routed_experts"}

    model_type: str = "deepseek_v3"
    max_position_embeddings: PositiveInt = 4096
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: int = Field(64, gt=0, multiple_of=2)
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: PositiveInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def traits(self) -> Traits:
        """Its YaRN sharpens the whole product, and not only the rotary part."""
        scaling = self.scaling
        sharpening = 1 + 0.1 * (scaling.mscale_all_dim or 0) * math.log(max(scaling.factor or 1, 1)) if scaling else 1
        biased = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") * self.attention_bias
        return Traits(self.hidden_act, biased, attention_scale=sharpening**2 * self.dim**-0.5)

    @property
    def dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def value_dim(self) -> int:
        return self.v_head_dim

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def latent(self) -> LatentSizes:
        return LatentSizes(self.kv_lora_rank, self.qk_rope_head_dim, self.q_lora_rank, bool(self.rope_interleave))

    @property
    def experts(self) -> ExpertSizes:
        return ExpertSizes(
            total=self.n_routed_experts,
            active=self.num_experts_per_tok,
            units=self.moe_intermediate_size,
            shared_units=self.moe_intermediate_size * self.n_shared_experts,
            normalises=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            groups=(self.n_group, self.topk_group),
        )

    def has_experts(self, depth: int) -> bool:
        return depth >= self.first_k_dense_replace

    def _derived(self) -> dict[str, object]:
        return super()._derived() | {"head_dim": self.qk_rope_head_dim}

    @model_validator(mode="after")
    def _check_heads_and_groups(self) -> Self:
        if self.key_heads != self.num_attention_heads:
            raise ValueError(
                f"num_key_value_heads={self.key_heads}, but latent attention has a key for each head; "
                f"use {self.num_attention_heads}."
            )
        if self.head_dim not in (None, self.qk_rope_head_dim):
            raise ValueError(
                f"head_dim={self.head_dim} must equal qk_rope_head_dim={self.qk_rope_head_dim}; remove it."
            )
        size, left_over = divmod(self.n_routed_experts, self.n_group)
        if left_over or size < 2:
            raise ValueError(
                f"n_group={self.n_group} must divide n_routed_experts={self.n_routed_experts} into groups of 2 or "
                "more; change either."
            )
        if not self.num_experts_per_tok / size <= self.topk_group <= self.n_group:
            raise ValueError(
                f"topk_group={self.topk_group} must be at most n_group={self.n_group}, and its groups of {size} must "
                f"hold num_experts_per_tok={self.num_experts_per_tok}; change one of them."
            )
        return self
