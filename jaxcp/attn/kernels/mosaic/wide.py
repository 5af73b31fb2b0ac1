"""The programs for head dims from 257 to 512 on Hopper, where a warpgroup's registers hold only half of a result.

The output and dv each need one own matrix, so 128 own tokens fit in shared memory. Each tile of own tokens gets two
blocks, which both compute the scores, and each sums half of the columns. That repeats one product. But blocks of 64
tokens, which could share the scores, would read a third more from the L2 cache, and that is the tighter limit.

dq and dk each need two own matrices, so only 64 own tokens fit. There one warpgroup computes the gradients of the
logits and hands them to a second (see `relay`), and each sums half of the columns.

Each of the four programs thus takes three products' worth of FLOPs for a tile. That is 12, where 7 are useful.
Shared memory has no room left for the vectors of ALiBi or dropout, so these programs take neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxcp._compat import load_in_layout
from jaxcp.attn.kernels.backend import Setting
from jaxcp.attn.kernels.contract import Scoring
from jaxcp.attn.kernels.mosaic.block import RANK, Block, Side, WideBlock
from jaxcp.attn.kernels.mosaic.pipeline import Feed, StreamedTile, TmaMemory, TmaPipeline
from jaxcp.attn.kernels.mosaic.programs import Programs, TileScores
from jaxcp.attn.kernels.mosaic.relay import RelayFeed
from jaxcp.kernels.mosaic.basics import DOWN, MATRIX, Ref
from jaxcp.kernels.mosaic.products import Product, Wgmma


class HalfBlock(WideBlock):
    """One of two neighbours that own the same tokens. It streams only its half of the second matrix's columns."""

    per_tile: ClassVar[int] = 2

    @property
    def half(self) -> Array:
        return lax.rem(lax.axis_index(RANK), jnp.int32(2))

    def half_of(self, matrix: Ref) -> Ref:
        width = matrix.shape[-1] // 2
        return matrix.at[..., pl.ds(self.half * width, width)]

    def other_rows(self, index: int, step: Array) -> Ref:
        rows = super().other_rows(index, step)
        return rows if index == 0 else self.half_of(rows)


class HalfPipeline(TmaPipeline):
    """The pipeline of a `HalfBlock`."""

    def memory(self, setting: Setting, own: Side, other: Side) -> TmaMemory:
        first, second = other.matrices
        half = jax.ShapeDtypeStruct((*second.shape[:-1], second.shape[-1] // 2), second.dtype)
        return super().memory(setting, own, other._replace(matrices=(first, half)))


@dataclass(frozen=True)
class WidePrograms:
    scoring: Scoring
    continues: bool  # whether `out` and `lse`, or `dq`, hold a running result

    def forward(self, block: HalfBlock, feed: Feed, out: Ref, lse: Ref) -> None:
        """`lse` has a copy for each half, since one block may update it before the other has read it."""
        Programs(self.scoring, Wgmma(), self.continues).forward(block, feed, block.half_of(out), lse.at[block.half])

    def value_gradient(self, block: HalfBlock, feed: Feed, dv: Ref) -> None:
        (k,) = feed.own_rows()

        def visit(step: StreamedTile, sums: Array) -> Array:
            own = block.own_vectors(block.query_head(step.number))
            scores = TileScores(self.scoring, block, step, own, keys_first=True)
            (products,) = Wgmma()(scores.product(k))
            step.release_first()
            weights, _ = scores.weights(products)
            (sums,) = Wgmma()(Product(weights.astype(k.dtype), step.second, sums))
            step.release_second()
            return sums

        feed.store(feed.fold(visit, block.zeros(dv.shape[-1] // 2)), block.half_of(dv))

    def query_gradient(self, block: Block, feed: RelayFeed, dq: Ref, dslopes: None = None) -> None:
        """`dslopes` is always None, since there is no ALiBi."""
        sums = self._lead(block, feed, keys_first=False) if feed.leads else _follow(block, feed)
        sums *= self.scoring.scale
        if self.continues:
            sums += load_in_layout(feed.half_of(block.own_rows(dq)), MATRIX)
        feed.store(sums, dq)

    def key_gradient(self, block: Block, feed: RelayFeed, dk: Ref, dbias: Ref | None = None) -> None:
        """`dbias` starts as zeros."""
        sums = self._lead(block, feed, keys_first=True, dbias=dbias) if feed.leads else _follow(block, feed)
        feed.store(sums * self.scoring.scale, dk)

    def _lead(self, block: Block, feed: RelayFeed, keys_first: bool, dbias: Ref | None = None) -> Array:
        """Returns the first half of dq or dk, without the factor `scale`."""
        first, second = feed.own_rows()
        query_vectors = None if keys_first else block.own_vectors(block.head)

        def visit(step: StreamedTile, hand_over: Callable[[Array], None], sums: Array) -> Array:
            head = block.query_head(step.number)
            scores = TileScores(self.scoring, block, step, query_vectors or block.own_vectors(head), keys_first)

            def release(less_delta: Array) -> Array:
                step.release_second()
                return less_delta

            # The second matrix may have a single stage. Its product goes first, so that its next copy starts early.
            less_delta, products = Wgmma().overlapped(scores.less_delta(second), scores.product(first), release)
            weights, cap_slope = scores.weights(products)
            dlogits = scores.logit_gradients(weights, less_delta)
            if dbias is not None:
                own_dbias = block.own_values(dbias, head)
                own_dbias[...] = load_in_layout(own_dbias, DOWN) + dlogits.sum(1)
            dproducts = (dlogits if cap_slope is None else dlogits * cap_slope).astype(first.dtype)
            hand_over(dproducts)
            (sums,) = Wgmma()(Product(dproducts, feed.half_of(step.first), sums))
            step.release_first()
            return sums

        return feed.lead(visit, _half_of_zeros(block))


def _follow(block: Block, feed: RelayFeed) -> Array:
    """Returns the second half of dq or dk, without the factor `scale`."""

    def visit(dproducts: Ref, first: Ref, sums: Array) -> Array:
        return Wgmma()(Product(dproducts, feed.half_of(first), sums))[0]

    return feed.follow(visit, _half_of_zeros(block))


def _half_of_zeros(block: Block) -> Array:
    return block.zeros(block.own.matrices[0].shape[-1] // 2)
