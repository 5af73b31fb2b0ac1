"""Qwen3-MoE (arXiv 2505.09388): Qwen3's attention, and MoE with no shared expert."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from jaxcp.models.families.qwen import QwenMoe


class Qwen3Moe(QwenMoe):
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

    @property
    def window_size(self) -> int | None:
        """Unlike in Qwen3, a window applies to every layer."""
        return (self.sliding_window or None) if self.use_sliding_window else None
