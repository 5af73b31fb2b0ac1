"""Phi-3 and Phi-4 (arXiv 2404.14219, arXiv 2412.08905): Mistral with fused tensors, and with LongRoPE or no scaling."""

from typing import Any, ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from jaxcp.models.architecture import Fused, TensorNames
from jaxcp.models.families.common import PartialRope
from jaxcp.models.families.mistral import Mistral
from jaxcp.models.rope import RopeScaling


class Phi3(Mistral, PartialRope):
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
