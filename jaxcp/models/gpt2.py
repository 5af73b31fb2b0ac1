"""GPT-2: learned positions in place of RoPE, layer norms, biases, and an MLP with no gate."""

from typing import Any, ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import ATTENTION, MLP, Activation, Architecture, Depth, Traits


class Gpt2(Architecture):
    class_in_transformers: ClassVar = "GPT2LMHeadModel"
    heads_must_divide_width: ClassVar = True
    own_spellings: ClassVar = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "rms_norm_eps",
    }
    unused_keys: ClassVar = ("rope_scaling", "rope_theta", "num_key_value_heads", "head_dim")

    model_type: str = "gpt2"
    vocab_size: PositiveInt = 50_257
    hidden_size: PositiveInt = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 1024
    rms_norm_eps: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    activation_function: Activation = "gelu_new"
    scale_attn_weights: bool = True

    @property
    def traits(self) -> Traits:
        return Traits(
            self.activation_function,
            ATTENTION + MLP,
            has_mlp_gate=False,
            has_layer_norms=True,
            trains_padding=True,
            attention_scale=None if self.scale_attn_weights else 1,
        )

    @property
    def rotary_dim(self) -> int:
        return 0

    @model_validator(mode="before")
    @classmethod
    def _widen_four_times_by_default(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("intermediate_size") is not None:
            return keys
        width = str(keys.get("hidden_size", cls.model_fields["hidden_size"].default))
        return keys | {"intermediate_size": 4 * max(int(width) if width.isdecimal() else 1, 1)}  # else it is refused

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key in self.unused_keys:
            if key in self.model_fields_set and getattr(self, key) is not None:
                raise ValueError(
                    f"{key} has no effect on GPT-2, which has learned positions and plain heads; remove it."
                )
        return self
