"""Each function of `jaxcp.masks` against a dense mask that is built from its definition, and ranges in the API."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxcp import Scheduler, TokenOrder, attention, dynamic_attention, masks, ring_attention, varlen_attention
from jaxcp.attn.balance import tile_size
from jaxcp.attn.block_map import block_map
from jaxcp.attn.checks import whole_row_labels
from jaxcp.attn.masks import Mask
from tests.cases import Case, assert_close, cpu_mesh, in_ranges, outputs_and_gradients
from tests.instruments.attention_memory import masked_temporary_bytes
from tests.instruments.balance import busiest_over_mean
from tests.instruments.masks import examples

LENGTH = 48
IDS = np.repeat([[0, 1, 2, -1], [5, 5, 3, 4]], [14, 2, 26, 6], axis=1)
ONE_DOCUMENT = np.zeros((2, LENGTH), int)


def documents(ids):
    for row, own in enumerate(ids):
        for value, run in itertools.groupby(range(len(own)), own.__getitem__):
            if value >= 0:
                yield row, list(run)


def by_definition(ids, sees):
    """`sees(row, tokens, i, j)` decides the i-th and the j-th of a document's tokens."""
    visible = np.zeros((*ids.shape, ids.shape[1]), bool)
    for row, tokens in documents(ids):
        for i, j in itertools.product(range(len(tokens)), repeat=2):
            visible[row, tokens[i], tokens[j]] = sees(row, tokens, i, j)
    return visible


def random_tree(rng, ids):
    parents = np.full(ids.shape, -1)
    for row, tokens in documents(ids):
        path = []
        for token in tokens:
            path = path[: rng.integers(len(path) + 1)] if rng.random() < 0.25 else path
            parents[row, token] = path[-1] if path else -1
            path = [*path, token]
    return parents


def path_to(token, parents):
    return [] if token < 0 else [*path_to(parents[token], parents), token]


def diffusion(size, half, i, j):
    own, other = i % half // size, j % half // size
    if i < half:
        return own == other if j < half else other < own
    return j >= half and other <= own


def helper_and_definition(name, ids, rng):
    size, spans = int(rng.integers(1, 9)), np.repeat(rng.integers(-2, 2, (2, LENGTH // 3)), 3, axis=1)
    parents, is_prefix = random_tree(rng, ids), np.zeros(ids.shape, bool)
    for row, tokens in documents(ids):
        is_prefix[row, tokens[: rng.integers(len(tokens) + 1)]] = True

    def in_one_span(row, tokens, i, j):
        return spans[row, tokens[i]] >= 0 and len(set(spans[row, tokens[i : j + 1]])) == 1

    def on_path(window, row, tokens, i, j):
        return tokens[j] in path_to(tokens[i], parents[row])[-window:]

    return {
        "prefix_lm": (masks.prefix_lm, [is_prefix], lambda r, t, i, j: j <= i or is_prefix[r, t[j]]),
        "spans": (masks.bidirectional_spans, [spans], lambda r, t, i, j: j <= i or in_one_span(r, t, i, j)),
        "block_causal": (partial(masks.block_causal, size), [], lambda r, t, i, j: j // size <= i // size),
        "chunks": (partial(masks.chunks, size), [], lambda r, t, i, j: j <= i and j // size == i // size),
        "sinks": (partial(masks.sink_window, 3, size), [], lambda r, t, i, j: j <= i and (j < 3 or i - j < size)),
        "diffusion": (partial(masks.block_diffusion, size), [], lambda r, t, i, j: diffusion(size, len(t) // 2, i, j)),
        "tree": (masks.tree, [parents], partial(on_path, LENGTH)),
        "tree with a window": (partial(masks.tree, window=size), [parents], partial(on_path, size)),
    }[name]


HELPERS = "prefix_lm", "spans", "block_causal", "chunks", "sinks", "diffusion", "tree", "tree with a window"


@pytest.mark.parametrize("name", HELPERS)
def test_each_helper_is_its_definition(name):
    for seed, ids in enumerate([IDS, IDS, IDS[::-1], ONE_DOCUMENT]):
        helper, arrays, sees = helper_and_definition(name, ids, np.random.default_rng(seed))
        if ids is ONE_DOCUMENT:
            found = helper(*arrays) if arrays else helper(length=LENGTH)
        else:
            found = (helper if seed else jax.jit(helper))(*arrays, ids)
        dense = in_ranges(LENGTH, LENGTH, **jax.tree.map(np.asarray, found))
        np.testing.assert_array_equal(np.broadcast_to(dense, (2, LENGTH, LENGTH)), by_definition(ids, sees))


def test_a_tree_on_a_ring_equals_its_paths_run_one_by_one():
    parents = np.array([[-1, 0, 1, 2, 3, 2, 5, 6, 5, 0, 9, -1, 11, 11]])
    case = Case(batch=1, length=parents.shape[1])
    inputs, (dout, _) = case.arrays()
    positions = masks.tree_positions(parents)

    def by_position(x, positions):  # stands in for RoPE
        return x * jnp.cos(positions)[..., None, None]

    def as_tree(q, k, v):
        q, k = by_position(q, positions), by_position(k, positions)
        return [ring_attention(q, k, v, mesh=cpu_mesh(3), **masks.tree(parents))]

    def as_paths(q, k, v):
        outs, done = [], 0
        for leaf in sorted(set(range(parents.shape[1])) - set(parents[0])):
            path = np.array(path_to(leaf, parents[0]))
            own = [by_position(x[:, path], jnp.arange(len(path))) for x in (q, k)]
            outs.append(jax.nn.dot_product_attention(*own, v[:, path], is_causal=True)[:, path >= done])
            done = leaf + 1
        return [jnp.concatenate(outs, axis=1)]

    found, expected = (outputs_and_gradients(each, inputs, [dout]) for each in (as_tree, as_paths))
    assert_close(found, expected, 1e-5, ["out", "dq", "dk", "dv"])


@pytest.mark.parametrize("name", examples(64))
def test_the_block_map_is_exact_for_each_helper_whose_parts_are_whole_tiles(name):
    mask, tile = jax.tree.map(np.asarray, examples(512)[name]), 8
    tiles = block_map(Mask(), *whole_row_labels(None, mask.get("key_range"), mask.get("query_range"), ""), tile, tile)
    dense = in_ranges(512, 512, **mask).reshape(1, 64, tile, 64, tile)
    np.testing.assert_array_equal(tiles.full, dense.all((2, 4)))
    np.testing.assert_array_equal(tiles.partial | tiles.full, dense.any((2, 4)))


def test_twenty_batches_with_different_ranges_compile_once():
    (q, k, v), _ = Case(length=LENGTH).arrays()
    attend = jax.jit(lambda mask: ring_attention(q, k, v, mesh=cpu_mesh(2), **mask))
    for seed in range(20):
        mask = masks.tree(random_tree(np.random.default_rng(seed), ONE_DOCUMENT))
        dense = in_ranges(LENGTH, LENGTH, **mask)[:, None]
        np.testing.assert_allclose(attend(mask), jax.nn.dot_product_attention(q, k, v, mask=dense), atol=1e-5)
    assert attend._cache_size() == 1


def test_ranges_that_are_empty_reversed_or_beyond_the_row():
    zeros, v = np.zeros((1, 5, 1, 1), np.float32), np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    start, stop = np.array([[2, 4, -(2**40), 3, 2**40]]), np.array([[2, 1, 2, 2**63 - 1, 2**41]])
    out, lse = attention(zeros, zeros, v, key_range=(start, stop), return_lse=True)
    np.testing.assert_allclose(out.ravel(), [0, 0, 0.5, 3.5, 0])
    np.testing.assert_allclose(np.exp(lse).ravel(), [0, 0, 2, 2, 0], rtol=1e-6)
    for dtype in (np.uint8, np.int8, np.uint32):
        largest = np.full((1, 5), np.iinfo(dtype).max, dtype)
        out = jax.jit(lambda stop: attention(zeros[:, :2], zeros, v, query_range=(None, stop)))(largest)
        np.testing.assert_allclose(out.ravel(), [2, 2])


def test_ranges_may_be_ordered_or_shards_and_work_under_vmap_on_explicit_axes_and_in_fp8():
    case, mesh = Case(is_causal=False), cpu_mesh(4)
    (q, k, v), _ = case.arrays()
    mask = masks.block_diffusion(3, IDS)
    dense = in_ranges(LENGTH, LENGTH, **mask)
    expected = jax.nn.dot_product_attention(q, k, v, mask=dense[:, None]) * dense.any(2)[..., None, None]

    order = TokenOrder.dealt(devices=4, **mask)
    in_order = jax.tree.map(order.reorder, mask)
    found = {"ordered": ring_attention(*map(order.reorder, (q, k, v)), mesh=mesh, **in_order).restore()}
    split = P(None, "sequence")
    on_shards = jax.shard_map(
        lambda qkv, mask: ring_attention(*qkv, **mask), mesh=mesh, in_specs=split, out_specs=split
    )
    found["shard_map"] = jax.jit(on_shards)((q, k, v), mask)
    one_by_one = jax.vmap(lambda qkv, mask: ring_attention(*qkv, mesh=mesh, **mask))
    found["vmap"] = one_by_one(*jax.tree.map(lambda x: x[:, None], ((q, k, v), mask)))[:, 0]
    with jax.set_mesh(jax.make_mesh((4,), ("sequence",), (AxisType.Explicit,), devices=mesh.devices.tolist())):
        inputs = jax.device_put((q, k, v, IDS), split)
        found["explicit"] = jax.jit(lambda *x: ring_attention(*x[:3], **masks.block_diffusion(3, x[3])))(*inputs)
    for name, out in found.items():
        np.testing.assert_allclose(out, expected, atol=1e-5, err_msg=name)

    in_fp8 = (ring_attention(q, k, v, mesh=cpu_mesh(devices), quantize="fp8", **mask) for devices in (4, 1))
    np.testing.assert_allclose(*in_fp8, atol=1e-5)


def test_varlen_attention_counts_ranges_over_the_whole_sequence():
    case = Case(batch=1, length=30, key_length=41, is_causal=False, ranges="kKqQ", seed=3)
    (q, k, v), _ = case.arrays()
    query_ends, key_ends, ranges = [0, 4, 20, 30], [0, 15, 22, 41], case.range_options()
    ids = [np.searchsorted(ends, np.arange(ends[-1]), "right") for ends in (query_ends, key_ends)]
    dense = in_ranges(30, 41, **ranges) & (ids[0][:, None] == ids[1])
    expected = jax.nn.dot_product_attention(q, k, v, mask=dense[:, None]) * dense.any(2)[..., None, None]
    unbatched = jax.tree.map(lambda x: x[0], ranges)
    found = varlen_attention(q[0], k[0], v[0], query_ends, key_ends, mesh=cpu_mesh(2), strategy="ring", **unbatched)
    assert dense.any(2).sum() >= 5
    np.testing.assert_allclose(found, expected[0], atol=1e-5)


def test_dynamic_attention_counts_ranges_over_the_steps_documents():
    lengths = [26, 3, 12, 7]
    ids = np.repeat(np.arange(4), lengths)[None]
    (q, k, v), _ = Case(batch=1, length=LENGTH).arrays()
    ranges = masks.tree(random_tree(np.random.default_rng(0), ids))
    expected = jax.nn.dot_product_attention(q, k, v, mask=in_ranges(LENGTH, LENGTH, **ranges)[:, None])
    for part in Scheduler(4, 8).plan(lengths):
        inputs, own = jax.tree.map(lambda x, part=part: part.take(x[0]), ((q, k, v), ranges))
        found = dynamic_attention(*inputs, part, mesh=cpu_mesh(4), **own)
        np.testing.assert_allclose(found, part.take(expected[0]), atol=1e-5)


@pytest.mark.parametrize("name", examples(64))
def test_both_ways_of_dealing_balance_each_helper(name):
    ratios = busiest_over_mean(examples(65_536)[name], 65_536, devices=8)
    assert max(ratios["plain arrays"][0], ratios["dealt"][0]) <= 1.05


@pytest.mark.parametrize(("length", "devices"), [(8192, 8), (16_384, 4), (24_576, 8)])
def test_dealing_plain_arrays_makes_no_more_live_tiles(length, devices):
    assert busiest_over_mean(masks.chunks(512, length=length), length, devices)["plain arrays"][2] == 1


def test_a_device_deals_whole_tiles_of_a_kernel_or_none():
    sizes = {(16_384, 8): 512, (8192, 64): 128, (9216, 8): 128, (900, 8): 128, (1536, 8): 128, (1024, 32): None}
    assert {problem: tile_size(*problem) for problem in sizes} == sizes


@pytest.mark.slow
def test_a_ring_that_pads_its_tokens_to_deal_them():
    case = Case(batch=1, length=900, ranges="kKqQ")
    case.check(case.bound(ring_attention, mesh=cpu_mesh(2)))


def test_the_parents_of_padding_are_ignored():
    ids = np.array([[0, 0, 1, 1, -1, -1]])
    found = in_ranges(6, 6, **masks.tree(np.array([[-1, 0, -1, 2, 0, 0]]), ids))
    np.testing.assert_array_equal(found, in_ranges(6, 6, segment_ids=ids) & np.tri(6, dtype=bool))


@pytest.mark.slow
def test_block_causal_takes_the_memory_of_causal():
    assert masked_temporary_bytes(masks.block_causal(512, length=32_768)) <= 1.1 * masked_temporary_bytes({})


def test_the_picture_shows_each_kind_of_tile(tmp_path):
    figure = masks.draw(tmp_path / "mask.png", tile=2, **masks.prefix_lm(np.array([[1, 1, 0, 0, 0]], bool)))
    expected = [[3, 3, 0, 0, 0], [3, 3, 0, 0, 0], [3, 3, 2, 1, 0], [3, 3, 2, 2, 0], [2, 2, 2, 2, 2]]
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), expected)
    assert (tmp_path / "mask.png").read_bytes().startswith(b"\x89PNG")
    assert masks.draw(**masks.chunks(4096, length=100_000)).axes[0].images[0].get_array().shape[0] <= 1024


X = np.zeros((2, 8, 2, 4), np.float32)
ENDS = np.zeros((2, 8), int)
attend = partial(attention, X, X, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(attend, key_range=ENDS), r"key_range is a ndarray, but must be a pair \(start, stop\)"),
        (partial(attend, key_range=(0, ENDS)), "key_range's start is 0, but must be an array.*pass None"),
        (partial(attend, query_range=(None, ENDS * 1.0)), "query_range's stop is float64, but must be an array of int"),
        (partial(attend, key_range=(ENDS[:, :7], None)), r"has shape \(2, 7\), but must be \[batch, seq\] = \(2, 8\)"),
        (partial(attend, key_range=(ENDS[0], None)), r"key_range's start has shape \(8,\)"),
        (partial(attend, key_range=(None, TokenOrder.zigzag(8, 1).reorder(ENDS))), "stop is Ordered, but q, k and v"),
        (partial(attend, mask=masks.chunks(2, length=8)), r"mask is dict.*as \*\*keywords"),
        (partial(attend, key_range=(ENDS, None), strategy="halo"), "strategy='halo' needs a window"),
        (partial(attend, masks.chunks(2, length=8)), r"bias is dict.*as \*\*keywords"),
        (partial(attention, X[:, :1], X, X, **masks.sink_window(1, 2, length=8)), "key_range's stop has shape"),
        (partial(masks.chunks, 4, 16), "pass length=16"),
        (partial(masks.chunks, 4, np.array([[0, -1, 1, -1, 0]])), r"segment_ids\[0\] has the id 0 in separate places"),
        (partial(masks.chunks, 4), "exactly one of segment_ids and length"),
        (partial(masks.chunks, 4, ENDS, length=8), "exactly one of segment_ids and length"),
        (partial(masks.block_causal, 0, length=8), "size=0 must be a whole number from 1 on"),
        (partial(masks.sink_window, -1, 4, length=8), "sink_tokens=-1 must be a whole number from 0 on"),
        (partial(masks.block_diffusion, 2, np.array([[0, 0, 0, 1]])), "a document has an odd length"),
        (partial(masks.prefix_lm, ENDS), "is_prefix is int64, but must be an array of booleans"),
        (partial(masks.tree, ENDS[0]), r"parents has shape \(8,\), but must be \[batch, seq\]"),
        (partial(masks.tree, np.array([[-1, 0, 0, 1]])), r"parents\[0, 3\]=1 is neither the token before it nor"),
        (partial(masks.tree, np.array([[-1, 0, -1, 0]])), r"parents\[0, 3\]=0 is neither"),
        (partial(masks.tree, np.array([[0, 0]])), r"parents\[0, 0\]=0 is neither"),
        (partial(masks.tree, np.array([[-1, 0]]), ENDS), "segment_ids has shape"),
        (partial(TokenOrder.dealt, devices=2, is_causal=True), "there are no segment_ids and no ranges"),
        (partial(TokenOrder.dealt, ENDS, 2), "is_causal is missing"),
        (partial(jax.jit(lambda x: TokenOrder.dealt(devices=2, key_range=(x, None))), ENDS), "start is traced"),
        (partial(masks.draw, segment_ids=ENDS, row=2), "row=2 is not one of the mask's 2 rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
