"""`Architecture` describes a model: its sizes, how to make its layers, and how Hugging Face names its tensors.

Its fields are the keys of a `config.json`, and its methods make the layers of Llama. A family is a subclass that adds
its keys, and overrides what it does differently. Some keys mean the same in every family that has them, such as
`attention_bias` and `layer_types`. The methods here read those with `getattr`, so a family only has to declare them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from flax import nnx
from jax import Array
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxcp._arrays import divisors_of
from jaxcp._errors import InputError
from jaxcp._schema import Section, validate
from jaxcp.models.layers.basic import Init, Mlp, Norm
from jaxcp.models.layers.moe import Moe, MoeConfig, SoftmaxRouter
from jaxcp.models.layers.stack import PRE_NORM, DecoderLayer
from jaxcp.models.mixers.attention import Attention, AttentionConfig
from jaxcp.models.mixers.contract import Mixer, MixerConfig
from jaxcp.models.rope import CosSin, Rope, RopeScaling
from jaxcp.models.visibility import LayerKind, LocalSpan
from jaxcp.ops.activations import Activation

MAX_LAYERS = 1024
MAX_MTP_DEPTH = 8

MtpDepth = Annotated[int, Field(ge=0, le=MAX_MTP_DEPTH)]
Depth = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
Theta = Annotated[float, Field(gt=1)]


class LayerSpec(NamedTuple):
    """What one layer is made of. Layers with equal specs have weights of equal shapes, so they can be stacked."""

    kind: LayerKind
    has_experts: bool = False
    has_rope: bool = True
    variant: str = ""  # any other difference between a family's layers


class Fused(NamedTuple):
    """One tensor in a Hugging Face file that holds the weights of several of our modules, side by side."""

    parts: tuple[str, ...]
    whole: str
    axis: int
    is_interleaved: bool = False  # whether the parts alternate along that axis


class TensorNames(NamedTuple):
    """How a family's Hugging Face files differ from Llama's. `hf.weights` applies it."""

    renamed: tuple[tuple[str, str], ...] = ()  # regular expressions over Llama's names, each with its replacement
    # The files have the second text of each pair where a transformers model in memory has the first.
    only_in_files: tuple[tuple[str, str], ...] = ()
    fused: tuple[Fused, ...] = ()
    across_layers: tuple[Fused, ...] = ()  # one module of each layer, whose weights lie side by side in one tensor
    # One tensor may hold a matrix of all of a layer's experts. It always does in memory, and in some families' files.
    files_join_experts: bool = False
    joined_experts: Fused = Fused(("gate_proj", "up_proj"), "gate_up_proj", axis=-2)  # with -1, they are not transposed
    is_transposed: bool = True  # whether kernels are stored as [outputs, inputs]
    mtp_parts: tuple[tuple[str, str], ...] = ()  # attributes of `MtpModule`, each with its name in the files
    mtp_copies: tuple[str, str] | None = None  # the names under which each MTP module repeats the embedding and head
    mtp_count_key: str | None = None  # the key of `config.json` that counts the stored MTP modules


class Architecture(Section):
    class_in_transformers: ClassVar[str]
    multimodal_type: ClassVar[str | None] = None  # the `model_type` of a model that has this one as its text tower
    tensor_names: ClassVar = TensorNames()
    heads_must_divide_width: ClassVar = False  # transformers demands this of some families, whatever `head_dim` is
    trains_padding: ClassVar = False  # whether looking up `pad_token_id` gives its embedding a gradient
    native_spellings: ClassVar[dict[str, str]] = {}  # maps the family's name for a key to the usual name
    other_spellings: ClassVar[dict[str, str]] = {}  # does the same for names that are read but never written
    unused_keys: ClassVar[tuple[str, ...]] = ()
    # These name the fields that hold a setting which families spell differently. A family may lack the field.
    window_key: ClassVar = "sliding_window"
    activation_key: ClassVar = "hidden_act"
    experts_key: ClassVar = "num_experts"
    top_k_key: ClassVar = "num_experts_per_tok"
    layer_norms: ClassVar = PRE_NORM
    has_qk_norm: ClassVar = False
    norm_offset: ClassVar = 0  # a norm multiplies by this plus its stored weight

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
    mtp_depth: MtpDepth = 0  # the number of multi-token prediction modules; this key is jaxcp's own

    # How the layers are made.

    def make_layer(self, init: Init, spec: LayerSpec) -> DecoderLayer:
        mixer = self.make_mixer(init, spec)
        mlp = self.make_moe(init) if spec.has_experts else self.make_mlp(init, self.mlp_size(spec))
        return DecoderLayer(mixer, mlp, self.layer_norms, self.make_norm)

    def make_mixer(self, init: Init, spec: LayerSpec) -> Mixer:
        return Attention(init, self.attention_of(spec), self.make_norm)

    def make_inputs_of_layers(self) -> nnx.Module | None:
        """Makes a module that turns the tokens and their embeddings into the first entries of `Context.shared`."""
        return None

    def make_mlp(self, init: Init, size: int) -> Mlp:
        return Mlp(init, self.hidden_size, size, self.activation, bias=getattr(self, "mlp_bias", False))

    def make_moe(self, init: Init) -> Moe:
        assert self.moe
        return Moe(init, self.hidden_size, SoftmaxRouter(init, self.hidden_size, self.moe), self.activation)

    def make_norm(self, width: int | None = None) -> Norm:
        return Norm(width or self.hidden_size, self.rms_norm_eps, self.norm_offset)

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        """Describes what all layers of this kind have in common."""
        bias = getattr(self, "attention_bias", False)
        return AttentionConfig(
            kind=kind,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            dim=self.dim,
            value_dim=self.dim,
            window=self.window(kind),
            has_qkv_bias=bias,
            has_out_bias=bias,
            has_qk_norm=self.has_qk_norm,
        )

    def attention_of(self, spec: LayerSpec) -> AttentionConfig:
        return replace(self.attention_config(spec.kind), has_rope=spec.has_rope and self.rotary_dim > 0)

    def mixer_of(self, spec: LayerSpec) -> MixerConfig:
        """Describes the mixer that `make_mixer` makes."""
        return self.attention_of(spec)

    def rope(self, kind: LayerKind) -> Rope:
        return Rope(self.rotary_dim, self.rope_theta, self.scaling, self.max_position_embeddings)

    @property
    def activation(self) -> Activation:
        return getattr(self, self.activation_key, "silu")

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def logit_cap(self) -> float | None:
        return getattr(self, "final_logit_softcapping", None)

    # What each layer holds. The layout and the estimates read these sizes, and never the family's keys.

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return getattr(self, "layer_types", None) or tuple(map(self.default_kind, range(self.num_hidden_layers)))

    def default_kind(self, depth: int) -> LayerKind:
        """The kind of this layer, unless the config lists `layer_types`."""
        return "sliding_attention" if self.window_size else "full_attention"

    def has_experts(self, depth: int) -> bool:
        return False

    def spec_of(self, depth: int, kind: LayerKind) -> LayerSpec:
        return LayerSpec(kind, self.has_experts(depth))

    def mlp_size(self, spec: LayerSpec) -> int:
        """The intermediate size of this layer's dense MLP, or 0 if it has none."""
        return 0 if spec.has_experts else self.intermediate_size

    @property
    def moe(self) -> MoeConfig | None:
        return None

    @property
    def window_size(self) -> int | None:
        """How many tokens a query of a sliding or chunked layer sees at most, counting itself."""
        is_used = getattr(self, "use_sliding_window", True)
        return (getattr(self, self.window_key, None) or None) if is_used else None

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_dim(self) -> int:
        """How many dims of a head RoPE rotates. With 0, the model learns an embedding for each position."""
        return self.dim

    # How the family's files spell the model.

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Rewrites keys of a `config.json` that no field matches. It must leave its own results as they are."""
        return keys

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Undoes `from_hf_keys`."""
        return keys

    def as_exported(self) -> Self:
        """The same model as an export states it. A run's own config stays as it was, since a resume compares it."""
        return self.changed(mtp_depth=0)

    @property
    def unused_tensors(self) -> tuple[str, ...]:
        """The starts of the names of tensors that the files may hold, and that transformers does not read either."""
        return ()

    def mtp_prefix(self, index: int) -> str | None:
        """The prefix of the tensor names of MTP module `index`, from 0, or None if the files have no place for it."""
        return None

    # How `jaxcp verify` makes a smaller model of the family.

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        """The config keys that give the model `count` experts, and send each token to `top_k` of them."""
        return {self.experts_key: count, self.top_k_key: top_k}

    def keys_for_layers(self, layers: Sequence[LayerSpec]) -> dict[str, Any]:
        """The config keys that leave the model only these of its layers."""
        kinds = {"layer_types": [layer.kind for layer in layers]} if hasattr(self, "layer_types") else {}
        return {"num_hidden_layers": len(layers)} | kinds

    # What follows from the above.

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def attention_kinds(self) -> tuple[LayerKind, ...]:
        mixers = map(self.mixer_of, dict.fromkeys(self.trained_layers))
        return tuple(dict.fromkeys(mixer.kind for mixer in mixers if isinstance(mixer, AttentionConfig)))

    @property
    def has_latent(self) -> bool:
        """Whether a ring can send a latent in place of K and V."""
        return any(self.attention_config(kind).latent_width for kind in self.attention_kinds)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(self.spec_of(depth, kind) for depth, kind in enumerate(self.kinds))

    @property
    def mtp_layer(self) -> LayerSpec:
        """An MTP module's layer is like the model's last one, but it has full attention if any layer does."""
        last = self.layers[-1]
        return last._replace(kind="full_attention") if "full_attention" in self.kinds else last

    @property
    def trained_layers(self) -> tuple[LayerSpec, ...]:
        return self.layers + (self.mtp_layer,) * self.mtp_depth

    @property
    def mixers(self) -> Counter[MixerConfig]:
        """How many of the trained layers have each mixer."""
        return Counter(map(self.mixer_of, self.trained_layers))

    @property
    def expert_layers(self) -> int:
        return sum(layer.has_experts for layer in self.trained_layers)

    @property
    def recurrent_layers(self) -> int:
        return sum(count for mixer, count in self.mixers.items() if mixer.is_recurrent)

    @property
    def scaling(self) -> RopeScaling | None:
        if self.rope_scaling is None or self.rope_scaling.rope_type == "default":
            return None
        return self.rope_scaling.completed(self.max_position_embeddings, self.max_position_embeddings)

    def window(self, kind: LayerKind) -> tuple[int, int] | None:
        """The `local_window_size` of this kind of layer. A chunked layer sees only a part of that window."""
        is_local = kind in ("sliding_attention", "chunked_attention")
        return (self.window_size - 1, 0) if self.window_size and is_local else None

    @property
    def has_chunks(self) -> bool:
        return "chunked_attention" in self.kinds

    @property
    def local_span(self) -> LocalSpan | None:
        is_used = any(map(self.window, self.kinds))
        return LocalSpan(self.window_size, self.has_chunks) if self.window_size and is_used else None

    @property
    def fixed_rope_length(self) -> float:
        """Up to this length, RoPE's angles do not depend on how long a document is."""
        return self.rope("full_attention").fixed_length

    def cos_sin(self, positions: Array, lengths: Array | None = None) -> dict[LayerKind, CosSin]:
        """Computes RoPE's tables once, for all layers of each kind. `lengths` are those of the tokens' documents."""
        return {kind: self.rope(kind).cos_sin(positions, lengths) for kind in self.attention_kinds if self.rotary_dim}

    def as_json(self) -> dict[str, Any]:
        """Writes even the keys that could be derived, so that every version of transformers reads the same model."""
        derived = self._derived()
        keys = self.model_dump(mode="json", exclude=set(self.unused_keys))
        return {key: derived.get(key, value) for key, value in keys.items()}

    def _derived(self) -> dict[str, object]:
        return {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.dim,
            "rope_scaling": self.scaling and self.scaling.as_json(),
            "layer_types": list(self.kinds),
        }

    def changed(self, **keys: Any) -> Self:
        return validate(type(self), self.as_json() | keys)

    def is_past_its_context(self, length: int) -> bool:
        """Returns whether RoPE would turn further than the model has learned. A dynamic scaling has no limit."""
        is_dynamic = self.scaling is not None and self.scaling.rope_type == "dynamic"
        return bool(self.rotary_dim) and length > self.max_position_embeddings and not is_dynamic

    def check_length(self, length: int, name: str) -> None:
        if not self.rotary_dim and length > self.max_position_embeddings:
            raise InputError(
                f"{name}={length} is past the {self.max_position_embeddings} positions that this {self.model_type} has "
                "embeddings for; use at most that many."
            )

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        heads = self.num_attention_heads
        if heads % self.kv_heads:
            divisors = divisors_of(heads)
            raise ValueError(
                f"num_key_value_heads={self.kv_heads} does not divide num_attention_heads={heads}; "
                f"use one of {divisors}."
            )
        if self.hidden_size % heads and (not (self.head_dim or self.has_latent) or self.heads_must_divide_width):
            remedy = "change one of them" if self.heads_must_divide_width else "set head_dim"
            raise ValueError(f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; {remedy}.")
        if self.rotary_dim == self.dim and self.dim % 2:
            raise ValueError(f"head_dim={self.dim} is odd, but RoPE rotates pairs; set head_dim={self.dim + 1}.")
        if len(self.kinds) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.kinds)} entries, but num_hidden_layers={self.num_hidden_layers}; "
                "give one for each layer."
            )
        if "sliding_attention" in self.kinds and self.window_size is None:
            raise ValueError(
                "some layers are sliding_attention, but there is no window; set sliding_window, and for Qwen "
                "use_sliding_window too."
            )
        if self.expert_layers and self.moe and self.moe.top_k > self.moe.num_experts:
            raise ValueError(
                f"each token chooses {self.moe.top_k} experts of {self.moe.num_experts}; let it choose fewer."
            )
        if self.scaling and self.scaling.rope_type == "longrope":
            pairs = self.rope("full_attention").dim // 2
            for key in ("short_factor", "long_factor"):
                if (count := len(getattr(self.scaling, key))) != pairs:
                    raise ValueError(
                        f"rope_scaling.{key} has {count} entries, but RoPE rotates {pairs} pairs; give that many."
                    )
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ValueError(f"pad_token_id={self.pad_token_id} is outside vocab_size={self.vocab_size}; correct it.")
        return self
