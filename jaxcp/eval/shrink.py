"""Shrinks a config until one device can hold it, and keeps all that its layout depends on, for `jaxcp verify`."""

import math

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.layers.stack import find_pattern
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.train.config import Config

MOST_WEIGHTS = 5 * 10**6
MOST_TOKENS_PER_DEVICE = 512  # a few of any kernel's tiles
MOST_VOCABULARY = 1024
EXPERTS = 4
# A recurrence's first output in a document is nearly zero where q . k is, and its norm would magnify any rounding.
_RECURRENT_EPSILON = 1e-2
# Gemma 4's embedding for a layer passes a gate and then a norm. If it is narrow, some token has all its gates nearly
# closed, and the norm magnifies that token's rounding too.
_LEAST_PER_LAYER_SIZE = 256
_INNER_SIZES = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "q_lora_rank",
    "kv_lora_rank",
)


def shrunk(config: Config, architecture: Architecture, layout: Layout) -> tuple[Config, Architecture]:
    """Shrinks the config. The heads, the pattern of layers, the token order and the strategy stay as they are."""
    small = layout.scaled_down(config.data.batch_size, MOST_TOKENS_PER_DEVICE)
    length, full_length = small["data"]["seq_len"], config.data.seq_len
    small["train"]["mlp_tile"] = config.train.mlp_tile and max(1, config.train.mlp_tile * length // full_length)

    changes = _smaller_sizes(architecture, layout.mesh) if _weights(architecture) > MOST_WEIGHTS else {}
    if architecture.window_size and length < full_length:
        changes[architecture.window_key] = max(1, architecture.window_size * length // full_length)
    if length <= architecture.fixed_rope_length < full_length:  # the smaller rows must be past that length too
        changes |= _with_original_length(
            architecture, max(2, int(architecture.fixed_rope_length) * length // full_length)
        )
    if architecture.recurrent_layers:
        changes["rms_norm_eps"] = max(architecture.rms_norm_eps, _RECURRENT_EPSILON)
    if size := getattr(architecture, "hidden_size_per_layer_input", None):
        changes["hidden_size_per_layer_input"] = size * math.ceil(_LEAST_PER_LAYER_SIZE / size)
    if architecture.expert_layers and (moe := architecture.moe):
        count = math.lcm(EXPERTS, math.gcd(moe.num_experts, layout.mesh.shape[FSDP] * layout.mesh.shape[SEQUENCE]))
        changes |= architecture.keys_for_experts(count, min(moe.top_k, EXPERTS // 2))
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in small.items()}
    return config.model_copy(update=sections), architecture.changed(**changes)


def with_all_experts_active(architecture: Architecture) -> Architecture:
    """Sends each token to all experts. In a narrow type, rounding would change which are its top k."""
    if not (architecture.expert_layers and (moe := architecture.moe)):
        return architecture
    return architecture.changed(**architecture.keys_for_experts(moe.num_experts, moe.num_experts))


def _with_original_length(architecture: Architecture, length: int) -> dict[str, object]:
    name, scaling = "original_max_position_embeddings", architecture.scaling
    if scaling is None or scaling.rope_type == "dynamic":
        return {"max_position_embeddings": length}
    return {"rope_scaling": scaling.as_json() | {name: length}} | (
        {name: length} if hasattr(architecture, name) else {}
    )


def _weights(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(Decoder.blank(architecture)))


def _smaller_sizes(architecture: Architecture, mesh: Mesh | AbstractMesh) -> dict[str, object]:
    def lowered(size: int, least: int, *factors: int) -> int:
        """Lowers a size to about `least`, and keeps it divisible by those of the factors that divide it now."""
        step = math.gcd(size, math.lcm(*factors))
        return min(size, least + -least % step)

    blocks, pattern, keys = architecture.layers, find_pattern(architecture.layers), architecture.as_json()
    for repeats in range(min(pattern.repeats, 2 * mesh.shape[PIPELINE]), pattern.repeats + 1, mesh.shape[PIPELINE]):
        fewer = blocks[: pattern.start + pattern.period * repeats] + blocks[pattern.stop :]
        if find_pattern(fewer) == pattern._replace(repeats=repeats):  # with too few, another pattern would be found
            blocks = fewer
            break
    stored = mesh.shape[FSDP] * mesh.shape[SEQUENCE]
    vocabulary = lowered(architecture.vocab_size, MOST_VOCABULARY, stored * mesh.shape[TENSOR])
    if architecture.vocab_size % mesh.shape[TENSOR]:  # it stays whole
        vocabulary += vocabulary % mesh.shape[TENSOR] == 0
    pad = architecture.pad_token_id
    sizes = {
        "hidden_size": lowered(architecture.hidden_size, 64, stored, architecture.num_attention_heads),
        **{key: lowered(keys[key], 128, stored * mesh.shape[TENSOR]) for key in _INNER_SIZES if keys.get(key)},
        "vocab_size": vocabulary,
        "pad_token_id": pad and pad % vocabulary,
        "vocab_size_per_layer_input": vocabulary,
    }
    return {key: size for key, size in sizes.items() if key in keys} | architecture.keys_for_layers(blocks)
