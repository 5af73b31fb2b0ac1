"""The text tower of Ministral 3: Mistral with YaRN, and with queries that grow past the original length."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxcp.models.families.mistral import Mistral
from jaxcp.models.mixers.attention import AttentionConfig, Temperature
from jaxcp.models.visibility import LayerKind

_BETA = "llama_4_scaling_beta"
_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384, _BETA: 0.1},
    **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}


class Ministral3(Mistral):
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
        keys = (
            dict(keys) if keys.get("rope_parameters") or keys.get("rope_scaling") else keys | {"rope_parameters": _ROPE}
        )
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
