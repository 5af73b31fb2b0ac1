"""The text tower of Gemma 4. Its full layers have wider heads than its sliding ones, and rotate only a part of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import Fused, LayerSpec, TensorNames, Theta
from jaxcp.models.families.common import TwoRopes
from jaxcp.models.layers.basic import Activation, Init, Mlp
from jaxcp.models.layers.gemma4 import Gemma4Layer, InputsOfLayers, LayerEmbedding, ScaledRouter
from jaxcp.models.layers.moe import Moe, MoeConfig
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.sharing import REUSES_KV, STORES_KV, SharingAttention
from jaxcp.models.rope import Rope
from jaxcp.models.visibility import LayerKind

_THETA = 1_000_000.0
_OF_FULL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


class Gemma4(TwoRopes):
    class_in_transformers: ClassVar = "Gemma4ForCausalLM"
    multimodal_type: ClassVar = "gemma4"
    tensor_names: ClassVar = TensorNames(
        renamed=(
            (r"\.moe\.gate\.weight", ".router.proj.weight"),
            (r"\.moe\.gate\.norm\.weight", ".router.scale"),
            (r"\.moe\.gate\.", ".router."),
            (r"\.(moe|own_embedding)\.", "."),
            (r"\.for_layers\.", ".per_layer_projection_norm."),
        ),
        across_layers=(
            Fused(("embed_tokens_per_layer",), "model.embed_tokens_per_layer", axis=1),
            Fused(("per_layer_model_projection",), "model.per_layer_model_projection", axis=0),
        ),
        files_join_experts=True,
    )

    model_type: str = "gemma4_text"
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    hidden_activation: Activation = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    attention_bias: bool = False
    sliding_window: PositiveInt | None = 512
    rope_theta: Theta = _THETA
    global_head_dim: int = Field(512, gt=0, multiple_of=2)
    global_rotary_factor: float = Field(0.25, gt=0, le=1)  # transformers keeps it among RoPE's keys
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: PositiveInt = 262_144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def make_layer(self, init: Init, spec: LayerSpec) -> Gemma4Layer:
        width = self.hidden_size
        epsilon = self.rms_norm_eps
        values_are_keys = self.attention_k_eq_v and spec.kind == "full_attention"
        config = self.attention_of(spec)
        attention = SharingAttention(init, config, self.attention_bias, epsilon, spec.variant, values_are_keys)
        mlp = Mlp(init, width, self.mlp_size(spec), self.activation)
        moe = self.moe and Moe(init, width, ScaledRouter(init, width, self.moe, epsilon), self.activation)
        embedding = None
        if size := self.hidden_size_per_layer_input:
            rows = self.vocab_size_per_layer_input
            embedding = LayerEmbedding(init, rows, width, size, self.activation, epsilon, self.pad_token_id)
        return Gemma4Layer(attention, mlp, moe, embedding, self.make_norm)

    def make_inputs_of_layers(self) -> InputsOfLayers | None:
        return InputsOfLayers(self.hidden_size_per_layer_input) if self.hidden_size_per_layer_input else None

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        config = replace(super().attention_config(kind), scale=1.0)
        if kind != "full_attention":
            return config
        kv_heads = (self.attention_k_eq_v and self.num_global_key_value_heads) or self.kv_heads
        return replace(config, kv_heads=kv_heads, dim=self.global_head_dim, value_dim=self.global_head_dim)

    def attention_of(self, spec: LayerSpec) -> AttentionConfig:
        return replace(super().attention_of(spec), computes_kv=spec.variant != REUSES_KV)

    def rope(self, kind: LayerKind) -> Rope:
        rope = super().rope(kind)
        pairs = int(self.global_rotary_factor * self.global_head_dim // 2)
        return rope._replace(dim=self.global_head_dim, turning_pairs=pairs) if kind == "full_attention" else rope

    @property
    def activation(self) -> Activation:
        return self.hidden_activation

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    @property
    def full_every(self) -> int:
        return 6

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        """transformers makes the last layer a full one, whatever the config says."""
        return (*super().kinds[:-1], "full_attention")

    @property
    def moe(self) -> MoeConfig | None:
        if not (self.enable_moe_block and self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            return None
        return MoeConfig(
            self.num_experts, self.top_k_experts, self.moe_intermediate_size, 0, normalises=True, balancing=0.0
        )

    def spec_of(self, depth: int, kind: LayerKind) -> LayerSpec:
        """The last layers reuse the K and V of the last layer of their kind that has its own."""
        first_reuser = self.num_hidden_layers - self.num_kv_shared_layers
        is_source = kind in self.kinds[first_reuser:] and kind not in self.kinds[depth + 1 : first_reuser]
        variant = REUSES_KV if depth >= first_reuser else STORES_KV if is_source else ""
        return LayerSpec(kind, self.moe is not None, variant=variant)

    def mlp_size(self, spec: LayerSpec) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and spec.variant == REUSES_KV else 1)

    def keys_for_experts(self, count: int, top_k: int) -> dict[str, int]:
        return {"num_experts": count, "top_k_experts": top_k}

    def keys_for_layers(self, layers: Sequence[LayerSpec]) -> dict[str, Any]:
        return super().keys_for_layers(layers) | {"num_kv_shared_layers": sum(x.variant == REUSES_KV for x in layers)}

    @property
    def unused_tensors(self) -> tuple[str, ...]:
        reusing = (depth for depth, layer in enumerate(self.layers) if layer.variant == REUSES_KV)
        return tuple(f"model.layers.{depth}.self_attn.{letter}_" for depth in reusing for letter in "kv")

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        keys = dict(keys)
        if keys.get("rope_theta", _THETA) != _THETA and not keys.keys() & {"rope_parameters", "rope_local_base_freq"}:
            raise ValueError(
                f"transformers ignores rope_theta={keys['rope_theta']} for Gemma 4; give each type of layer its own "
                "under rope_parameters."
            )
        if keys.get("use_bidirectional_attention") == "vision":  # it changes nothing for text
            del keys["use_bidirectional_attention"]
        if "per_layer_config" in keys:
            keys |= _sizes_of_full_layers(keys.pop("per_layer_config") or {}, keys)
        ropes = keys.get("rope_parameters")
        if isinstance(ropes, dict) and isinstance(full := ropes.get("full_attention"), dict):
            if full.get("rope_type") != "proportional":
                return {"global_rotary_factor": 1.0} | keys
            full = full | {"rope_type": "linear" if "factor" in full else "default"}
            keys["global_rotary_factor"] = full.pop("partial_rotary_factor", 1.0)
            keys["rope_parameters"] = ropes | {"full_attention": full}
        return keys

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        keys = {key: value for key, value in keys.items() if key not in ("global_rotary_factor", "per_layer_config")}
        proportional = {"rope_type": "proportional", "partial_rotary_factor": self.global_rotary_factor}
        return self.with_rope_by_kind(keys, **proportional if self.global_rotary_factor < 1 else {})

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.enable_moe_block and self.moe is None:
            raise ValueError(
                "enable_moe_block=true needs num_experts, top_k_experts and moe_intermediate_size; set them."
            )
        if set(self.kinds[: max(self.num_hidden_layers - self.num_kv_shared_layers, 0)]) != set(self.kinds):
            raise ValueError(
                f"num_kv_shared_layers={self.num_kv_shared_layers} leaves a kind of layer with none that computes "
                "K and V; lower it."
            )
        if self.num_attention_heads % (kv_heads := self.attention_config("full_attention").kv_heads):
            raise ValueError(f"num_global_key_value_heads={kv_heads} does not divide num_attention_heads; change it.")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError(
                f"vocab_size_per_layer_input={self.vocab_size_per_layer_input} leaves some of the {self.vocab_size} "
                "tokens with no embedding; raise it."
            )
        if self.scaling and self.scaling.rope_type != "linear" and self.global_rotary_factor < 1:
            raise ValueError(
                f"transformers has no {self.scaling.rope_type} scaling of Gemma 4's proportional RoPE; use linear."
            )
        return self


def _sizes_of_full_layers(by_layer: Any, keys: dict[str, Any]) -> dict[str, Any]:
    """Reads a `per_layer_config`, which transformers 5 writes in place of the keys of `_OF_FULL_LAYERS`."""
    own: Any = next(iter(by_layer.values()), {}) if isinstance(by_layer, dict) else None
    kinds = keys["layer_types"] if isinstance(keys.get("layer_types"), list) else ()
    full = [depth for depth, kind in enumerate(kinds) if kind == "full_attention"]
    if (
        not isinstance(own, dict)
        or own.keys() - _OF_FULL_LAYERS.keys()
        or (own and {int(depth): each for depth, each in by_layer.items()} != dict.fromkeys(full, own))
        or ("num_key_value_heads" in own and not keys.get("attention_k_eq_v"))
    ):
        raise ValueError(
            "per_layer_config is implemented only where it gives all full layers the same head_dim, and with "
            "attention_k_eq_v the same num_key_value_heads; use a model of that kind."
        )
    return {"global_head_dim": keys.get("head_dim", 256)} | {_OF_FULL_LAYERS[key]: size for key, size in own.items()}
