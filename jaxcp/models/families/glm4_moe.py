"""GLM-4.5 (arXiv 2508.06471): the MoE and MTP of DeepSeek-V3, with GQA that rotates half of each head."""

from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxcp.models.architecture import LayerSpec
from jaxcp.models.families.common import PartialRope
from jaxcp.models.families.deepseek_v3 import DeepseekMoe
from jaxcp.models.layers.basic import Init
from jaxcp.models.mixers.attention import Attention


class Glm4Moe(DeepseekMoe, PartialRope):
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

    def make_mixer(self, init: Init, spec: LayerSpec) -> Attention:
        qk_norm = self.make_norm if self.use_qk_norm else None
        return Attention(init, self.attention_of(spec), qkv_bias=self.attention_bias, qk_norm=qk_norm)
