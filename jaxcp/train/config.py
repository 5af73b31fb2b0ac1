"""A run's settings, which come from a YAML file and then from `key=value` overrides."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError, model_validator

from jaxcp._errors import InputError
from jaxcp._schema import Section, parse_mapping, parse_yaml, read_yaml_text, validate
from jaxcp.data.config import DataConfig
from jaxcp.distributed.launch import DistributedConfig
from jaxcp.kernels.cards import AMPERE, Device, nvidia_capability
from jaxcp.models.architecture import MtpDepth
from jaxcp.models.context_extension import ModelConfig
from jaxcp.models.execution import Execution, TrainOptions
from jaxcp.models.lora import ContinuedLora, LoraConfig
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.parallel.config import ParallelConfig
from jaxcp.runs.config import HISTORY, CheckpointConfig, fault_of_run_url
from jaxcp.storage.files import absolute, is_url, location, reaching, users_or_shipped
from jaxcp.storage.signed import is_signed

_MAX_STEPS = 2**31 - 1  # the optimizer counts in int32
# In these sections, an override of one key of a pair replaces the other key too.
_ALTERNATIVES = {"train": ("steps", "epochs"), "optimizer": ("warmup_steps", "warmup_ratio")}
# At the usual rate, a trained model gets worse on its own samples. GRPO's rate is TRL's default. Distillation's is
# higher, since a teacher's gradients are less noisy than a reward's.
RATES_ON_OWN_SAMPLES = {"grpo": 1e-6, "distill": 1e-5}
RATES_ON_OWN_SAMPLES_UNDER_LORA = {"grpo": 1e-5, "distill": 1e-4}

# The parts of a run that only a program can supply.
FromPython = Literal["objective", "optimizer", "records"]


class TrainedModel(ModelConfig):
    mtp_depth: MtpDepth | None = None


class TrainConfig(TrainOptions):
    steps: int | None = Field(None, ge=1, le=_MAX_STEPS)
    epochs: PositiveFloat | None = None
    stop_after: PositiveInt | None = None
    skip_bad_steps: int = Field(0, ge=0, le=_MAX_STEPS)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    microbatches: PositiveInt | None = None
    offload_optimizer: bool = False
    mtp_weight: NonNegativeFloat | None = None
    expert_balancing: NonNegativeFloat | None = None
    compile_cache: str | None = Field("auto", min_length=1)

    @model_validator(mode="after")
    def _check_stop(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("train.steps is missing and has no default; set it, or set train.epochs.")
        if self.steps and self.epochs:
            raise ValueError(f"train.steps={self.steps} and train.epochs={self.epochs:g} are both set; keep one.")
        if self.stop_after is not None and self.stop_after > self.last_step:
            raise ValueError(f"train.stop_after={self.stop_after} is past train.steps={self.steps}; lower it.")
        return self

    @property
    def last_step(self) -> int:
        """Until `with_steps` has turned epochs into steps, this is only an upper bound."""
        return self.steps or _MAX_STEPS


class OptimizerConfig(Section):
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    learning_rate: NonNegativeFloat = 3e-4
    warmup_steps: int = Field(0, ge=0, le=_MAX_STEPS)
    warmup_ratio: float | None = Field(None, ge=0, le=1)
    decay: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    decay_ratio: float = Field(0.2, gt=0, le=1)
    final_ratio: float = Field(0.1, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-8
    momentum: float = Field(0.95, ge=0, lt=1)

    @model_validator(mode="after")
    def _refuse_what_has_no_effect(self) -> Self:
        idle = {
            "name=adamw": ["momentum"],
            "name=sgd": ["beta1", "beta2", "epsilon", "momentum"],
            "decay=constant": ["final_ratio", "decay_ratio"],
            "decay=cosine": ["decay_ratio"],
            "decay=linear": ["decay_ratio"],
        }
        if self.warmup_steps and self.warmup_ratio is not None:
            raise ValueError("optimizer.warmup_steps and optimizer.warmup_ratio both give the warm-up; keep one.")
        for choice in (f"name={self.name}", f"decay={self.decay}"):
            for key in idle.get(choice, []):
                if (value := getattr(self, key)) != type(self).model_fields[key].default:
                    raise ValueError(f"optimizer.{key}={value} has no effect with optimizer.{choice}; remove it.")
        return self


class WatchConfig(Section):
    tensorboard: bool = True
    wandb: str | None = Field(None, min_length=1)
    profile: tuple[PositiveInt, PositiveInt] | None = None
    peak_tflops: PositiveFloat | None = None
    stall_seconds: PositiveFloat | None = 1800


class Config(Section):
    output_dir: str = Field(min_length=1)
    seed: int = Field(0, ge=0, lt=2**31)
    model: TrainedModel
    data: DataConfig = DataConfig()
    parallel: ParallelConfig = ParallelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    lora: LoraConfig | None = None
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    distributed: DistributedConfig = DistributedConfig()
    watch: WatchConfig = WatchConfig()
    from_python: tuple[FromPython, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _fill_bare_sections(cls, values: dict[str, Any]) -> dict[str, Any]:
        """YAML reads a heading whose keys are all commented out as null."""
        sections = cls.model_fields.keys() - {"output_dir", "seed", "lora", "from_python"}
        return _with_defaults_of_sampling(values | {name: {} for name in sections if values.get(name) is None})

    @model_validator(mode="after")
    def _check_output_dir(self) -> Self:
        if fault := fault_of_run_url(self.output_dir):
            raise ValueError(f"output_dir={self.output_dir!r} {fault}")
        return self

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if self.watch.profile and not self.watch.profile[0] <= self.watch.profile[1] <= self.train.last_step:
            raise ValueError(
                f"watch.profile={list(self.watch.profile)} must be a first and a last step, up to train.steps="
                f"{self.train.last_step}; try [2, 3]."
            )
        if self.train.offload_optimizer and self.optimizer.name == "sgd":
            raise ValueError("train.offload_optimizer=true has no effect, since sgd keeps no moments; remove it.")
        if self.checkpoint.keep_best > 1 and self.data.held_out is None:
            raise ValueError(
                f"checkpoint.keep_best={self.checkpoint.keep_best} has no effect without data.held_out, whose loss "
                "ranks the checkpoints; set that, or remove it."
            )
        return self

    @model_validator(mode="after")
    def _refuse_what_prompts_have_no_use_for(self) -> Self:
        if not self.objective.samples_answers:
            return self
        reason = self.objective.reason_to_sample
        if self.data.long_documents in ("split", "truncate"):
            raise ValueError(
                f"data.long_documents={self.data.long_documents} would cut prompts, which {reason} never does; "
                "remove it, or set it to drop."
            )
        if not self.data.document_mask:
            raise ValueError(f"{reason} needs each sample to see only itself; set data.document_mask=true.")
        if self.data.packing != "best_fit":
            raise ValueError(f"data.packing={self.data.packing} has no effect with {reason}; remove it.")
        for reading in (*self.data.training.values(), self.data.held_out):
            if reading and reading.column:
                raise ValueError(
                    f"column={reading.column!r} names a text to train on, but with {reason} the model writes that; "
                    "name the prompt's column in prompt_column."
                )
        return self

    @property
    def execution(self) -> Execution:
        return Execution.of(self.train, self.parallel)

    def flat(self) -> dict[str, Any]:
        """Returns the settings as JSON values, under dotted keys such as `train.steps`."""
        whole = self.model_dump(mode="json")
        sections = {name: whole.pop(name) for name in list(whole) if isinstance(whole[name], dict)}
        return whole | {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}


def _with_defaults_of_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Sets the keys of other sections that have another default in a run that samples its answers."""
    try:
        objective = ObjectiveConfig.model_validate(values["objective"])
    except ValidationError:  # the section's own validation reports it
        return values
    optimizer = values["optimizer"]
    data = values["data"]
    if not (isinstance(optimizer, dict) and isinstance(data, dict)):
        return values
    if not objective.samples_answers:
        if data.get("batch_size") == "auto":
            raise ValueError("data.batch_size=auto is only for a run that samples its answers; give a number of rows.")
        return values
    rates = RATES_ON_OWN_SAMPLES if values.get("lora") is None else RATES_ON_OWN_SAMPLES_UNDER_LORA
    optimizer = {"learning_rate": rates[objective.name]} | optimizer
    if objective.samples > 1 and data.get("share_prefixes", "auto") == "auto":
        data = data | {"share_prefixes": True}
    return values | {"optimizer": optimizer, "data": data}


def load_config(file: str, overrides: Sequence[str] = ()) -> Config:
    path = location(file) if is_url(file) else users_or_shipped(file, "configs", "--config")
    text = read_yaml_text(path)
    values = parse_mapping(text, path)
    with reaching(path):
        # The config that a run wrote stands for the run beside it, even after their folder was moved or copied.
        if is_signed(text) and path.name.startswith("config.") and (path.parent / HISTORY).exists():
            values["output_dir"] = absolute(str(path.parent))
    is_bare = values.get("lora", {}) is None and not re.search(r"^lora: +null\b", text, re.MULTILINE)
    if is_bare and not any(override.startswith("lora") for override in overrides):
        raise InputError(f"{file!r} has `lora:` with no keys; write `lora: {{}}` for LoRA's defaults, or remove it.")
    return _overridden(values, overrides)


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    values = config.model_dump(exclude_unset=True)
    if isinstance(config.lora, ContinuedLora):  # a dump holds only the keys that a user writes
        values["lora"] = config.lora
    return _overridden(values, overrides)


def with_steps(config: Config, rows: int, start: tuple[int, int]) -> Config:
    """Turns `train.epochs` into `train.steps`, for data of this many rows, or of this many prompts to answer.

    `start` is the step after which the run took up this data, and the number of its rows that were done by then.
    """
    if config.train.epochs is None:
        return config
    steps_before, rows_done = start
    objective = config.objective
    rows_at_once = objective.prompts_per_round if objective.samples_answers else config.data.batch_size
    steps = (
        math.ceil(round(max(config.train.epochs * rows - rows_done, 0) / rows_at_once, 6)) * objective.steps_per_round
    )
    return with_overrides(config, [f"train.steps={max(steps_before + steps, 1)}"])


def dtype_for(device: Device) -> str:
    """Returns bfloat16, except on a CPU and on NVIDIA's cards before Ampere, which have no fast products in it."""
    capability = nvidia_capability(device)
    is_before_ampere = capability is not None and capability < AMPERE
    return "float32" if device.platform == "cpu" or is_before_ampere else "bfloat16"


def with_dtype_for(config: Config, device: Device) -> Config:
    """Turns `train.dtype=auto` into the type for this device. A config that names a type is returned as it is."""
    return with_dtype(config, dtype_for(device)) if config.train.dtype == "auto" else config


def with_dtype(config: Config, dtype: str) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"dtype": dtype})})


def _overridden(values: Any, overrides: Sequence[str]) -> Config:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise InputError(f"{override!r} is not an override; write key=value, as in train.steps=100.")
        if not text.strip():
            raise InputError(f"{override!r} has no value; give one, or write {key}=null to unset it.")
        value = parse_yaml(text, f"the value of {key!r}")
        if text.count("#") > str(value).count("#"):
            raise InputError(f"in {override!r}, YAML takes # to start a comment; put the value in quotes of its own.")
        for name in reversed(key.split(".")):
            value = {name: value}
        values = _overlay(values, value)
    return validate(Config, values)


def _overlay(base: Any, change: Any, key: str = "") -> Any:
    if not isinstance(change, dict):
        return change
    if key == "held_out" and isinstance(base, str | list):
        base = {"files": base}
    if key == "teacher" and isinstance(base, str):
        base = {"source": base}
    if isinstance(base, list) and change and all(name.isdecimal() for name in change):
        if beyond := [name for name in change if int(name) >= len(base)]:
            raise InputError(f"{key} has no entry {beyond[0]}; they count from 0, and it has {len(base)}.")
        return [_overlay(each, change.get(str(index), each)) for index, each in enumerate(base)]
    base = base if isinstance(base, dict) else {}
    if any(change.get(name) is not None for name in _ALTERNATIVES.get(key, ())):
        base = {name: value for name, value in base.items() if name not in _ALTERNATIVES[key]}
    return base | {name: _overlay(base.get(name), value, name) for name, value in change.items()}
