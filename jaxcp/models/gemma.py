"""Gemma 1, 2 and 3. Their embeddings are scaled up, and their norms' weights are centred on zero."""

from typing import ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from jaxcp.models.architecture import (
    ATTENTION,
    Activation,
    Architecture,
    AttentionKind,
    Depth,
    LayerKind,
    Theta,
    Traits,
)
from jaxcp.models.rope import Rope


class _Gemmas(Architecture):
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    pad_token_id: int | None = 0

    @property
    def traits(self) -> Traits:
        return Traits(biased=ATTENTION * self.attention_bias, norm_offset=1, embedding_scale=self.hidden_size**0.5)


class Gemma(_Gemmas):
    class_in_transformers: ClassVar = "GemmaForCausalLM"

    model_type: str = "gemma"
    hidden_act: Activation = "gelu_pytorch_tanh"

    @field_validator("hidden_act")
    @classmethod
    def _mend_the_first_releases(cls, name: Activation) -> Activation:
        """They say `gelu` and mean its approximation, as transformers knows."""
        return "gelu_pytorch_tanh" if name == "gelu" else name

    @property
    def traits(self) -> Traits:
        return super().traits._replace(activation=self.hidden_act)


class _Alternating(_Gemmas):
    """Windows in all but every few layers, and norms on both sides of attention and the MLP."""

    heads_must_divide_width: ClassVar = True

    num_key_value_heads: PositiveInt | None = 4
    hidden_activation: Activation = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveInt = 256
    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[AttentionKind, ...] | None = None
    final_logit_softcapping: PositiveFloat | None = None

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            activation=self.hidden_activation,
            has_output_norms=True,
            attention_scale=self.query_pre_attn_scalar**-0.5,
            logit_cap=self.final_logit_softcapping,
        )

    @property
    def span(self) -> int | None:
        return self.sliding_window

    def _full_every(self, period: int) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if (depth + 1) % period else "full_attention" for depth in range(self.num_hidden_layers)
        )


class Gemma2(_Alternating):
    """Soft caps on attention's logits and on the final ones."""

    class_in_transformers: ClassVar = "Gemma2ForCausalLM"

    model_type: str = "gemma2"
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    @property
    def traits(self) -> Traits:
        return super().traits._replace(attention_cap=self.attn_logit_softcapping)

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self._full_every(2)


class Gemma3(_Alternating):
    """QK-norm, and a RoPE of their own for the windowed layers, which is never scaled."""

    class_in_transformers: ClassVar = "Gemma3ForCausalLM"

    model_type: str = "gemma3_text"
    # The multimodal releases leave out every size that equals its default.
    vocab_size: PositiveInt = 262_208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window_pattern: PositiveInt = 6
    rope_theta: Theta = 1_000_000.0
    rope_local_base_freq: Theta = 10_000.0

    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_qk_norm=True)

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self._full_every(self.sliding_window_pattern)

    def rope(self, kind: LayerKind) -> Rope:
        return Rope(self.dim, self.rope_local_base_freq) if kind == "sliding_attention" else super().rope(kind)

    @model_validator(mode="after")
    def _refuse_what_versions_dispute(self) -> Self:
        if self.rope_scaling and self.rope_scaling.truncate is False:
            raise ValueError(
                "rope_scaling.truncate=false is read for Gemma 3 by transformers 4 but not by 5, so the model would "
                "mean two things; remove it."
            )
        return self
