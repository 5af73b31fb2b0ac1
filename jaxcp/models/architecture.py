"""What every family's description has, under the names and defaults of Hugging Face's configs."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxcp._arrays import divisors_of
from jaxcp._schema import Section
from jaxcp.models.rope import Rope
from jaxcp.models.rope_scaling import RopeScaling

MAX_LAYERS = 1024

LayerKind = Literal["full_attention", "sliding_attention"]
Depth = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
Theta = Annotated[float, Field(gt=1)]
Activation = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"]

ACTIVATIONS: dict[Activation, Callable] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Traits(NamedTuple):
    """How a family departs from Llama."""

    activation: Activation = "silu"
    biased: tuple[str, ...] = ()  # the projections that have a bias
    has_qk_norm: bool = False
    has_output_norms: bool = False  # after attention and the MLP, as well as before them
    norm_offset: int = 0  # a norm multiplies by this plus its weight
    embedding_scale: float = 1
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None


class Architecture(Section):
    """A family is a subclass, with the keys that transformers reads for it."""

    class_in_transformers: ClassVar[str]
    heads_must_divide_width: ClassVar = False  # transformers insists for some families, whatever `head_dim` is

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Depth
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    rope_theta: Theta = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    initializer_range: PositiveFloat = 0.02
    pad_token_id: int | None = None  # looking it up gives its embedding no gradient
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return ("sliding_attention" if self.span else "full_attention",) * self.num_hidden_layers

    @property
    def span(self) -> int | None:
        """How many tokens a sliding layer sees, counting the token itself."""
        return None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def scaling(self) -> RopeScaling | None:
        if self.rope_scaling is None or self.rope_scaling.rope_type == "default":
            return None
        return self.rope_scaling.completed(self.max_position_embeddings, self.max_position_embeddings)

    def window(self, kind: LayerKind) -> tuple[int, int] | None:
        return (self.span - 1, 0) if self.span and kind == "sliding_attention" else None

    def rope(self, kind: LayerKind) -> Rope:
        return Rope(self.dim, self.rope_theta, self.scaling)

    def as_json(self) -> dict[str, Any]:
        """With nothing left to be derived, so that every version of transformers reads the same."""
        derived = {
            "num_key_value_heads": self.key_heads,
            "head_dim": self.dim,
            "rope_scaling": self.scaling and self.scaling.as_json(),
            "layer_types": list(self.kinds),
        }
        return {key: derived.get(key, value) for key, value in self.model_dump(mode="json").items()}

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        heads = self.num_attention_heads
        if heads % self.key_heads:
            divisors = divisors_of(heads)
            raise ValueError(
                f"num_key_value_heads={self.key_heads} does not divide num_attention_heads={heads}; "
                f"use one of {divisors}."
            )
        if self.hidden_size % heads and (self.head_dim is None or self.heads_must_divide_width):
            remedy = "change one of them" if self.heads_must_divide_width else "set head_dim"
            raise ValueError(f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; {remedy}.")
        if self.dim % 2:
            raise ValueError(f"head_dim={self.dim} is odd, but RoPE turns pairs; set head_dim={self.dim + 1}.")
        if len(self.kinds) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.kinds)} entries, but num_hidden_layers={self.num_hidden_layers}; "
                "give one for each layer."
            )
        if "sliding_attention" in self.kinds and self.span is None:
            raise ValueError(
                "some layers are sliding_attention, but there is no window; set sliding_window, and for Qwen "
                "use_sliding_window too."
            )
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ValueError(f"pad_token_id={self.pad_token_id} is outside vocab_size={self.vocab_size}; correct it.")
        return self


QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
