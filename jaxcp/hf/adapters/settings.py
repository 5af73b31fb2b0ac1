"""Reads `adapter_config.json`, and answers what PEFT derives from it for a module: its rank, its scale and its role."""

import math
import re
import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, StrictBool

from jaxcp._errors import InputError
from jaxcp._schema import Section, validate
from jaxcp.hf.repository import ADAPTER_CONFIG, Repository
from jaxcp.storage.files import read_json

Value = TypeVar("Value")

MERGE_IN_PEFT = "give the model that PEFT's merge_and_unload makes"

# No logit depends on these keys. The tensors show what `bias` did, PEFT corrects `fan_in_fan_out` to suit each layer,
# and the others are notes or the details of a method that another key turns on.
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "merge_weights", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
)
# The other ways to initialise an adapter, such as PiSSA, take a part out of the base model's weights.
_INITS_THAT_KEEP_THE_BASE = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"


def _checked_pattern(text: str) -> str:
    try:
        re.compile(f"({text})")
    except re.error as error:
        raise ValueError(f"{text!r} must be a regular expression ({error.msg}); correct it.") from None
    return text


Pattern = Annotated[str, AfterValidator(_checked_pattern)]
_as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class AdapterSettings(Section):
    """The keys of PEFT's `LoraConfig` that jaxcp reads. Modules are named as in the model that PEFT adapted."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    rank_pattern: dict[Pattern, PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[Pattern, PositiveFloat] = Field(default_factory=dict)
    use_rslora: StrictBool = False
    use_dora: StrictBool = False
    lora_dropout: NonNegativeFloat = 0
    target_modules: tuple[str, ...] | Pattern | None = None
    exclude_modules: tuple[str, ...] | Pattern = ()
    layers_to_transform: Annotated[tuple[int, ...], _as_list] = ()
    layers_pattern: Annotated[tuple[Pattern, ...], _as_list] = ()
    target_parameters: tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: StrictBool = False

    def rank_of(self, name: str) -> int:
        return _by_pattern(self.rank_pattern, name, self.r)

    def scale_of(self, name: str) -> float:
        """rsLoRA (Kalajdzievski 2023, arXiv 2312.03732) divides by the root of the rank."""
        rank = self.rank_of(name)
        return _by_pattern(self.alpha_pattern, name, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _ends_with(name, self.target_parameters)

    def saves(self, module: str) -> bool:
        """Whether PEFT trains a copy of this module, or of one that holds it, in the place of the base model's."""
        return any(f".{saved}." in f".{module}." for saved in self.modules_to_save)

    def key_that_leaves_out(self, module: str) -> str | None:
        """Names the key for which PEFT gives this module no adapter, if there is one."""
        targets = self.target_modules
        if _selects(self.exclude_modules, module):
            return "exclude_modules"
        if targets is None or targets == "all-linear":  # PEFT then chooses by the model
            return None
        if not _selects(targets, module):
            return "target_modules"
        if isinstance(targets, str) or module in targets or not self.layers_to_transform:
            return None
        lists = "|".join(self.layers_pattern) or r"[^.]*"
        number = re.search(rf"(?:^|\.)(?:{lists})\.(?P<layer>\d+)\.", module)
        return None if number and int(number["layer"]) in self.layers_to_transform else "layers_to_transform"


def _by_pattern(values: dict[str, Value], name: str, default: Value) -> Value:
    """Returns the value of the first pattern that matches the whole name, or all of it after a dot."""
    return next((value for key, value in values.items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def _ends_with(name: str, ends: tuple[str, ...]) -> bool:
    return f".{name}".endswith(tuple(f".{end}" for end in ends))


def _selects(selection: tuple[str, ...] | str, module: str) -> bool:
    return bool(re.fullmatch(selection, module)) if isinstance(selection, str) else _ends_with(module, selection)


def read_settings(repository: Repository) -> AdapterSettings:
    """A key that is not known is refused if it is set, since each variant of LoRA adds one that is off by default."""
    origin = f"{repository.name}: in {ADAPTER_CONFIG}, "
    keys: dict[str, Any] = read_json(repository.folder / ADAPTER_CONFIG)
    keys = {key: value for key, value in keys.items() if value is not None and key not in _WITHOUT_EFFECT}
    if (kind := keys.get("peft_type")) != "LORA":
        raise InputError(f"{origin}peft_type={reprlib.repr(kind)}, but only 'LORA' is read; {MERGE_IN_PEFT}.")
    if (task := keys.pop("task_type", "CAUSAL_LM")) not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise InputError(
            f"{origin}task_type={reprlib.repr(task)}, but jaxcp's models predict the next token; give an adapter "
            "that was trained for 'CAUSAL_LM'."
        )
    if str(init := keys.pop("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"{origin}init_lora_weights={reprlib.repr(init)} changes the base model's weights, which is not "
            f"implemented; {MERGE_IN_PEFT}, or save the adapter with path_initial_model_for_weight_conversion."
        )
    for key in [key for key in keys if key not in AdapterSettings.model_fields]:
        if value := keys.pop(key):
            raise InputError(
                f"{origin}{key}={reprlib.repr(value)} is not implemented, and may change the result; {MERGE_IN_PEFT}."
            )
    return validate(AdapterSettings, keys, origin)
