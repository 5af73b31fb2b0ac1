"""The `objective` section of a run's config. GRPO's keys have the meanings and the defaults of TRL's `GRPOConfig`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from jaxcp._schema import Section

_FOR_ALL = {"name", "beta"}  # the other keys are GRPO's
_FROM_TRL = {"reward_funcs": "rewards", "num_generations": "samples", "max_completion_length": "max_new_tokens"}


class ObjectiveConfig(Section):
    name: Literal["next_token", "dpo", "grpo"] = "next_token"
    beta: NonNegativeFloat = 0.1  # under GRPO the default is 0

    rewards: Annotated[
        tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = ()
    reward_weights: tuple[float, ...] | None = None
    samples: int = Field(8, ge=2, le=2**16)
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
    def _default_beta(cls, values: Any) -> Any:
        return {"beta": 0.0} | values if isinstance(values, dict) and values.get("name") == "grpo" else values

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
            if key not in _FOR_ALL and not self.is_grpo and (value := getattr(self, key)) != field.default:
                shown = list(value) if isinstance(value, tuple) else value
                raise ValueError(f"objective.{key}={shown} has no effect without objective.name=grpo; remove it.")
        if self.name == "next_token" and self.beta != type(self).model_fields["beta"].default:
            raise ValueError(f"objective.beta={self.beta} has no effect without objective.name=dpo or grpo; remove it.")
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
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(
                f"objective.reward_weights={list(self.reward_weights)} must have one weight for each of the "
                f"{len(self.rewards)} in objective.rewards; correct it, or remove it."
            )
        return self

    @property
    def is_grpo(self) -> bool:
        return self.name == "grpo"

    @property
    def uses_reference(self) -> bool:
        return self.name != "next_token" and self.beta > 0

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
        return self.is_grpo

    @property
    def reason_to_sample(self) -> str:
        """The setting for which the run samples its answers, as the user wrote it."""
        return "objective.name=grpo"

    def tokens_of_group(self, prompt: int) -> int:
        """Returns the most tokens of the tree of one prompt's samples. Each branch repeats the prompt's last token."""
        return prompt - 1 + self.samples * (1 + self.max_new_tokens)

    def as_settings(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of this section. Only a run of GRPO stores GRPO's keys."""
        values = self.model_dump(mode="json", include=None if self.is_grpo else _FOR_ALL)
        return {f"objective.{key}": value for key, value in values.items()}
