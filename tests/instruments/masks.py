"""An example of each ready-made mask."""

from typing import Any

import numpy as np

from jaxcp import masks
from jaxcp.attn.checks import whole_row_labels
from jaxcp.attn.masks import Labels, Mask


def examples(length: int, part: int | None = None) -> dict[str, dict[str, Any]]:
    """One mask of each kind, on one row. Blocks, spans and windows have `part` tokens, by default a sixteenth of it."""
    part, index = part or length // 16, np.arange(length)[None]
    is_branch = (index % part == 0) & (index > length // 2)  # a shared prompt of half the row, and then its answers
    parents = np.where(is_branch, length // 2 - 1, index - 1)
    return {
        "prefix_lm": masks.prefix_lm(index < length // 4),
        "bidirectional_spans": masks.bidirectional_spans(index // part % 2 - 1),
        "block_causal": masks.block_causal(part, length=length),
        "block_diffusion": masks.block_diffusion(part, length=length),
        "tree": masks.tree(parents),
        "tree with a window": masks.tree(parents, window=part),
        "chunks": masks.chunks(part, length=length),
        "sink_window": masks.sink_window(4, part, length=length),
    }


def labels_of(mask: dict[str, Any]) -> tuple[Labels, Labels]:
    return whole_row_labels(None, mask.get("key_range"), mask.get("query_range"), "")


def dense(mask: dict[str, Any]) -> np.ndarray:
    queries, keys = labels_of(mask)
    return Mask().visible(queries.map(lambda label: label.T), keys)
