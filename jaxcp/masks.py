"""Common masks, as the `key_range` and `query_range` of `attention`.

Each function returns keyword arguments, as in `attention(q, k, v, **masks.tree(parents))`. The result is a dict of
`[batch, seq]` arrays in natural order, so it can be made inside `jit` or passed into it, and a new mask causes no
compile. It describes the whole mask, including causality. Each range is a named pair `(start, stop)`, whose attributes
`is_causal` and `is_tree` are static. Attention and a loaded model go by those, and refuse options that contradict them.

With `segment_ids`, a row holds several documents. Each must be one unbroken run of equal ids, and a negative id is
padding. Each document gets the mask that it would have alone, and the result holds the ids too. All these masks are for
self-attention, in which the queries and the keys are the same tokens.

Input that breaks a rule raises an error. If it is traced and so cannot be read, it makes attention's output NaN.
"""

import itertools
from os import PathLike
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import ceil_div, checked_count, is_known, usual_promotion
from jaxcp.attn.block_map import block_map
from jaxcp.attn.checks import all_valid, check_kind, checked_ids, checked_mask, clipped_to_int32, whole_row_labels
from jaxcp.attn.masks import INVALID, PADDING, BidirectionalRange, CausalRange, DiffusionRange, MaskRange, TreeRange
from jaxcp.attn.orders import whole_rows
from jaxcp.attn.trees import ancestors, depths, indices_like, is_depth_first, subtree_stops

__all__ = [
    "bidirectional_spans",
    "block_causal",
    "block_diffusion",
    "chunks",
    "draw",
    "prefix_lm",
    "sink_window",
    "tree",
    "tree_positions",
]

Keywords = dict[str, Any]

_MOST_PIXELS, _MOST_TILES = 1024, 4096  # along each side of a picture
_COLOURS = {
    "skipped": "#FFFFFF",
    "hidden in a partial tile": "#FBE3B5",
    "visible in a partial tile": "#E69F00",
    "in a full tile": "#0072B2",
}


@usual_promotion()
def prefix_lm(is_prefix: Any, segment_ids: Any = None) -> Keywords:
    """Makes a causal mask in which the tokens of a prefix all see each other (Raffel et al., arXiv 1910.10683).

    `is_prefix` is `[batch, seq]` booleans. If a document has several runs of true, each is a span of its own.
    """
    is_prefix = _checked_rows("is_prefix", is_prefix, np.bool_)
    return _with_spans(is_prefix.astype(np.int32) - 1, segment_ids)


@usual_promotion()
def bidirectional_spans(span_ids: Any, segment_ids: Any = None) -> Keywords:
    """Makes a causal mask in which the tokens of each span, such as an image, all see each other.

    `span_ids` is `[batch, seq]` integers. A span is a run of equal ids, and a token with a negative id is in no span.
    """
    return _with_spans(_checked_rows("span_ids", span_ids, np.integer), segment_ids)


@usual_promotion()
def block_causal(size: int, segment_ids: Any = None, *, length: int | None = None) -> Keywords:
    """Makes a mask in which a token sees its own block of `size` tokens, such as a video frame, and all earlier ones.

    Give either `segment_ids` or the row's `length`. For blocks of different sizes, use `bidirectional_spans`.
    """
    row = _Row.of(segment_ids, length)
    size = row.checked_size("size", size)
    return row.keywords(key_range=BidirectionalRange(None, row.block_start(size) + size))


@usual_promotion()
def chunks(size: int, segment_ids: Any = None, *, length: int | None = None) -> Keywords:
    """Makes a causal mask in which a token sees only its own chunk of `size` tokens, as in Llama 4.

    Give either `segment_ids` or the row's `length`.
    """
    row = _Row.of(segment_ids, length)
    start = row.block_start(row.checked_size("size", size))
    return row.keywords(key_range=CausalRange(start, row.indices + 1))


@usual_promotion()
def sink_window(sink_tokens: int, window: int, segment_ids: Any = None, *, length: int | None = None) -> Keywords:
    """Makes a causal mask in which a token sees the first `sink_tokens` tokens and the last `window` tokens.

    The window counts the token itself, so it is that of `local_window_size=(window - 1, 0)`. This is the mask of
    StreamingLLM (Xiao et al., arXiv 2309.17453). Give either `segment_ids` or the row's `length`.
    """
    row = _Row.of(segment_ids, length)
    is_sink = row.indices - row.start < row.checked_size("sink_tokens", sink_tokens, least=0)
    stop = jnp.where(is_sink, row.stop, row.indices + row.checked_size("window", window))
    return row.keywords(key_range=CausalRange(None, row.indices + 1), query_range=CausalRange(None, stop))


@usual_promotion()
def block_diffusion(size: int, segment_ids: Any = None, *, length: int | None = None) -> Keywords:
    """Makes the training mask of block diffusion (Arriola et al., arXiv 2503.09573), for blocks of `size` tokens.

    Each document holds a noisy copy of its text, followed by the clean text. A noisy token sees its own noisy block and
    the earlier clean blocks. A clean token sees its own clean block and the earlier ones. Give either `segment_ids` or
    the row's `length`, which counts both copies.
    """
    row = _Row.of(segment_ids, length)
    size, lengths = row.checked_size("size", size), row.stop - row.start
    is_odd = lengths % 2 == 1 if segment_ids is None else (lengths % 2 == 1) & (whole_rows(segment_ids) >= 0)
    if (length or 0) % 2 or (is_known(is_odd) and is_odd.any()):
        raise ValueError("a document has an odd length, but must hold a noisy and a clean copy of equal length.")
    if segment_ids is not None and not is_known(is_odd):
        row = row.checked_by(~is_odd.any(axis=1))
    middle = row.start + lengths // 2
    is_noisy = row.indices < middle
    first = jnp.where(is_noisy, row.start, middle)
    offset = (row.indices - first) // size * size  # of the token's block, within its copy
    block = first + offset, jnp.minimum(first + offset + size, jnp.where(is_noisy, middle, row.stop))
    return row.keywords(
        key_range=DiffusionRange(jnp.where(is_noisy, block[0], middle), jnp.where(is_noisy, middle + offset, block[1])),
        query_range=DiffusionRange(jnp.where(is_noisy, block[0], row.start), jnp.where(is_noisy, block[1], row.stop)),
    )


@usual_promotion()
def tree(parents: Any, segment_ids: Any = None, *, window: int | None = None) -> Keywords:
    """Makes a mask in which a token sees itself and its ancestors, so that samples can share a prefix.

    Indices are not distances in a tree, so attention refuses `local_window_size` and `alibi_slopes`. Use `window` in
    place of the first, and give RoPE the `tree_positions`.

    Args:
        parents: `[batch, seq]` integers: the index of each token's parent in the row, or a negative number for a root.
            The tokens must be in depth-first order. A row may hold several trees.
        segment_ids: They are needed only to mark padding. The parents of padding are ignored.
        window: The number of tokens that a token sees along its path, counting itself.
    """
    is_traced = not (is_known(parents) and is_known(segment_ids))
    parents = _checked_parents(parents, segment_ids)
    row = _Row.of(segment_ids, None, parents.shape)
    stops = subtree_stops(parents)
    if is_traced:
        row = row.checked_by(is_depth_first(parents, stops))
    start = None if window is None else ancestors(parents, row.checked_size("window", window) - 1)
    return row.keywords(key_range=TreeRange(start, row.indices + 1), query_range=TreeRange(None, stops))


@usual_promotion()
def tree_positions(parents: Any) -> Array:
    """Returns each token's depth in its tree, as `[batch, seq]`. That is the position which RoPE needs."""
    return depths(_checked_parents(parents))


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


class _Row(NamedTuple):
    """Each token's index, and the start and the stop of its document."""

    indices: Array
    start: Array
    stop: Array
    segment_ids: Any
    is_valid: Array | None = None  # [batch]: the result of the checks on traced input

    @classmethod
    def of(cls, segment_ids: Any, length: int | None, shape: tuple[int, ...] | None = None) -> "_Row":
        if shape is None and (segment_ids is None) == (length is None):
            raise TypeError("exactly one of segment_ids and length must be given; for one document, pass length.")
        if isinstance(segment_ids, int):
            raise TypeError(f"segment_ids={segment_ids} must be an array; for one document, pass length={segment_ids}.")
        if segment_ids is None:
            ids = jnp.zeros(shape or (1, checked_count("length", length)), jnp.int32)
        else:
            ids = jnp.asarray(whole_rows(checked_ids(segment_ids, shape)))
        row = cls(indices_like(ids), *_runs(ids != jnp.roll(ids, 1, axis=1)), segment_ids)
        if not is_known(segment_ids):
            return row.checked_by(_is_unbroken(ids, is_first=row.indices == row.start))
        if segment_ids is not None:
            _check_unbroken(np.asarray(segment_ids))
        return row

    def checked_by(self, is_valid: Array) -> "_Row":
        return self._replace(is_valid=all_valid(self.is_valid, is_valid))

    def checked_size(self, name: str, size: int, least: int = 1) -> int:
        """A size beyond the row's length means the same as that length, which cannot overflow."""
        return min(checked_count(name, size, least), self.indices.shape[1])

    def block_start(self, size: int) -> Array:
        return self.indices - (self.indices - self.start) % size

    def keywords(self, **ranges: MaskRange) -> Keywords:
        if self.is_valid is not None:
            is_valid = self.is_valid[:, None]
            ranges = {
                name: ends._replace(stop=jnp.where(is_valid, ends.stop, INVALID)) for name, ends in ranges.items()
            }
        return ranges if self.segment_ids is None else {"segment_ids": self.segment_ids, **ranges}


def _with_spans(span_ids: Any, segment_ids: Any) -> Keywords:
    row = _Row.of(segment_ids, None, span_ids.shape)
    xp = np if isinstance(span_ids, np.ndarray) else jnp  # JAX would cut 64-bit ids to 32 bits, and so merge spans
    is_first = (span_ids != xp.roll(span_ids, 1, axis=1)) | (span_ids < 0)
    _, stop = _runs((row.indices == row.start) | is_first)
    return row.keywords(key_range=BidirectionalRange(None, stop))


def _runs(is_first: Array) -> tuple[Array, Array]:
    """Returns the start and the stop of each token's run. A run starts at each true, and at the start of the row."""
    index, is_last = indices_like(is_first), jnp.roll(is_first, -1, axis=1)
    stops = jnp.where(is_last, index + 1, index.shape[1])
    return lax.cummax(jnp.where(is_first, index, 0), axis=1), lax.cummin(stops, axis=1, reverse=True)


def _checked_rows(name: str, x: Any, kind: type) -> Any:
    check_kind(name, x, kind)
    if x.ndim != 2 or not x.size:
        raise ValueError(f"{name} has shape {x.shape}, but must be [batch, seq]; for one row, pass {name}[None].")
    return whole_rows(x)


def _checked_parents(given: Any, segment_ids: Any = None) -> Array:
    """Returns the parents with each root as its own parent. Padding counts as roots."""
    parents = clipped_to_int32(_checked_rows("parents", given, np.integer))
    ids = np.zeros(parents.shape, np.int32) if segment_ids is None else checked_ids(segment_ids, parents.shape)
    if is_known(given) and is_known(ids):
        _check_depth_first(np.where(np.asarray(ids) < 0, -1, clipped_to_int32(np.asarray(given))))
    index = indices_like(parents)
    parents = jnp.where(parents == index, index + 1, parents)  # it must not pass for a root, but fail `is_depth_first`
    return jnp.where((parents < 0) | (whole_rows(ids) < 0), index, parents)


def _is_unbroken(ids: Array, is_first: Array) -> Array:
    """Says for each row whether no two runs have the same id, apart from padding."""
    run_ids = jnp.sort(jnp.where(is_first, ids, -1), axis=1)
    return ((run_ids[:, 1:] != run_ids[:, :-1]) | (run_ids[:, 1:] < 0)).all(axis=1)


def _check_unbroken(ids: np.ndarray) -> None:
    for row, own in enumerate(ids):
        of_runs = own[np.r_[True, own[1:] != own[:-1]] & (own >= 0)]
        values, runs = np.unique(of_runs, return_counts=True)
        if (runs > 1).any():
            raise ValueError(
                f"segment_ids[{row}] has the id {values[runs > 1][0]} in separate places, but a document must be one "
                "unbroken run; give each run its own id."
            )


def _check_depth_first(parents: np.ndarray) -> None:
    """In depth-first order, a token's parent is the token before it, or one of that token's ancestors."""
    for row, own in enumerate(parents):
        # The path from the root is kept as chains of consecutive tokens, so only forks and roots cost a turn.
        chains: list[range] = []
        firsts = np.flatnonzero((own != np.arange(len(own)) - 1) | (own < 0)).tolist()
        for first, stop in itertools.pairwise([*firsts, len(own)]):
            parent = int(own[first])
            while chains and parent not in chains[-1]:
                chains.pop()
            if chains:
                chains[-1] = range(chains[-1].start, parent + 1)
            elif parent >= 0:
                raise ValueError(
                    f"parents[{row}, {first}]={parent} is neither the token before it nor an ancestor of that token; "
                    "lay each tree out depth first, and give each root a negative parent."
                )
            chains.append(range(first, stop))
