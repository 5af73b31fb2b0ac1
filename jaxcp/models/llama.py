"""Llama 2 and 3, and the families that differ from them in little: Mistral, Qwen2 and Qwen3."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from jaxcp.models.architecture import ATTENTION, MLP, QKV, Activation, Architecture, AttentionKind, LayerKind, Traits


class Llama(Architecture):
    class_in_transformers: ClassVar = "LlamaForCausalLM"
    heads_must_divide_width: ClassVar = True

    model_type: str = "llama"
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(self.hidden_act, biased=ATTENTION * self.attention_bias + MLP * self.mlp_bias)


class Mistral(Architecture):
    """One window in every layer, or none."""

    class_in_transformers: ClassVar = "MistralForCausalLM"

    model_type: str = "mistral"
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    hidden_act: Activation = "silu"
    sliding_window: PositiveInt | None = 4096

    @property
    def traits(self) -> Traits:
        return Traits(self.hidden_act)

    @property
    def span(self) -> int | None:
        return self.sliding_window


class Qwen2(Architecture):
    """Biases on q, k and v, and optional windows in the later layers."""

    class_in_transformers: ClassVar = "Qwen2ForCausalLM"

    model_type: str = "qwen2"
    max_position_embeddings: PositiveInt = 32_768
    hidden_act: Activation = "silu"
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # despite its name, the layers before the first window
    layer_types: tuple[AttentionKind, ...] | None = None

    @property
    def traits(self) -> Traits:
        return Traits(self.hidden_act, biased=QKV)

    @property
    def span(self) -> int | None:
        return (self.sliding_window or None) if self.use_sliding_window else None

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if self.span and depth >= self.max_window_layers else "full_attention"
            for depth in range(self.num_hidden_layers)
        )


class Qwen3(Qwen2):
    """QK-norm in place of the biases."""

    class_in_transformers: ClassVar = "Qwen3ForCausalLM"

    model_type: str = "qwen3"
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(self.hidden_act, biased=ATTENTION * self.attention_bias, has_qk_norm=True)
