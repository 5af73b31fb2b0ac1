"""What every family's description has, under the names and defaults of Hugging Face's configs."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxcp._arrays import divisors_of
from jaxcp._errors import InputError
from jaxcp._schema import Section, validate
from jaxcp.models.rope import Rope
from jaxcp.models.rope_scaling import RopeScaling

MAX_LAYERS = 1024
MAX_PREDICTION_DEPTH = 8

AttentionKind = Literal["full_attention", "sliding_attention"]
LayerKind = Literal[AttentionKind, "linear_attention"]
PredictionDepth = Annotated[int, Field(ge=0, le=MAX_PREDICTION_DEPTH)]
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
    has_attention_gate: bool = False
    has_mlp_gate: bool = True
    has_output_norms: bool = False  # after attention and the MLP, as well as before them
    has_layer_norms: bool = False
    trains_padding: bool = False  # whether looking `pad_token_id` up gives its embedding a gradient
    norm_offset: int = 0  # a norm multiplies by this plus its weight
    embedding_scale: float = 1
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None


class Blocks(NamedTuple):
    """What one layer is made of."""

    kind: LayerKind
    has_experts: bool = False


class LatentSizes(NamedTuple):
    rank: int
    rotary_dim: int
    query_rank: int | None
    turns_neighbours: bool  # RoPE pairs each dim with the next, and not with the one half a head away

    @property
    def width(self) -> int:
        return self.rank + self.rotary_dim


class DeltaSizes(NamedTuple):
    heads: int
    key_heads: int
    dim: int
    value_dim: int
    taps: int


class ExpertSizes(NamedTuple):
    total: int
    active: int
    units: int
    shared_units: int
    normalises: bool  # the chosen experts' shares, to a sum of 1
    scale: float = 1
    gates_shared: bool = False
    groups: tuple[int, int] | None = None  # how many there are, and how many of them a token may use
    balancing: float = 0.001  # the weight of the balancing loss, or the step of the bias


class Architecture(Section):
    """A family is a subclass, with the keys that transformers reads for it."""

    class_in_transformers: ClassVar[str]
    heads_must_divide_width: ClassVar = False  # transformers insists for some families, whatever `head_dim` is
    own_spellings: ClassVar[dict[str, str]] = {}  # from the family's name for a key to the usual one
    other_spellings: ClassVar[dict[str, str]] = {}  # the same, of names that are read and never written
    unused_keys: ClassVar[tuple[str, ...]] = ()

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
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    mtp_depth: PredictionDepth = 0  # jaxcp's own key

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return ("sliding_attention" if self.span else "full_attention",) * self.num_hidden_layers

    @property
    def attention_kinds(self) -> tuple[LayerKind, ...]:
        return tuple(kind for kind in dict.fromkeys(self.kinds) if kind != "linear_attention")

    @property
    def blocks(self) -> tuple[Blocks, ...]:
        return tuple(Blocks(kind, self.has_experts(depth)) for depth, kind in enumerate(self.kinds))

    @property
    def predictor_blocks(self) -> Blocks:
        """The last layer's, with full attention if any layer has that."""
        last = self.blocks[-1]
        return last._replace(kind="full_attention") if "full_attention" in self.kinds else last

    @property
    def trained_blocks(self) -> tuple[Blocks, ...]:
        return self.blocks + (self.predictor_blocks,) * self.mtp_depth

    @property
    def latent(self) -> LatentSizes | None:
        return None

    @property
    def delta(self) -> DeltaSizes | None:
        return None

    @property
    def experts(self) -> ExpertSizes | None:
        return None

    def has_experts(self, depth: int) -> bool:
        return False

    @property
    def expert_layers(self) -> int:
        return sum(blocks.has_experts for blocks in self.trained_blocks)

    @property
    def recurrent_layers(self) -> int:
        return sum(blocks.kind == "linear_attention" for blocks in self.trained_blocks)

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
    def value_dim(self) -> int:
        return self.dim

    @property
    def rotary_dim(self) -> int:
        """With none, positions are learned."""
        return self.dim

    @property
    def scaling(self) -> RopeScaling | None:
        if self.rope_scaling is None or self.rope_scaling.rope_type == "default":
            return None
        return self.rope_scaling.completed(self.max_position_embeddings, self.max_position_embeddings)

    def window(self, kind: LayerKind) -> tuple[int, int] | None:
        return (self.span - 1, 0) if self.span and kind == "sliding_attention" else None

    def rope(self, kind: LayerKind) -> Rope:
        return Rope(self.rotary_dim, self.rope_theta, self.scaling)

    def as_json(self) -> dict[str, Any]:
        """With nothing left to be derived, so that every version of transformers reads the same."""
        derived, keys = self._derived(), self.model_dump(mode="json", exclude=set(self.unused_keys))
        return {key: derived.get(key, value) for key, value in keys.items()}

    def _derived(self) -> dict[str, object]:
        return {
            "num_key_value_heads": self.key_heads,
            "head_dim": self.dim,
            "rope_scaling": self.scaling and self.scaling.as_json(),
            "layer_types": list(self.kinds),
        }

    def changed(self, **keys: Any) -> Self:
        return validate(type(self), self.as_json() | keys)

    def check_length(self, length: int, name: str) -> None:
        if not self.rotary_dim and length > self.max_position_embeddings:
            raise InputError(
                f"{name}={length} is past the {self.max_position_embeddings} positions that this {self.model_type} has "
                "embeddings for; use at most that many."
            )

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        heads = self.num_attention_heads
        if heads % self.key_heads:
            divisors = divisors_of(heads)
            raise ValueError(
                f"num_key_value_heads={self.key_heads} does not divide num_attention_heads={heads}; "
                f"use one of {divisors}."
            )
        if self.hidden_size % heads and (not (self.head_dim or self.latent) or self.heads_must_divide_width):
            remedy = "change one of them" if self.heads_must_divide_width else "set head_dim"
            raise ValueError(f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; {remedy}.")
        if self.rotary_dim == self.dim and self.dim % 2:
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
