"""Converts a `config.json` to an `Architecture`, and back."""

import reprlib
import warnings
from typing import Any

from jaxcp._errors import InputError
from jaxcp.hf.quantization import check_quantization, modelopt_quantization
from jaxcp.hf.repository import GENERATION_CONFIG, Repository
from jaxcp.models.architecture import Architecture
from jaxcp.models.families import TEXT_TOWERS
from jaxcp.models.parsing import family_of, in_usual_spelling, parse_architecture
from jaxcp.storage.files import read_json

HfConfig = dict[str, Any]

# These keys change the mathematics. Each maps to the value at which it has no effect, and null has none either.
_NOT_IMPLEMENTED: HfConfig = {
    "attention_dropout": 0,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "router_jitter_noise": 0,
    "dual_chunk_attention_config": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
}
# Only some families define these keys. For the other families, libraries disagree on whether they take effect.
_FAMILY_SPECIFIC = {
    "sliding_window": None,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "query_pre_attn_scalar": None,
    "rope_local_base_freq": None,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
}
_OUTDATED_BY_EXPORT = (
    "quantization_config",
    "rope_parameters",
    "original_max_position_embeddings",
    "auto_map",
    "_name_or_path",
)


def read_config(repository: Repository) -> HfConfig:
    if found := repository.fetch(["config.json"]):
        return modelopt_quantization(repository) | read_json(found[0])
    is_run = (repository.folder / "checkpoints").is_dir()
    remedy = "it is a run, so `jaxcp export` it first" if is_run else "give a folder that save_pretrained wrote"
    raise InputError(f"{repository.name!r} has no config.json; {remedy}.")


def read_generation_config(repository: Repository) -> HfConfig:
    if found := repository.fetch([GENERATION_CONFIG]):
        return read_json(found[0])
    return read_generation_config(repository.base) if repository.base else {}


def text_config(config: HfConfig) -> HfConfig:
    """Returns the config of the text tower for a multimodal model, and any other config as it is."""
    tower = TEXT_TOWERS.get(str(config.get("model_type")))
    if tower is None or not isinstance(text := config.get("text_config") or {}, dict):
        return config
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
    return {"model_type": tower} | text | {key: config[key] for key in shared if config.get(key) is not None}


def architecture_of(config: HfConfig, origin: str) -> Architecture:
    """Refuses keys whose effect is not implemented, and ignores keys that transformers does not read either."""
    config = text_config(config)
    family = family_of(config.get("model_type"), origin)
    check_quantization(config, origin)
    config = in_usual_spelling(config, family, origin)
    keys = family.model_fields.keys()
    architecture = parse_architecture({key: config[key] for key in config.keys() & {*keys, "rope_parameters"}}, origin)

    foreign = {key: value for key, value in _FAMILY_SPECIFIC.items() if key not in keys}
    implied: HfConfig = {"layer_types": list(architecture.kinds)} if "layer_types" not in keys else {}
    if architecture.scaling and (original := architecture.scaling.original_max_position_embeddings):
        implied["original_max_position_embeddings"] = original
    for key, harmless in (_NOT_IMPLEMENTED | foreign | implied).items():
        if config.get(key) not in (None, harmless):
            raise InputError(
                f"{origin}: {key}={reprlib.repr(config[key])} changes the mathematics and is not implemented for "
                f"{architecture.model_type}; use a model without it, or take it out of a copy's config.json."
            )
    if config.get("auto_map"):
        warnings.warn(
            f"{origin}: auto_map names code of its own, which is not run; it is read as a plain "
            f"{architecture.model_type}, as transformers reads it without trust_remote_code.",
            stacklevel=2,
        )
    return architecture


def config_of(architecture: Architecture, original: HfConfig, dtype: str) -> HfConfig:
    """Returns the `original` config, updated with the architecture's keys.

    It uses the spelling of transformers 4, which transformers 5 reads too, unless the family has only the newer one.
    """
    outdated = {*_OUTDATED_BY_EXPORT, *architecture.other_spellings, *architecture.native_spellings.values()}
    kept = {key: value for key, value in text_config(original).items() if key not in outdated}
    stated = {"architectures": [architecture.class_in_transformers], "dtype": dtype, "torch_dtype": dtype}
    # Where a source leaves an id out, transformers has a default, which a null would undo.
    unstated = {"bos_token_id", "eos_token_id"} - kept.keys() if original else ()
    values = {key: value for key, value in architecture.as_json().items() if value is not None or key not in unstated}
    spelling = {usual: native for native, usual in architecture.native_spellings.items()}
    written = kept | {spelling.get(key, key): value for key, value in values.items()} | stated
    return architecture.to_hf_keys({key: value for key, value in written.items() if key != "mtp_depth" or value})
