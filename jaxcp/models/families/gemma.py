"""Gemma 1, 2 and 3 (arXiv 2403.08295, arXiv 2408.00118, arXiv 2503.19786).

All three scale their embeddings up by the root of the width, and their norms multiply by one plus the stored weight.
"""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt, field_validator

from jaxcp.models.architecture import Depth, LayerSpec, Theta
from jaxcp.models.families.common import Alternating, AttentionBias, LlamaLike, TwoRopes
from jaxcp.models.layers.basic import Activation, Init, Norm
from jaxcp.models.layers.stack import DecoderLayer, SandwichLayer
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.visibility import LayerKind


class _Gemmas(AttentionBias):
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0

    def make_norm(self, width: int | None = None) -> Norm:
        return Norm(width or self.hidden_size, self.rms_norm_eps, offset=1)

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5


class Gemma(_Gemmas, LlamaLike):
    class_in_transformers: ClassVar = "GemmaForCausalLM"

    model_type: str = "gemma"
    hidden_act: Activation = "gelu_pytorch_tanh"

    @field_validator("hidden_act")
    @classmethod
    def _mend_the_first_releases(cls, name: Activation) -> Activation:
        """The first releases say `gelu` but mean its approximation, and transformers reads them that way."""
        return "gelu_pytorch_tanh" if name == "gelu" else name


class _Alternating(_Gemmas, Alternating):
    """Gemma 2 and 3 have a sliding window in at least every second layer, and full attention in every few."""

    heads_must_divide_width: ClassVar = True

    num_key_value_heads: PositiveInt | None = 4
    hidden_activation: Activation = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveInt = 256
    final_logit_softcapping: PositiveFloat | None = None

    def make_layer(self, init: Init, spec: LayerSpec) -> DecoderLayer:
        return SandwichLayer(self.make_mixer(init, spec), self.make_mlp(init), self.make_norm)

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        return replace(super().attention_config(kind), scale=self.query_pre_attn_scalar**-0.5)

    @property
    def activation(self) -> Activation:
        return self.hidden_activation

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping


class Gemma2(_Alternating):
    """It puts a soft cap on attention's logits, and another on the final logits."""

    class_in_transformers: ClassVar = "Gemma2ForCausalLM"

    model_type: str = "gemma2"
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        return replace(super().attention_config(kind), soft_cap=self.attn_logit_softcapping)


class Gemma3(_Alternating, TwoRopes):
    """It has a norm on each head of q and k."""

    class_in_transformers: ClassVar = "Gemma3ForCausalLM"
    multimodal_type: ClassVar = "gemma3"
    has_qk_norm: ClassVar = True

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

    @property
    def full_every(self) -> int:
        return self.sliding_window_pattern
