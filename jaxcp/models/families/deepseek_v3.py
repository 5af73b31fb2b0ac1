"""DeepSeek-V3 (arXiv 2412.19437): MLA, MoE in all but the first few layers, and multi-token prediction."""

import math
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import LayerSpec, TensorNames
from jaxcp.models.families.common import LlamaLike, PartialRope
from jaxcp.models.layers.basic import Init
from jaxcp.models.layers.moe import GroupedRouter, Moe, MoeConfig
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.mla import LatentAttention, MlaConfig
from jaxcp.models.visibility import LayerKind


class DeepseekMoe(LlamaLike):
    """DeepSeek-V3's MoE and MTP modules, which GLM-4.5 has too."""

    other_spellings: ClassVar = {"num_local_experts": "n_routed_experts"}
    experts_key: ClassVar = "n_routed_experts"
    tensor_names: ClassVar = TensorNames(
        renamed=((r"\.shared_expert\.", ".shared_experts."),),
        mtp_parts=(("norm", "shared_head.norm"), ("layer", "")),
        mtp_copies=("embed_tokens.weight", "shared_head.head.weight"),
        mtp_count_key="num_nextn_predict_layers",
    )

    attention_bias: bool = False
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: PositiveInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: PositiveFloat = 2.5

    def make_moe(self, init: Init) -> Moe:
        router = GroupedRouter(init, self.hidden_size, self.moe, self.n_group, self.topk_group)
        return Moe(init, self.hidden_size, router, self.activation)

    @property
    def moe(self) -> MoeConfig:
        sizes = self.moe_intermediate_size, self.moe_intermediate_size * self.n_shared_experts
        scaling = bool(self.norm_topk_prob), self.routed_scaling_factor
        return MoeConfig(self.n_routed_experts, self.num_experts_per_tok, *sizes, *scaling)

    def mtp_prefix(self, index: int) -> str | None:
        return f"model.layers.{self.num_hidden_layers + index}."

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        groups = {"n_group": 2, "topk_group": 1 if 2 * top_k <= count else 2}
        return super().keys_for_experts(count, top_k) | groups

    def has_experts(self, depth: int) -> bool:
        return depth >= self.first_k_dense_replace

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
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


class DeepseekV3(DeepseekMoe):
    class_in_transformers: ClassVar = "DeepseekV3ForCausalLM"

    model_type: str = "deepseek_v3"
    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: int = Field(64, gt=0, multiple_of=2)
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True

    def make_mixer(self, init: Init, spec: LayerSpec) -> LatentAttention:
        return LatentAttention(init, self.attention_config(spec.kind))

    def attention_config(self, kind: LayerKind) -> MlaConfig:
        """DeepSeek's YaRN scales the whole product of q and k, and not only its rotary part."""
        scaling = self.scaling
        sharpening = 1 + 0.1 * (scaling.mscale_all_dim or 0) * math.log(max(scaling.factor or 1, 1)) if scaling else 1
        plain = replace(super().attention_config(kind), value_dim=self.v_head_dim, scale=sharpening**2 * self.dim**-0.5)
        return MlaConfig(
            **vars(plain),
            rank=self.kv_lora_rank,
            rotary_dim=self.qk_rope_head_dim,
            query_rank=self.q_lora_rank,
            is_interleaved=bool(self.rope_interleave),
        )

    @property
    def dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def _derived(self) -> dict[str, object]:
        return super()._derived() | {"head_dim": self.qk_rope_head_dim}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.kv_heads != self.num_attention_heads:
            raise ValueError(
                f"num_key_value_heads={self.kv_heads}, but MLA has a key for each head; use {self.num_attention_heads}."
            )
        if self.head_dim not in (None, self.qk_rope_head_dim):
            raise ValueError(
                f"head_dim={self.head_dim} must equal qk_rope_head_dim={self.qk_rope_head_dim}; remove it."
            )
        return self


class Glm4Moe(DeepseekMoe, PartialRope):
    """GLM-4.5 (arXiv 2508.06471) has the MoE and MTP of DeepSeek-V3, with GQA that rotates half of each head."""

    class_in_transformers: ClassVar = "Glm4MoeForCausalLM"

    model_type: str = "glm4_moe"
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: float = Field(0.5, gt=0, le=1)
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = 128
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        return replace(super().attention_config(kind), has_out_bias=False, has_qk_norm=self.use_qk_norm)
