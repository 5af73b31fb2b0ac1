"""Llama 2 and 3 (arXiv 2307.09288, arXiv 2407.21783), and SmolLM3: GQA with RoPE, RMSNorm and a gated MLP."""

from typing import ClassVar

from pydantic import PositiveInt

from jaxcp.models.architecture import Theta
from jaxcp.models.families.common import LlamaLike, SomeWithoutRope
from jaxcp.models.visibility import AttentionKind, LayerKind


class Llama(LlamaLike):
    class_in_transformers: ClassVar = "LlamaForCausalLM"
    heads_must_divide_width: ClassVar = True

    model_type: str = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False


class SmolLm3(Llama, SomeWithoutRope):
    """SmolLM3 is Llama with no RoPE in every fourth layer. Those layers may have a sliding window."""

    class_in_transformers: ClassVar = "SmolLM3ForCausalLM"
    heads_must_divide_width: ClassVar = False

    model_type: str = "smollm3"
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    rope_theta: Theta = 2_000_000.0
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128_004
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: tuple[AttentionKind, ...] | None = None

    def default_kind(self, depth: int) -> LayerKind:
        return "sliding_attention" if self.window_size and not self.uses_rope[depth] else "full_attention"
