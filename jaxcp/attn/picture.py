"""Draws a mask, with the tiles that a kernel would compute."""

from os import PathLike
from typing import Any

import numpy as np

from jaxcp._arrays import ceil_div, checked_count
from jaxcp.attn.block_map import block_map
from jaxcp.attn.checks import checked_mask, whole_row_labels
from jaxcp.attn.masks import PADDING

_MOST_PIXELS, _MOST_TILES = 1024, 4096  # along each side
_COLOURS = {
    "skipped": "#FFFFFF",
    "hidden in a partial tile": "#FBE3B5",
    "visible in a partial tile": "#E69F00",
    "in a full tile": "#0072B2",
}


def draw(
    path: str | PathLike[str] | None = None,
    *,
    tile: int = 128,
    row: int = 0,
    segment_ids: Any = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    key_range: Any = None,
    query_range: Any = None,
) -> Any:
    """Draws one row of a self-attention mask, and shows which tiles of `tile` x `tile` tokens are skipped or masked.

    It takes the arguments of `attention` that decide the mask, as in `draw("mask.png", **masks.tree(parents))`. A row
    of more than 1,024 tokens is sampled. It returns the matplotlib figure, and also saves it if `path` is given.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    mask = checked_mask(is_causal, local_window_size, key_range, query_range)
    tile = checked_count("tile", tile)
    labels = whole_row_labels(segment_ids, key_range, query_range, "a picture needs its values")
    rows, length = labels[0].segment.shape
    if row not in range(rows):
        raise ValueError(f"row={row!r} is not one of the mask's {rows} rows; count from 0.")
    if length > _MOST_TILES * tile:
        raise ValueError(
            f"tile={tile} makes more than {_MOST_TILES:,} tiles a side; use {ceil_div(length, _MOST_TILES)} or more."
        )
    tile = min(tile, length)
    padding = [(0, 0), (0, -length % tile)]
    queries, keys = (
        x.map(lambda label: np.pad(label[row : row + 1], padding, constant_values=PADDING)) for x in labels
    )
    partial, full = (np.asarray(kind[0]) for kind in block_map(mask, queries, keys, tile, tile))

    shown = np.arange(0, length, ceil_div(length, _MOST_PIXELS))
    visible = mask.visible(queries.map(lambda label: label[0, shown, None]), keys.map(lambda label: label[0, shown]))
    tiles = np.ix_(shown // tile, shown // tile)
    kinds = np.where(full[tiles], 3, partial[tiles] * (1 + visible))

    figure = Figure(figsize=(4.4, 4.9), layout="constrained")
    axes, colours = figure.subplots(), ListedColormap(list(_COLOURS.values()))
    axes.imshow(kinds, colours, vmin=0, vmax=3, extent=(0, length, length, 0), interpolation="nearest")
    axes.set(xlabel="key", ylabel="query")
    axes.set_title(f"{full.sum():,} full and {partial.sum():,} partial tiles, of {full.size:,}", fontsize="medium")
    legend = [Patch(facecolor=colour, edgecolor="0.5", label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    if path is not None:
        figure.savefig(path, dpi=80)
    return figure
