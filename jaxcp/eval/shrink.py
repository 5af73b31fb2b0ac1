"""Makes a config small enough for one device, while it keeps all that a layout depends on."""

import math

import jax
from jax.sharding import Mesh

from jaxcp._schema import validate
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.models.stack import find_pattern
from jaxcp.parallel.layout import Layout
from jaxcp.train.config import Config

MOST_WEIGHTS = 5 * 10**6
MOST_TOKENS_PER_DEVICE = 512  # a few of any kernel's tiles
MOST_VOCABULARY = 1024


def shrunk(config: Config, architecture: Architecture, layout: Layout) -> tuple[Config, Architecture]:
    """The heads, the pattern of layers, the token order and the strategy stay as they are at full size."""
    sizes, data = layout.mesh.shape, config.data
    length = min(data.seq_len, MOST_TOKENS_PER_DEVICE * sizes[SEQUENCE] + data.seq_len % sizes[SEQUENCE])
    microbatches = min(config.train.microbatches or sizes[PIPELINE], 2 * sizes[PIPELINE])
    rows = min(data.batch_size, sizes[DATA] * sizes[FSDP] * max(microbatches, 2))
    if rows % (sizes[DATA] * sizes[FSDP] * microbatches):
        rows = sizes[DATA] * sizes[FSDP] * microbatches

    changes = _smaller_sizes(architecture, layout.mesh) if _weights(architecture) > MOST_WEIGHTS else {}
    if architecture.span and length < data.seq_len:
        changes["sliding_window"] = max(1, architecture.span * length // data.seq_len)
    tile = config.train.mlp_tile and max(1, config.train.mlp_tile * length // data.seq_len)
    small = {
        "data": data.model_copy(update={"seq_len": length, "batch_size": rows}),
        "train": config.train.model_copy(update={"microbatches": microbatches, "mlp_tile": tile}),
        "parallel": config.parallel.model_copy(update={"order": layout.order}),
    }
    return config.model_copy(update=small), validate(type(architecture), architecture.as_json() | changes)


def _weights(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(Decoder.blank(architecture)))


def _smaller_sizes(architecture: Architecture, mesh: Mesh) -> dict[str, object]:
    def lowered(size: int, least: int, *factors: int) -> int:
        """It keeps those of the factors that it has."""
        step = math.gcd(size, math.lcm(*factors))
        return min(size, least + -least % step)

    kinds, pattern = architecture.kinds, find_pattern(architecture.kinds)
    for repeats in range(min(pattern.repeats, 2 * mesh.shape[PIPELINE]), pattern.repeats + 1, mesh.shape[PIPELINE]):
        fewer = kinds[: pattern.start + pattern.period * repeats] + kinds[pattern.stop :]
        if find_pattern(fewer) == pattern._replace(repeats=repeats):  # with too few, another would win
            kinds = fewer
            break
    stored = mesh.shape[FSDP] * mesh.shape[SEQUENCE]
    vocabulary = lowered(architecture.vocab_size, MOST_VOCABULARY, stored * mesh.shape[TENSOR])
    pad = architecture.pad_token_id
    return {
        "hidden_size": lowered(architecture.hidden_size, 64, stored, architecture.num_attention_heads),
        "intermediate_size": lowered(architecture.intermediate_size, 128, stored * mesh.shape[TENSOR]),
        "vocab_size": vocabulary,
        "pad_token_id": pad and pad % vocabulary,
        "num_hidden_layers": len(kinds),
    } | ({"layer_types": list(kinds)} if "layer_types" in type(architecture).model_fields else {})
