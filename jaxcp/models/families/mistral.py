"""Mistral (arXiv 2310.06825) and its variants: Llama with the same sliding window in every layer, or with none."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import Fused, TensorNames, Theta
from jaxcp.models.families.common import LlamaLike, LocalExperts, PartialRope
from jaxcp.models.mixers.attention import AttentionConfig, Temperature
from jaxcp.models.rope import RopeScaling
from jaxcp.models.visibility import LayerKind


class Mistral(LlamaLike):
    class_in_transformers: ClassVar = "MistralForCausalLM"
    multimodal_type: ClassVar[str | None] = "mistral3"

    model_type: str = "mistral"
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096


class Mixtral(Mistral, LocalExperts):
    """Mixtral (arXiv 2401.04088) is Mistral with MoE in every layer."""

    class_in_transformers: ClassVar = "MixtralForCausalLM"
    multimodal_type: ClassVar = None
    tensor_names: ClassVar = TensorNames(
        only_in_files=(
            (".mlp.", ".block_sparse_moe."),
            (".gate_proj.", ".w1."),
            (".down_proj.", ".w2."),
            (".up_proj.", ".w3."),
        )
    )

    model_type: str = "mixtral"
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: Theta = 1_000_000.0
    sliding_window: PositiveInt | None = None


_BETA = "llama_4_scaling_beta"
_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384, _BETA: 0.1},
    **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}


class Ministral3(Mistral):
    """The text tower of Ministral 3 is Mistral with YaRN, and with queries that grow past the original length."""

    class_in_transformers: ClassVar = "Ministral3ForCausalLM"
    multimodal_type: ClassVar = None  # a `mistral3` names this text tower itself

    model_type: str = "ministral3"
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 11
    sliding_window: PositiveInt | None = None
    llama_4_scaling_beta: NonNegativeFloat  # transformers keeps it among RoPE's keys

    def attention_config(self, kind: LayerKind) -> AttentionConfig:
        temperature = Temperature(self.llama_4_scaling_beta, self._original_length)
        return replace(super().attention_config(kind), temperature=temperature)

    @property
    def _original_length(self) -> int:
        return (self.scaling and self.scaling.original_max_position_embeddings) or 0

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Where a config says nothing of RoPE, transformers takes that of the releases."""
        keys = dict(keys)
        if not (keys.get("rope_parameters") or keys.get("rope_scaling")):
            keys["rope_parameters"] = _ROPE
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := keys.get(name), dict):
                keys[name] = {key: x for key, x in rope.items() if key not in (_BETA, "max_position_embeddings")}
                keys |= {_BETA: rope[_BETA]} if _BETA in rope else {}
        return keys

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        """vLLM reads the growth of the queries from `llama_4_scaling`, and not from RoPE's keys."""
        keys = dict(keys)
        rope = keys.pop("rope_scaling") | {key: keys.pop(key) for key in ("rope_theta", _BETA)}
        growth = {"beta": self.llama_4_scaling_beta, "original_max_position_embeddings": self._original_length}
        return keys | {"rope_parameters": rope, "llama_4_scaling": growth}

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if not self._original_length:
            raise ValueError("ministral3 scales its queries from RoPE's original length on; give it a yarn scaling.")
        return self


class Phi3(Mistral, PartialRope):
    """Phi-3 and Phi-4 (arXiv 2404.14219, 2412.08905) are Mistral with fused tensors, and LongRoPE or no scaling."""

    class_in_transformers: ClassVar = "Phi3ForCausalLM"
    multimodal_type: ClassVar = None
    tensor_names: ClassVar = TensorNames(
        fused=(
            Fused(("q_proj", "k_proj", "v_proj"), "qkv_proj", axis=0),
            Fused(("gate_proj", "up_proj"), "gate_up_proj", axis=0),
        )
    )

    model_type: str = "phi3"
    num_key_value_heads: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 32_000
    sliding_window: PositiveInt | None = None

    @property
    def scaling(self) -> RopeScaling | None:
        lengths = self.original_max_position_embeddings, self.max_position_embeddings
        return super().scaling and self.rope_scaling and self.rope_scaling.completed(*lengths)

    @classmethod
    def from_hf_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The first releases call LongRoPE `su` or `yarn`."""
        return keys | {
            name: rope | {"type": "longrope", "rope_type": "longrope"}
            for name in ("rope_parameters", "rope_scaling")
            if isinstance(rope := keys.get(name), dict) and "long_factor" in rope
        }

    def to_hf_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 takes only the releases' three keys, so the others are left out where they are implied."""
        rope = keys["rope_scaling"]
        factor = self.max_position_embeddings / self.original_max_position_embeddings
        if not rope or rope["factor"] != factor or "attention_factor" in rope:
            return keys
        return keys | {
            "rope_scaling": {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
        }

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if (scaling := self.scaling) and scaling.rope_type != "longrope":
            raise ValueError(f"transformers reads no {scaling.rope_type} scaling for phi3; use longrope.")
        if scaling and scaling.original_max_position_embeddings != self.original_max_position_embeddings:
            raise ValueError(
                f"rope_scaling.original_max_position_embeddings={scaling.original_max_position_embeddings} differs "
                f"from the model's own {self.original_max_position_embeddings}, which takes precedence; give that."
            )
        return self
