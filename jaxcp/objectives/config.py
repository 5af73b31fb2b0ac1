"""The `objective` section of a run's config. GRPO's keys have the meanings and the defaults of TRL's `GRPOConfig`."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from jaxcp._schema import Section
from jaxcp.models.context_extension import ModelConfig

SAMPLING_KEYS = {"samples", "max_new_tokens", "temperature", "top_k", "top_p"}  # they are arguments of `generate` too
_GRPO_KEYS = {
    *("rewards", "reward_weights", "loss_type", "scale_rewards", "epsilon", "epsilon_high", "num_iterations"),
    *("steps_per_generation", "mask_truncated_completions", "use_bias_correction_kl"),
}
# The keys that each objective reads, and those that distillation reads under `on_policy`.
_KEYS = {
    "next_token": set(),
    "dpo": {"beta"},
    "grpo": {"beta", "prompts_per_step", *SAMPLING_KEYS, *_GRPO_KEYS},
    "distill": {"beta", "teacher", "on_policy", "temperature", "next_token_weight"},
}
_ON_POLICY_KEYS = {"beta", "teacher", "on_policy", "prompts_per_step", *SAMPLING_KEYS}
# A teacher needs no group of answers to compare, so a step has as many answers as GRPO's, each to another prompt.
ON_POLICY_DEFAULTS = {"beta": 1.0, "samples": 1, "prompts_per_step": 64}
_FROM_TRL = {
    "reward_funcs": "rewards",
    "num_generations": "samples",
    "max_completion_length": "max_new_tokens",
    "teacher_model_name_or_path": "teacher",
}


class ObjectiveConfig(Section):
    name: Literal["next_token", "dpo", "grpo", "distill"] = "next_token"
    beta: NonNegativeFloat = 0.1  # that is DPO's default; it is 1 under `on_policy`, and otherwise 0

    teacher: Annotated[
        ModelConfig | None, BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)
    ] = None
    next_token_weight: float = Field(0.0, ge=0, lt=1)
    on_policy: bool = False

    rewards: Annotated[
        tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = ()
    reward_weights: tuple[float, ...] | None = None
    samples: int = Field(8, ge=1, le=2**16)
    prompts_per_step: int = Field(8, ge=1, le=2**20)
    max_new_tokens: PositiveInt = 512
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: float = Field(1.0, gt=0, le=1)
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    epsilon: NonNegativeFloat = 0.2
    epsilon_high: NonNegativeFloat | None = None
    num_iterations: PositiveInt = 1
    steps_per_generation: PositiveInt = 1
    mask_truncated_completions: bool = False
    use_bias_correction_kl: bool = True

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("name") not in ("grpo", "distill"):
            return values
        with suppress(ValidationError):  # the field itself refuses a value that is no truth value
            if TypeAdapter(bool).validate_python(values.get("on_policy", False)):
                return ON_POLICY_DEFAULTS | values
        return {"beta": 0.0} | values

    @model_validator(mode="before")
    @classmethod
    def _refuse_trls_names(cls, values: Any) -> Any:
        """The nearest spelling would be a poor hint, since `num_generations` is close to `num_iterations`."""
        for theirs, ours in _FROM_TRL.items():
            if isinstance(values, dict) and theirs in values:
                raise ValueError(f"objective.{theirs} is a key of TRL, and not of jaxcp; write objective.{ours}.")
        return values

    @model_validator(mode="after")
    def _refuse_what_has_no_effect(self) -> Self:
        for key, field in type(self).model_fields.items():
            if key not in ("name", *self._keys_read) and (value := getattr(self, key)) != field.default:
                shown = list(value) if isinstance(value, tuple) else getattr(value, "source", value)
                shown = str(shown).lower() if isinstance(shown, bool) else shown
                needed = self._needed_by(key)
                raise ValueError(f"objective.{key}={shown} has no effect without {needed}; set that, or remove it.")
        if self.name == "dpo" and not self.beta:
            raise ValueError("objective.beta=0 leaves DPO nothing to learn; give a number above 0, such as 0.1.")
        if not self.use_bias_correction_kl and not self.beta:
            raise ValueError("objective.use_bias_correction_kl=false has no effect with objective.beta=0; remove it.")
        return self

    @model_validator(mode="after")
    def _check_grpo(self) -> Self:
        if self.is_grpo and not self.rewards:
            raise ValueError(
                "objective.rewards is missing, but GRPO needs a reward function; list some as file.py:function or "
                "module:function."
            )
        if self.is_grpo and self.samples == 1:
            raise ValueError("objective.samples=1 leaves GRPO no answers to compare; give at least 2.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(
                f"objective.reward_weights={list(self.reward_weights)} must have one weight for each of the "
                f"{len(self.rewards)} in objective.rewards; correct it, or remove it."
            )
        return self

    @model_validator(mode="after")
    def _check_distillation(self) -> Self:
        if self.is_distill and self.teacher is None:
            raise ValueError(
                "objective.teacher is missing, but distillation needs one; give a hub id, a folder or a run."
            )
        if self.is_distill and self.beta > 1:
            raise ValueError(
                f"objective.beta={self.beta} must be at most 1 for distillation; use 0 for the forward KL, 1 for the "
                "reverse KL, or a number between them for their mixture."
            )
        return self

    @property
    def _keys_read(self) -> set[str]:
        return _ON_POLICY_KEYS if self.is_distill and self.on_policy else _KEYS[self.name]

    def _needed_by(self, key: str) -> str:
        """Names the setting under which the key has an effect."""
        if self.is_distill and key in _KEYS["distill"] | _ON_POLICY_KEYS:
            return f"objective.on_policy={str(not self.on_policy).lower()}"
        return "objective.name=" + " or ".join(name for name, keys in _KEYS.items() if key in keys)

    @property
    def is_distill(self) -> bool:
        return self.name == "distill"

    @property
    def is_grpo(self) -> bool:
        return self.name == "grpo"

    @property
    def uses_reference(self) -> bool:
        return self.name in ("dpo", "grpo") and self.beta > 0

    @property
    def prompts_per_round(self) -> int:
        """A round samples answers once, and then trains on them."""
        return self.prompts_per_step * self.steps_per_generation

    @property
    def steps_per_round(self) -> int:
        return self.steps_per_generation * self.num_iterations

    @property
    def samples_answers(self) -> bool:
        """Whether the records are prompts, to which the run samples the answers that it trains on."""
        return self.is_grpo or self.on_policy

    @property
    def reason_to_sample(self) -> str:
        """The setting for which the run samples its answers, as the user wrote it."""
        return "objective.name=grpo" if self.is_grpo else "objective.on_policy=true"

    def tokens_of_group(self, prompt: int) -> int:
        """Returns the most tokens of the tree of one prompt's samples. Each branch repeats the prompt's last token."""
        return prompt - 1 + self.samples * (1 + self.max_new_tokens)

    def values_read(self) -> dict[str, Any]:
        """Returns the keys that this objective reads, with JSON values."""
        return self.model_dump(mode="json", include={"name", *self._keys_read})

    def as_settings(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of this section. A teacher is known by its weights, and not by its name."""
        values = self.model_dump(mode="json", include={"name", "beta", *self._keys_read} - {"teacher"})
        return {f"objective.{key}": value for key, value in values.items()}
