"""Reads a model's config keys, as transformers 4 or 5 spells them, into its family's `Architecture`."""

import difflib
import re
import reprlib
import warnings
from typing import Any

from jaxcp._errors import InputError
from jaxcp._schema import read_mapping, validate
from jaxcp.models.architecture import Architecture
from jaxcp.models.families import FAMILIES, TEXT_TOWERS
from jaxcp.storage.files import users_or_shipped

_KINDS = {"full_attention", "sliding_attention"}


def family_of(model_type: Any, origin: str) -> type[Architecture]:
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    nearest = difflib.get_close_matches(str(model_type)[:100].lower(), FAMILIES, cutoff=0.5)
    hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
    raise InputError(
        f"{origin}: model_type={reprlib.repr(model_type)} is not implemented.{hint} Use one of {', '.join(FAMILIES)}, "
        f"or a folder of {', '.join(TEXT_TOWERS)} for its text tower."
    )


def parse_architecture(values: dict[str, Any], origin: str) -> Architecture:
    family = family_of(values.get("model_type", "llama"), origin)
    usual = _with_flat_rope(in_usual_spelling(values, family, origin), family, origin)
    try:
        return validate(family, usual, f"{origin}: ")
    except InputError as error:
        written = {usual: native for native, usual in family.native_spellings.items() if native in values}
        raise InputError(re.sub(r"\w+(?==)", lambda key: written.get(key[0], key[0]), str(error))) from None


def in_usual_spelling(values: dict[str, Any], family: type[Architecture], origin: str) -> dict[str, Any]:
    try:
        values = dict(family.from_hf_keys(values))
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None
    for native, usual in (family.native_spellings | family.other_spellings).items():
        if (value := values.pop(native, None)) is not None and values.setdefault(usual, value) != value:
            raise InputError(f"{origin}: {native}={value} and {usual}={values[usual]} mean the same; keep one.")
    return values


def is_file_of_sizes(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))


def read_architecture(source: str) -> Architecture:
    return parse_architecture(read_mapping(users_or_shipped(source, "models", "model.source")), source)


def _with_flat_rope(values: dict[str, Any], family: type[Architecture], origin: str) -> dict[str, Any]:
    """Version 5's `rope_parameters` becomes version 4's `rope_theta`, `rope_scaling` and `rope_local_base_freq`."""
    values = dict(values)
    if has_two_ropes := "rope_local_base_freq" in family.model_fields:
        _refuse_disputed_spellings(values, origin)
    parameters = values.pop("rope_parameters", None)
    if not values.get("rope_scaling"):
        values.pop("rope_scaling", None)
    elif parameters is None:
        parameters = values.pop("rope_scaling")  # it may hold a theta too
    if not parameters:
        return values

    spelled = {}
    if "partial_rotary_factor" in family.model_fields and isinstance(parameters, dict):
        parameters = dict(parameters)
        # transformers 5 also writes a default at the top level, but uses the value in `rope_parameters`.
        if (factor := parameters.pop("partial_rotary_factor", None)) is not None:
            values["partial_rotary_factor"] = factor
    if has_two_ropes and isinstance(parameters, dict) and parameters.keys() & _KINDS:
        spelled["rope_local_base_freq"], local_scaling = _split(parameters.get("sliding_attention"), origin)
        if local_scaling:
            raise InputError(
                f"{origin}: rope_parameters.sliding_attention={local_scaling} is not implemented; only the "
                "full layers can be scaled."
            )
        parameters = parameters.get("full_attention")
    spelled["rope_theta"], spelled["rope_scaling"] = _split(parameters, origin)

    for key, value in spelled.items():
        other = _split(values[key], origin)[1] if key == "rope_scaling" and key in values else values.get(key)
        if other is not None and other != value and (value is not None or key == "rope_scaling"):
            raise InputError(
                f"{origin}: {key}={other} disagrees with rope_parameters, which says {value}, so transformers 4 and 5 "
                "would differ; keep one spelling."
            )
    return values | {key: value for key, value in spelled.items() if value is not None}


def _refuse_disputed_spellings(values: dict[str, Any], origin: str) -> None:
    """Where each kind of layer has its own RoPE, transformers 5 passes over these in silence."""
    scaling, parameters = values.get("rope_scaling"), values.get("rope_parameters")
    if isinstance(scaling, dict) and "type" in scaling and "rope_type" not in scaling:
        raise InputError(
            f"{origin}: transformers 4 reads this model's rope_scaling.type, and 5 does not; write rope_type."
        )
    if parameters and isinstance(parameters, dict) and not parameters.keys() & _KINDS:
        raise InputError(f"{origin}: this model's rope_parameters go by layer type; put them under full_attention.")


def _split(parameters: Any, origin: str) -> tuple[Any, dict[str, Any] | None]:
    """The theta, and the scaling if there is one."""
    if not isinstance(parameters or {}, dict):
        raise InputError(f"{origin}: RoPE's settings are {reprlib.repr(parameters)}, but must be keys with values.")
    scaling = dict(parameters or {})
    theta = scaling.pop("rope_theta", None)
    if scaling.get("partial_rotary_factor") == 1:
        del scaling["partial_rotary_factor"]
    if scaling.get("truncate", True) is None:  # as transformers reads it
        scaling["truncate"] = False
    for key in scaling.keys() & {"attn_factor", "finetuned"}:  # of other libraries' YaRN
        warnings.warn(f"{origin}: RoPE's {key}={scaling.pop(key)} is left out, as in transformers.", stacklevel=2)
    if "type" in scaling and scaling.setdefault("rope_type", scaling["type"]) == scaling["type"]:
        del scaling["type"]
    return theta, None if scaling in ({}, {"rope_type": "default"}) else scaling
