"""SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a sliding window."""

from typing import ClassVar

from pydantic import PositiveInt

from jaxcp.models.architecture import Theta
from jaxcp.models.families.common import SomeWithoutRope
from jaxcp.models.families.llama import Llama
from jaxcp.models.visibility import AttentionKind, LayerKind


class SmolLm3(Llama, SomeWithoutRope):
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

    @property
    def window_size(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if self.window_size and not has_rope else "full_attention"
            for has_rope in self.uses_rope
        )
