"""What a mask of `jaxcp.masks` says about itself, what it does with bad traced input, and how its tiles are counted."""

import itertools
import pickle
from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from jax import P

from jaxcp import Scheduler, TokenOrder, attention, dynamic_attention, flax_attention_fn, masks, varlen_attention
from jaxcp.attn.block_map import block_map, count_live_tiles
from jaxcp.attn.checks import whole_row_labels
from jaxcp.attn.masks import INVALID, Mask
from tests.cases import cpu_mesh, in_ranges
from tests.instruments.masks import examples

NOT_CAUSAL = "prefix_lm", "bidirectional_spans", "block_causal", "block_diffusion"
X = np.zeros((1, 64, 1, 4), np.float32)


def probe(mask, **options):
    """Gives each of four queries the mean index of the keys that it sees."""
    zeros, v = np.zeros((1, 4, 1, 1), np.float32), np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    return attention(zeros, zeros, v, **mask, **options).ravel()


@pytest.mark.parametrize("name", examples(64))
def test_a_mask_keeps_its_meaning_through_jit_a_token_order_and_a_pickle(name):
    mask = examples(64)[name]
    assert np.triu(in_ranges(64, 64, **mask)[0], 1).any() == (name in NOT_CAUSAL)
    reordered = jax.tree.map(TokenOrder.zigzag(64, 2).reorder, mask)
    for each in (mask, jax.jit(lambda x: x)(mask), reordered, pickle.loads(pickle.dumps(mask))):
        meanings = {(ends.is_causal, ends.is_tree) for ends in each.values()}
        assert meanings == {(name not in NOT_CAUSAL, name.startswith("tree"))}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_nothing_turns_a_mask_causal(name):
    mask = examples(64)[name]
    layer = linen.MultiHeadDotProductAttention(1, attention_fn=flax_attention_fn(is_causal=True))
    calls = [
        lambda mask: attention(X, X, X, is_causal=True, **mask),
        lambda mask: attention(X, X, X, local_window_size=(8, 0), **mask),
        lambda mask: varlen_attention(X[0], X[0], X[0], [0, 64], is_causal=True, **mask),
        lambda mask: layer.init(jax.random.key(0), X[:, :, 0], mask=mask),
    ]
    on_the_host = [lambda mask: TokenOrder.dealt(devices=2, is_causal=True, **mask)]
    for call in [*calls, *map(jax.jit, calls), *on_the_host]:
        with pytest.raises(ValueError, match="would hide the later tokens that this mask"):
            call(mask)


def test_a_causal_mask_takes_is_causal_and_a_window():
    found = probe(masks.chunks(3, length=4), is_causal=True, local_window_size=(1, 0))
    np.testing.assert_allclose(found, [0, 0.5, 1.5, 3])


@pytest.mark.parametrize("name", ["tree", "block_diffusion"])
@pytest.mark.parametrize("option", [{"local_window_size": 8}, {"alibi_slopes": np.ones(1)}])
def test_options_that_go_by_indices_are_refused_where_those_are_no_distances(name, option):
    with pytest.raises(ValueError, match="those are not distances"):
        attention(X, X, X, **option, **examples(64)[name])


@pytest.mark.parametrize(
    ("make", "good", "expected", "bad"),
    [
        (masks.tree, [-1, 0, 1, 0], [0, 0.5, 1, 1.5], [[-1, 0, 0, 1], [-1, 0, 9, 2], [-1, 1, 1, 2]]),
        (partial(masks.chunks, 2), [0, 1, 1, 1], [0, 1, 1.5, 3], [[0, 1, 0, 0], [0, -1, 0, 0]]),
        (partial(masks.prefix_lm, np.ones((1, 4), bool)), [-1, 5, 5, -1], [0, 1.5, 1.5, 0], [[7, 3, 3, 7]]),
        (partial(masks.block_diffusion, 1), [-1, 0, 0, -1], [0, 1, 2, 0], [[0, 0, 0, 1], [0, 1, 1, 0]]),
    ],
)
def test_bad_input_under_jit_gives_nan(make, good, expected, bad):
    attend = jax.jit(lambda given: probe(make(given)))
    np.testing.assert_allclose(attend(np.array([good])), expected)
    for given in bad:
        assert np.isnan(attend(np.array([given]))).all()
        with pytest.raises(ValueError, match="make it outside jit to see which"):
            probe(jax.jit(make)(np.array([given])))


def test_an_invalid_mask_gives_nan_on_every_way_into_attention():
    mask, x = jax.jit(masks.tree)(np.array([[-1, 0, 0, 1]])), X[:, :4]
    mesh, order, (part,) = cpu_mesh(2), TokenOrder.zigzag(4, 2), Scheduler(2, 4).plan([4])
    split = P(None, "sequence")

    def on_shards(x, mask):
        return attention(x, x, x, **mask)

    def in_order(mask):
        return attention(*[order.reorder(x)] * 3, mesh=mesh, **jax.tree.map(order.reorder, mask)).array

    def in_slots(mask):
        slots, ranges = jax.tree.map(lambda each: part.take(each[0]), (x, mask))
        return dynamic_attention(slots, slots, slots, part, mesh=mesh, **ranges)

    for call in (
        partial(jax.shard_map(on_shards, mesh=mesh, in_specs=split, out_specs=split), x),
        in_order,
        in_slots,
        lambda mask: varlen_attention(x[0], x[0], x[0], [0, 4], **mask),
    ):
        assert np.isnan(jax.jit(call)(mask)).all()
    with pytest.raises(ValueError, match="make it outside jit"):
        TokenOrder.dealt(devices=2, **mask)


def test_the_traced_check_of_a_tree_accepts_just_the_depth_first_ones():
    def is_depth_first(parents):
        path = []
        for token, parent in enumerate(parents):
            if parent >= 0 and parent not in path:
                return False
            path = [*path[: path.index(parent) + 1], token] if parent >= 0 else [token]
        return True

    rows = list(itertools.product(range(-1, 7), repeat=6))
    stops = np.asarray(jax.jit(masks.tree)(np.array(rows))["key_range"].stop)
    np.testing.assert_array_equal(stops[:, 0] != INVALID, list(map(is_depth_first, rows)))
    assert (stops[:, 0] != INVALID).sum() == 132  # the number of ordered forests of six nodes


def test_wide_integers_are_not_cut_to_32_bits():
    for dtype in (np.int64, np.uint64):
        spans = masks.bidirectional_spans(np.array([[0, 0, 2**32, 2**32]], dtype))
        assert spans["key_range"].stop.tolist() == [[2, 2, 4, 4]]
    assert masks.bidirectional_spans(np.array([[2**31, 2**31, -(2**32), -(2**32)]]))["key_range"].stop.tolist() == [
        [2, 2, 3, 4]
    ]
    assert masks.tree_positions(np.array([[-1, 0, -(2**32), 2]])).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("name", examples(64))
def test_the_count_of_live_tiles_is_that_of_the_block_map(name):
    ranges = {"key_range": None, "query_range": None} | examples(1200, 50)[name]
    packed = np.repeat([[4, -1, 0, 9, -1]], [500, 90, 13, 560, 37], axis=1)
    for ids, mask, size in itertools.product([None, packed], [Mask(), Mask(300, 0)], [1, 8, 1200]):
        labels = whole_row_labels(ids, **ranges, reason="")
        expected = np.logical_or(*block_map(mask, *labels, size, size))[0].sum(1)
        np.testing.assert_array_equal(count_live_tiles(mask, *labels, size), expected)


@pytest.mark.parametrize("name", ["chunks", "sink_window", "prefix_lm", "tree"])
def test_dealing_ten_times_the_tokens_judges_about_ten_times_the_tiles(name, monkeypatch):
    judged, classify = [], Mask.classify

    def counted(*arguments):
        live, full = classify(*arguments)
        judged.append(live.size)
        return live, full

    def work(length):
        index = np.arange(length, dtype=np.int32)[None]
        ranges = {
            "chunks": {"key_range": (index // 8192 * 8192, None)},
            "sink_window": {"query_range": (None, np.where(index < 4, length, index + 8192))},
            "prefix_lm": {"key_range": (None, np.maximum(index + 1, length // 4))},
            "tree": {"query_range": (None, np.where(index < length // 2, length, (index // 8192 + 1) * 8192))},
        }
        judged.clear()
        TokenOrder.dealt(devices=8, is_causal=name != "prefix_lm", **ranges[name])
        return sum(judged)

    monkeypatch.setattr(Mask, "classify", counted)
    assert 5 < work(1_000_000) / work(100_000) < 13
