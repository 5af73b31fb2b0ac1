"""The keys that describe a RoPE scaling."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxcp._schema import Section

_LENGTH = "original_max_position_embeddings"
_KEYS = {  # of each type: those that it needs, and those that it may have
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_LENGTH,)),
    "yarn": (
        (),
        ("factor", _LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class RopeScaling(Section):
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    factor: float | None = Field(None, ge=1)
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_the_older_name(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "type" not in values:
            return values
        values = dict(values)
        if values.setdefault("rope_type", older := values.pop("type")) != older:
            raise ValueError(f"rope_scaling has type={older!r} but rope_type={values['rope_type']!r}; keep one.")
        return values

    @model_validator(mode="after")
    def _check_keys_suit_the_type(self) -> Self:
        (needed, allowed), given = _KEYS[self.rope_type], self.as_json()
        if missing := [key for key in needed if key not in given]:
            raise ValueError(f"rope_scaling of type {self.rope_type} needs {' and '.join(missing)}; set it.")
        if idle := [key for key in given if key not in ("rope_type", *needed, *allowed)]:
            raise ValueError(f"rope_scaling.{idle[0]}={given[idle[0]]} has no effect on {self.rope_type}; remove it.")
        if (self.high_freq_factor or 1) <= (self.low_freq_factor or 0):
            raise ValueError(f"rope_scaling.high_freq_factor={self.high_freq_factor} must exceed low_freq_factor.")
        if (self.beta_fast or 32) < (self.beta_slow or 1):
            raise ValueError(f"rope_scaling.beta_fast={self.beta_fast or 32} must not be below beta_slow; raise it.")
        return self

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def completed(self, original_length: int, length: int) -> Self:
        """With what was left out written down, so that it means the same under another maximum length."""
        if self.rope_type not in ("llama3", "yarn"):
            return self
        original = self.original_max_position_embeddings or original_length
        return self.model_copy(update={_LENGTH: original, "factor": self.factor or length / original})
