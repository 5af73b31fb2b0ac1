"""The text towers of Qwen3.5: the layers of Qwen3-Next, with a dense MLP or with MoE in each."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from jaxcp.models.architecture import Fused
from jaxcp.models.families.common import RouterLoss
from jaxcp.models.families.qwen3_next import QwenHybrid
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.mixers.deltanet import UnfusedDeltaNet


class Qwen35(QwenHybrid):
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


class Qwen35Moe(Qwen35, RouterLoss):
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

    @property
    def moe(self) -> MoeConfig:
        sizes = self.moe_intermediate_size, self.shared_expert_intermediate_size
        choice = self.num_experts, self.num_experts_per_tok
        return MoeConfig(*choice, *sizes, normalises=True, balancing=self.router_aux_loss_coef)

    def has_experts(self, depth: int) -> bool:
        return True

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        return {"num_experts": count, "num_experts_per_tok": top_k}
