"""A model's sizes, under the names that Hugging Face's configs use."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from jaxcp._files import own_or_shipped
from jaxcp._schema import Section, read_mapping, validate

LayerKind = Literal["full_attention", "sliding_attention"]


class Architecture(Section):
    model_type: Literal["llama"] = "llama"
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    tie_word_embeddings: bool = False
    initializer_range: PositiveFloat = 0.02
    layer_types: tuple[LayerKind, ...] | None = None
    sliding_window: PositiveInt | None = None  # counts the token itself

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        usual: LayerKind = "sliding_attention" if self.sliding_window else "full_attention"
        return self.layer_types or (usual,) * self.num_hidden_layers

    def window(self, kind: LayerKind) -> tuple[int, int] | None:
        return (self.sliding_window - 1, 0) if self.sliding_window and kind == "sliding_attention" else None

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        heads = self.num_attention_heads
        if heads % self.key_heads:
            divisors = [count for count in range(1, heads + 1) if heads % count == 0]
            raise ValueError(
                f"num_key_value_heads={self.key_heads} does not divide num_attention_heads={heads}; "
                f"use one of {divisors}."
            )
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; set head_dim."
            )
        if self.dim % 2:
            raise ValueError(f"head_dim={self.dim} is odd, but RoPE turns pairs; set head_dim={self.dim + 1}.")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, but num_hidden_layers={self.num_hidden_layers}; "
                "give one for each layer."
            )
        if ("sliding_attention" in self.kinds) != (self.sliding_window is not None):
            raise ValueError(
                f"sliding_window={self.sliding_window} must be set exactly when a layer is sliding_attention; "
                "change it or layer_types."
            )
        return self


def read_architecture(source: str) -> Architecture:
    return validate(Architecture, read_mapping(own_or_shipped(source, "models", "model.source")), f"{source}: ")
