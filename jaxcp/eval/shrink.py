"""Makes a config small enough for one device, while it keeps all that a layout depends on."""

import math
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.models.stack import find_pattern
from jaxcp.parallel.dynamic import DynamicLayout
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.passes import Passes
from jaxcp.train.config import Config

MOST_WEIGHTS = 5 * 10**6
MOST_TOKENS_PER_DEVICE = 512  # a few of any kernel's tiles
MOST_VOCABULARY = 1024
EXPERTS = 4
# A recurrence's first output in a document is nearly zero where q . k is, and its norm would magnify any rounding.
_RECURRENT_EPSILON = 1e-2
_UNITS = "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"
_RANKS = "q_lora_rank", "kv_lora_rank"


def shrunk(config: Config, architecture: Architecture, full: Passes) -> tuple[Config, Architecture]:
    """The heads, the pattern of layers, the token order and the strategy stay as they are at full size."""
    if isinstance(layout := full.layout, DynamicLayout):
        small = _dynamic_batch(config, layout)
    else:
        small = _static_batch(config, layout, full.microbatches)
    length, full_length = small["data"]["seq_len"], config.data.seq_len
    small["train"]["mlp_tile"] = config.train.mlp_tile and max(1, config.train.mlp_tile * length // full_length)

    changes = _smaller_sizes(architecture, layout.mesh) if _weights(architecture) > MOST_WEIGHTS else {}
    if architecture.span and length < full_length:
        changes["sliding_window"] = max(1, architecture.span * length // full_length)
    if architecture.recurrent_layers:
        changes["rms_norm_eps"] = max(architecture.rms_norm_eps, _RECURRENT_EPSILON)
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in small.items()}
    return config.model_copy(update=sections), architecture.changed(**changes | _choosing_all_experts(architecture))


def _static_batch(config: Config, layout: Layout, microbatches: int) -> dict[str, dict[str, Any]]:
    sizes, data = layout.mesh.shape, config.data
    length = min(data.seq_len, MOST_TOKENS_PER_DEVICE * sizes[SEQUENCE] + data.seq_len % sizes[SEQUENCE])
    microbatches = min(microbatches, 2 * sizes[PIPELINE])
    rows = min(data.batch_size, sizes[DATA] * sizes[FSDP] * max(microbatches, 2))
    if rows % (sizes[DATA] * sizes[FSDP] * microbatches):
        rows = sizes[DATA] * sizes[FSDP] * microbatches
    return {
        "data": {"seq_len": length, "batch_size": rows},
        "train": {"microbatches": microbatches},
        "parallel": {"order": layout.order, "tokens_per_device": None},
    }


def _dynamic_batch(config: Config, layout: DynamicLayout) -> dict[str, dict[str, Any]]:
    """A row needs as many devices as at full size, and the rows fill the pool up to twice."""
    devices, full_budget = layout.scheduler.devices, layout.scheduler.tokens_per_device
    budget = min(full_budget, MOST_TOKENS_PER_DEVICE)
    length = max(2, config.data.seq_len * budget // full_budget)
    return {
        "data": {"seq_len": length, "batch_size": min(config.data.batch_size, 2 * devices * budget // length)},
        "train": {"microbatches": None},
        "parallel": {"tokens_per_device": budget},
    }


def _choosing_all_experts(architecture: Architecture) -> dict[str, object]:
    """Where two experts nearly tie, rounding would decide between them, and look like a fault."""
    if not (architecture.expert_layers and architecture.experts):
        return {}
    if architecture.experts.groups:
        return {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_group": 2, "topk_group": 2}
    return {"num_experts": EXPERTS, "num_experts_per_tok": EXPERTS}


def _weights(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(Decoder.blank(architecture)))


def _smaller_sizes(architecture: Architecture, mesh: Mesh) -> dict[str, object]:
    def lowered(size: int, least: int, *factors: int) -> int:
        """It keeps those of the factors that it has."""
        step = math.gcd(size, math.lcm(*factors))
        return min(size, least + -least % step)

    blocks, pattern, keys = architecture.blocks, find_pattern(architecture.blocks), architecture.as_json()
    for repeats in range(min(pattern.repeats, 2 * mesh.shape[PIPELINE]), pattern.repeats + 1, mesh.shape[PIPELINE]):
        fewer = blocks[: pattern.start + pattern.period * repeats] + blocks[pattern.stop :]
        if find_pattern(fewer) == pattern._replace(repeats=repeats):  # with too few, another would win
            blocks = fewer
            break
    stored = mesh.shape[FSDP] * mesh.shape[SEQUENCE]
    vocabulary = lowered(architecture.vocab_size, MOST_VOCABULARY, stored * mesh.shape[TENSOR])
    if architecture.vocab_size % mesh.shape[TENSOR]:  # it stays whole
        vocabulary += vocabulary % mesh.shape[TENSOR] == 0
    pad = architecture.pad_token_id
    sizes = {
        "hidden_size": lowered(architecture.hidden_size, 64, stored, architecture.num_attention_heads),
        **{key: lowered(keys[key], 128, stored * mesh.shape[TENSOR]) for key in (*_UNITS, *_RANKS) if keys.get(key)},
        "vocab_size": vocabulary,
        "pad_token_id": pad and pad % vocabulary,
        "num_hidden_layers": len(blocks),
        "layer_types": [each.kind for each in blocks],
        "mlp_only_layers": [depth for depth, each in enumerate(blocks) if not each.has_experts],
        "decoder_sparse_step": 1,
    }
    return {key: size for key, size in sizes.items() if key in keys}
