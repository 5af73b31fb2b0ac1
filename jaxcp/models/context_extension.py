"""Gives a model a new RoPE scaling and a longer maximum length."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from jaxcp._errors import InputError
from jaxcp._schema import Section
from jaxcp._terminal import say
from jaxcp.models.architecture import Architecture, Theta
from jaxcp.models.rope import RopeScaling


def _checked_step(step: Any) -> Any:
    if step not in (None, "best") and not (str(step).isdecimal() and int(step)):
        raise ValueError(f"step={step!r} must be a step from 1 on, or best for the lowest held-out loss; give one.")
    return step


# It chooses one of a run's checkpoints. None is the newest.
StepChoice = Annotated[PositiveInt | Literal["best"] | None, BeforeValidator(_checked_step)]


class NewRope(RopeScaling):
    """Version 5 of transformers keeps the theta among the scaling's keys."""

    rope_theta: Theta | None = None

    def as_json(self) -> dict[str, Any]:
        """An architecture holds its theta apart from its scaling."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"rope_theta"})


class ModelConfig(Section):
    source: str = Field(min_length=1)
    revision: str | None = Field(None, min_length=1)
    step: StepChoice = None
    rope_scaling: NewRope | None = None
    replace_rope_scaling: bool = False

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_scaling is None and self.replace_rope_scaling:
            raise ValueError("replace_rope_scaling=true has no effect without rope_scaling; set that, or remove it.")
        if (new := self.rope_scaling) and new.rope_type in ("yarn", "longrope") and new.factor is None:
            raise ValueError(
                f"rope_scaling of type {new.rope_type} needs factor, the new length over the original one; set it."
            )
        return self


def rescaled(architecture: Architecture, config: ModelConfig) -> Architecture:
    if (new := config.rope_scaling) is None:
        return architecture
    old, length = architecture.scaling, architecture.max_position_embeddings
    original = length
    if old and old.rope_type != "dynamic":
        original = old.original_max_position_embeddings or round(length / (old.factor or 1))
    scaling = new.completed(original, length)
    changes: dict[str, Any] = {"rope_theta": new.rope_theta or architecture.rope_theta}
    if old is None or old.with_betas().as_json() != scaling.with_betas().as_json():
        if old and not config.replace_rope_scaling:
            raise InputError(
                f"{config.source!r} is scaled already, with {old.as_json()}, and scalings do not stack. To replace it "
                f"with one whose factor counts from {original:,} tokens, set replace_rope_scaling=true beside "
                "rope_scaling."
            )
        reach = round((scaling.original_max_position_embeddings or original) * (scaling.factor or 1))
        longest = original if scaling.rope_type == "dynamic" else reach  # a dynamic scaling starts from that length
        changes |= {"rope_scaling": scaling.as_json(), "max_position_embeddings": longest}
        if architecture.window_size and architecture.window_size < reach and "full_attention" not in architecture.kinds:
            say(
                f"note: each layer of {config.source} attends to at most sliding_window={architecture.window_size:,} "
                "tokens, and a RoPE scaling does not widen that window."
            )
    return architecture.changed(**changes)


def lengthened(architecture: Architecture, length: int) -> Architecture:
    architecture.check_length(length, "data.seq_len")
    longest, scaling = max(length, architecture.max_position_embeddings), architecture.scaling
    if scaling and scaling.rope_type == "dynamic":
        return architecture
    if scaling and scaling.rope_type == "yarn":
        # transformers 4.53 takes YaRN's factor from the two lengths, whatever the config says it is.
        longest = round((scaling.original_max_position_embeddings or longest) * (scaling.factor or 1))
    return architecture.changed(max_position_embeddings=longest)
