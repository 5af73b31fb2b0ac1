"""Groups of config keys that several families have, with what follows from them. A family inherits those it needs."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from jaxcp.models.architecture import Architecture, LayerSpec, Theta
from jaxcp.models.layers.basic import Activation, Init
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.mixers.attention import Attention
from jaxcp.models.mixers.contract import Mixer
from jaxcp.models.rope import Rope
from jaxcp.models.visibility import AttentionKind, LayerKind


class LlamaLike(Architecture):
    """The config names the activation `hidden_act`."""

    hidden_act: Activation = "silu"

    @property
    def activation(self) -> Activation:
        return self.hidden_act


class AttentionBias(Architecture):
    """`attention_bias` gives a bias to all four projections of attention."""

    has_qk_norm: ClassVar = False  # whether each head of q and of k has a norm

    attention_bias: bool = False

    def make_mixer(self, init: Init, spec: LayerSpec) -> Mixer:
        bias = self.attention_bias
        qk_norm = self.make_norm if self.has_qk_norm else None
        return Attention(init, self.attention_of(spec), qkv_bias=bias, out_bias=bias, qk_norm=qk_norm)


class PartialRope(Architecture):
    """RoPE rotates only the first dims of each head."""

    partial_rotary_factor: float = Field(1.0, gt=0, le=1)

    @property
    def rotary_dim(self) -> int:
        return int(self.dim * self.partial_rotary_factor)

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} of head_dim={self.dim} is {self.rotary_dim}, but "
                "RoPE rotates pairs; change either."
            )
        return self


class SomeWithoutRope(Architecture):
    """Some layers have no positional embedding (NoPE). Despite its name, `no_rope_layers` has a 1 for the others."""

    no_rope_layers: tuple[Literal[0, 1, "0", "1"], ...] | None = None
    no_rope_layer_interval: PositiveInt = 4

    @property
    def uses_rope(self) -> tuple[bool, ...]:
        every_few = ((depth + 1) % self.no_rope_layer_interval for depth in range(self.num_hidden_layers))
        flags = tuple(bool(int(flag)) for flag in self.no_rope_layers or every_few)
        if len(flags) < self.num_hidden_layers:
            raise ValueError(
                f"no_rope_layers has {len(flags)} entries, but num_hidden_layers={self.num_hidden_layers}; give one "
                "for each layer."
            )
        return flags[: self.num_hidden_layers]

    def spec_of(self, depth: int, kind: LayerKind) -> LayerSpec:
        return super().spec_of(depth, kind)._replace(has_rope=self.uses_rope[depth])

    def keys_for_layers(self, layers: Sequence[LayerSpec]) -> dict[str, Any]:
        return super().keys_for_layers(layers) | {"no_rope_layers": [int(layer.has_rope) for layer in layers]}

    def _derived(self) -> dict[str, object]:
        return super()._derived() | {"no_rope_layers": list(map(int, self.uses_rope))}


class Alternating(Architecture):
    """Every `full_every`-th layer has full attention, and the others have a sliding window."""

    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[AttentionKind, ...] | None = None

    @property
    def full_every(self) -> int:
        return 2

    @property
    def window_size(self) -> int | None:
        return self.sliding_window

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if (depth + 1) % self.full_every else "full_attention"
            for depth in range(self.num_hidden_layers)
        )


class TwoRopes(Alternating):
    """The sliding layers have a RoPE of their own, which is never scaled."""

    rope_local_base_freq: Theta = 10_000.0

    def rope(self, kind: LayerKind) -> Rope:
        return Rope(self.dim, self.rope_local_base_freq) if kind == "sliding_attention" else super().rope(kind)

    def with_rope_by_kind(self, keys: dict[str, Any], **of_full_layers: Any) -> dict[str, Any]:
        """Replaces the flat keys of both RoPEs with the `rope_parameters` of transformers 5."""
        plain = {"rope_type": "default"}
        flat = "rope_theta", "rope_scaling", "rope_local_base_freq"
        parameters = {
            "full_attention": (keys["rope_scaling"] or plain) | {"rope_theta": self.rope_theta} | of_full_layers,
            "sliding_attention": plain | {"rope_theta": self.rope_local_base_freq},
        }
        return {key: value for key, value in keys.items() if key not in flat} | {"rope_parameters": parameters}

    @model_validator(mode="after")
    def _refuse_what_versions_dispute(self) -> Self:
        if self.rope_scaling and self.rope_scaling.truncate is False:
            raise ValueError(
                f"rope_scaling.truncate=false is read for {self.model_type} by transformers 4 but not by 5, so the "
                "model would mean two things; remove it."
            )
        return self


class RouterLoss(Architecture):
    """transformers has a load-balancing loss for the family, which it applies only with `output_router_logits`."""

    router_aux_loss_coef: NonNegativeFloat = 0.001
    output_router_logits: bool | None = False

    @property
    def asks_for_router_loss(self) -> bool:
        return bool(self.output_router_logits)


class LocalExperts(RouterLoss):
    """MoE with Mixtral's keys. Each expert has the model's `intermediate_size`."""

    other_spellings: ClassVar = {"num_experts": "num_local_experts"}

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    @property
    def moe(self) -> MoeConfig:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoeConfig(*sizes, 0, normalises=True, balancing=self.router_aux_loss_coef)

    def has_experts(self, depth: int) -> bool:
        return True

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        return {"num_local_experts": count, "num_experts_per_tok": top_k}
