"""Checks the arguments of a loaded model, and derives the documents, the positions and the parents from each other."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import is_known
from jaxcp.attn.checks import (
    all_valid,
    check_ids_fit,
    checked_mask,
    checked_range_end,
    clipped_to_int32,
    mask_is_valid,
    range_ends,
    with_ids_fitting,
)
from jaxcp.attn.masks import TreeRange, mask_ranges
from jaxcp.attn.orders import Ordered, TokenOrder, are_ordered, orders_agree, whole_rows
from jaxcp.attn.trees import ancestors, depths, follow, indices_like, parents_of
from jaxcp.models.architecture import Architecture
from jaxcp.models.visibility import CAUSAL, MaskKind, Range, Visibility


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """The arrays are int32 `[batch, seq]` in natural order. `order` is the one that the caller's tokens were in."""

    tokens: Any
    segment_ids: Any
    positions: Any
    key_range: Range
    query_range: Range
    order: TokenOrder | None
    mask_kind: MaskKind = field(metadata={"static": True})
    is_valid: Any = None  # the result of checks on traced values; if it is false, the model's output is NaN
    inputs_embeds: Any = None  # floats with a last axis of the model's width; they alone stay in the caller's order

    @cached_property
    def documents(self) -> Array:
        """The segment ids. In a tree the positions also fall at each branch, so only 0 starts a document."""
        if self.segment_ids is not None or self.positions is None:
            return jnp.zeros(self.tokens.shape, jnp.int32) if self.segment_ids is None else self.segment_ids
        starts = self.positions <= (0 if self.mask_kind.is_tree else jnp.roll(self.positions, 1, axis=1))
        return jnp.cumsum(starts, axis=1, dtype=jnp.int32)

    @cached_property
    def parents(self) -> Array:
        """The index of the token that each token follows. A document's first token and padding follow themselves."""
        index = indices_like(self.tokens)
        if self.mask_kind.is_tree:
            found = parents_of(self._for_each_row(self.query_range.stop))
        else:
            found = jnp.maximum(index - 1, 0)
        return jnp.where((follow(self.documents, found) == self.documents) & (self.documents >= 0), found, index)

    @cached_property
    def filled_positions(self) -> Array:
        """Padding gets position 0, so that a long run of it does not pass the end of a table of learned positions."""
        if self.positions is None and self.mask_kind.has_two_copies:
            return self.depths % jnp.maximum(self._one_past_largest(self.depths) // 2, 1)
        return self.depths if self.positions is None else jnp.where(self.documents < 0, 0, self.positions)

    @cached_property
    def depths(self) -> Array:
        """How many tokens of its document, or of its path in a tree, come before each token."""
        if self.mask_kind.is_tree:
            return depths(self.parents)
        index = indices_like(self.tokens)
        return index - lax.cummax(jnp.where(self.parents == index, index, 0), axis=1)

    @cached_property
    def lengths(self) -> Array:
        """One more than the largest position in each token's document."""
        return self._one_past_largest(self.filled_positions)

    def _one_past_largest(self, positions: Array) -> Array:
        sorted_ids, positions = lax.sort((self.documents, positions), num_keys=2)
        return 1 + follow(positions, jax.vmap(partial(jnp.searchsorted, side="right"))(sorted_ids, self.documents) - 1)

    def visibility(self, architecture: Architecture) -> Visibility:
        key_range, query_range = jax.tree.map(self._for_each_row, (self.key_range, self.query_range))
        index = indices_like(self.tokens)
        oldest = None
        if self.mask_kind.is_tree and (window := architecture.window_size):
            starts_a_chunk = architecture.has_chunks & (self.depths % window == 0)
            oldest = ancestors(jnp.where(starts_a_chunk, index, self.parents), window - 1)
        return Visibility(index, self.depths, key_range, query_range, oldest, self.mask_kind)

    def _for_each_row(self, x: Any) -> Array:
        return jnp.broadcast_to(x, self.tokens.shape)


def checked_tokens(architecture: Architecture, tokens: Any) -> Inputs:
    """Returns the inputs of one causal document in each row. Only tokens that are known are held to the vocabulary."""
    if tokens is None:
        raise TypeError("tokens is None, but the model needs ids even with inputs_embeds; pass those of placeholders.")
    order = tokens.order if isinstance(tokens, Ordered) else None
    tokens = _checked_integers("tokens", tokens, None)
    size = architecture.vocab_size
    if is_known(tokens) and (outside := _outside(tokens, size)).size:
        raise ValueError(f"tokens holds {outside[0]}, but ids run from 0 to {size - 1}; use the model's own tokenizer.")
    return Inputs(_as_int32(tokens), None, None, Range(), Range(), order, CAUSAL)


def checked_inputs(
    architecture: Architecture,
    tokens: Any,
    segment_ids: Any,
    positions: Any,
    *,
    inputs_embeds: Any = None,
    key_range: Any = None,
    query_range: Any = None,
    is_causal: bool | None = None,
    **unknown: Any,
) -> Inputs:
    if unknown:
        remedy = "padding has a negative segment id, and any other mask is key_range, query_range and is_causal"
        raise TypeError(f"the model has no argument {min(unknown)!r}; {remedy}.")
    inputs = checked_tokens(architecture, tokens)
    if inputs_embeds is not None:
        inputs = _with_embeddings(inputs, tokens, inputs_embeds, architecture.hidden_size)
    shape = inputs.tokens.shape
    ids_fit = None
    if segment_ids is not None:
        segment_ids = _checked_integers("segment_ids", segment_ids, shape)
        check_ids_fit(segment_ids)
        ids_fit = with_ids_fitting(None, segment_ids)
        segment_ids = _as_int32(segment_ids)
    if positions is not None:
        positions = _as_int32(_checked_integers("positions", positions, shape))

    meanings = mask_ranges(key_range, query_range)
    runs_causally = all(each.is_causal for each in meanings) if is_causal is None else is_causal
    checked_mask(runs_causally, None, *meanings)
    keys_seen = _checked_range("key_range", key_range, shape)
    seen_by = _checked_range("query_range", query_range, shape)
    mask_kind = MaskKind(
        is_causal=bool(runs_causally),
        has_ranges=bool(jax.tree.leaves((keys_seen, seen_by))),
        is_tree=isinstance(query_range, TreeRange),
        has_two_copies=any(each.has_two_copies for each in meanings),
    )
    inputs = replace(
        inputs,
        segment_ids=segment_ids,
        positions=positions,
        key_range=keys_seen,
        query_range=seen_by,
        mask_kind=mask_kind,
    )
    if not inputs.mask_kind.is_causal and segment_ids is None and positions is not None:
        raise ValueError(
            "under a mask that is not causal, positions do not tell where documents start; pass segment_ids too."
        )
    _check_model_takes_mask(architecture, inputs)
    is_causal_by_default = is_causal is None and inputs.mask_kind.is_causal and not mask_ranges(key_range)
    is_valid = all_valid(
        inputs.is_valid,
        ids_fit,
        mask_is_valid(key_range, query_range),
        _sees_no_later_token(inputs) if is_causal_by_default else None,
        None if is_known(inputs.tokens) else _is_below(inputs.tokens, architecture.vocab_size, inputs),
        None if architecture.rotary_dim else _has_learned_positions(inputs, architecture.max_position_embeddings),
    )
    return replace(inputs, is_valid=is_valid)


def _with_embeddings(inputs: Inputs, tokens: Any, inputs_embeds: Any, width: int) -> Inputs:
    """They must be in the tokens' order already, since a device may have no room for a whole row of them."""
    given = {"tokens": tokens, "inputs_embeds": inputs_embeds}
    is_ordered = are_ordered(given)
    is_in_order = orders_agree(given)
    x = inputs_embeds.array if is_ordered else inputs_embeds
    if not isinstance(x, Array | np.ndarray):
        raise TypeError(f"inputs_embeds is a {type(x).__name__}, but must be an array of JAX or NumPy; convert it.")
    shape = (*(tokens.array if is_ordered else inputs.tokens).shape, width)
    if x.shape != shape or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"inputs_embeds is {x.dtype}{list(x.shape)}, but must be floats of shape {list(shape)}, with a vector for "
            "each token; start from model.embed(tokens)."
        )
    return replace(inputs, inputs_embeds=x, is_valid=is_in_order)


def _checked_range(name: str, given: Any, shape: tuple[int, int]) -> Range:
    ends = range_ends(name, given).items()
    return Range(*(None if x is None else checked_range_end(end, _natural(x), shape) for end, x in ends))


def _check_model_takes_mask(architecture: Architecture, inputs: Inputs) -> None:
    length = inputs.tokens.shape[1]
    if architecture.recurrent_layers and (inputs.mask_kind.has_ranges or not inputs.mask_kind.is_causal):
        raise ValueError(
            f"{architecture.model_type} has recurrent layers, which read every earlier token of a document and take no "
            "other mask; give each sample its own segment id instead."
        )
    if inputs.mask_kind.is_tree and length > architecture.fixed_rope_length:
        raise ValueError(
            f"past {architecture.fixed_rope_length:.0f} tokens this model's RoPE depends on each sample's length, so "
            "samples cannot share a prefix; give each its own segment id instead."
        )
    if inputs.mask_kind.has_two_copies and (window := architecture.window_size) and window < length:
        raise ValueError(
            f"{architecture.model_type} has layers that see only {window} tokens, but such a window cannot span the "
            f"two copies of block diffusion; use rows of at most {window} tokens, or a model without a window."
        )


def _sees_no_later_token(inputs: Inputs) -> Array | None:
    """Refuses plain ranges that the model's default would cut. If they are traced, it returns whether they pass."""
    key_stop = inputs.key_range.stop
    query_start = inputs.query_range.start
    if key_stop is None and query_start is None:
        return None
    with jax.ensure_compile_time_eval():
        index = np.arange(inputs.tokens.shape[1], dtype=np.int32)[None]
        keys_are_earlier = key_stop is not None and _holds_for_tokens(key_stop <= index + 1, inputs)
        queries_are_later = query_start is not None and _holds_for_tokens(query_start >= index, inputs)
        is_causal: Any = keys_are_earlier | queries_are_later
    if not is_known(is_causal):
        return is_causal
    if not is_causal:
        raise ValueError(
            "the ranges let a token see later ones, but the model is causal by default; pass is_causal=False to allow "
            "that, or is_causal=True to hide them."
        )
    return None


def _has_learned_positions(inputs: Inputs, count: int) -> Array | None:
    """Refuses a position that has no embedding. If the positions are traced, it returns whether they pass."""
    if not all(map(is_known, (inputs.segment_ids, inputs.positions, inputs.query_range.stop))):
        return _is_below(inputs.filled_positions, count, inputs)
    with jax.ensure_compile_time_eval():
        outside = _outside(inputs.filled_positions, count)
    if outside.size:
        raise ValueError(
            f"a token is at position {outside[0]}, but the model has embeddings for 0 to {count - 1}; use shorter "
            "documents."
        )
    return None


def _is_below(ids: Array, count: int, inputs: Inputs) -> Array:
    return _holds_for_tokens((ids >= 0) & (ids < count), inputs)


def _holds_for_tokens(condition: Any, inputs: Inputs) -> Any:
    """Says whether a condition holds everywhere but on padding."""
    if inputs.segment_ids is None:
        return condition.all()
    return (whole_rows(condition) | (whole_rows(inputs.segment_ids) < 0)).all()


def _as_int32(x: Any) -> Any:
    """An array that is known stays known under the caller's `jit`, so that it can be checked."""
    with jax.ensure_compile_time_eval():
        return clipped_to_int32(x)


def _natural(x: Any) -> Any:
    return x.restore() if isinstance(x, Ordered) else x


def _checked_integers(name: str, x: Any, shape: tuple[int, ...] | None) -> Any:
    x = _natural(x)
    x = x if isinstance(x, Array) else np.asarray(x)
    if x.ndim != 2 or not x.size or x.shape != (shape or x.shape) or not jnp.issubdtype(x.dtype, jnp.integer):
        wanted = f"{list(shape)}, as tokens is" if shape else "[batch, seq]; for one row, pass tokens[None]"
        raise ValueError(f"{name} is {x.dtype}{list(x.shape)}, but must be integers of shape {wanted}.")
    return x


def _outside(ids: Any, count: int) -> np.ndarray:
    ids = np.asarray(ids)
    return ids[(ids < 0) | (ids >= count)]
