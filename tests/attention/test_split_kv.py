"""Few queries over many keys, merging of results, and the arguments that `jax.nn.dot_product_attention` takes."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxcp import TokenOrder, attention, choose_strategy, merge_attention, ring_attention
from jaxcp.attn.kernels.xla import XlaKernel
from tests.cases import Case, assert_close, cpu_mesh, outputs_and_gradients
from tests.instruments.traffic import split_kv_bytes


def test_auto_takes_split_kv_for_few_queries_and_only_then():
    def choice(queries, keys):
        q, k = (jax.ShapeDtypeStruct((1, *shape, 128), "bfloat16") for shape in [(queries, 32), (keys, 8)])
        return choose_strategy(q, k, k, mesh=cpu_mesh(8), is_causal=True).strategy

    assert [choice(1, 8192), choice(128, 65_536)] == ["split_kv"] * 2
    assert "split_kv" not in [choice(8192, 8192), choice(4096, 8192)]


def test_its_traffic_does_not_depend_on_the_number_of_keys():
    assert 0 < split_kv_bytes(8192) == split_kv_bytes(81_920) < split_kv_bytes(8192, strategy="ring") / 100


def test_one_query_reaches_the_kernel_as_one_row_for_each_head_of_a_group(monkeypatch):
    shapes, usual = [], XlaKernel.forward
    monkeypatch.setattr(XlaKernel, "forward", lambda *x: (shapes.append(x[1].q.shape), usual(*x))[1])
    case = Case(length=1, key_length=77, heads=8, kv_heads=2, bias="hq", sinks=True, alibi=True, window=(50, 0))
    case.check(case.bound(attention, mesh=cpu_mesh(4), strategy="split_kv"))
    assert set(shapes) == {(2, 4, 2, 16)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_merging_the_parts_gives_attention_over_all_keys(dtype):
    """The first queries see no key in the later parts, and padding sees none in any."""
    case = Case(length=30, packed=True, dtype=dtype)

    def in_parts(q, k, v):
        bounds = np.repeat([0, 7, 19, 30], 30).reshape(4, 1, 30)
        return merge_attention([case.bound(attention, key_range=(*bounds[i : i + 2],))(q, k, v) for i in range(3)])

    case.check(in_parts)


def test_merging_ordered_parts_and_parts_whose_empty_rows_hold_nan():
    order, rng = TokenOrder.zigzag(6, 2), np.random.default_rng(0)
    out, lse = rng.normal(size=(1, 6, 2, 3)).astype(np.float32), rng.normal(size=(1, 6, 2)).astype(np.float32)
    parts = [(out, lse), (out * np.nan, lse - np.inf), (3 * out, lse)]
    found = merge_attention(jax.tree.map(order.reorder, parts))
    assert_close([x.restore() for x in found], [2 * out, lse + np.log(2)], 1e-6, ["out", "lse"])


OUT, LSE = np.zeros((1, 4, 2, 3), np.float32), np.zeros((1, 4, 2), np.float32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "one or more"),
        ([OUT, OUT], "get each with return_lse=True"),
        ([(OUT, LSE), (OUT[:, :2], LSE)], r"parts\[1\]'s out has shape \(1, 2, 2, 3\)"),
        ([(OUT, LSE.swapaxes(1, 2))], r"parts\[0\]'s lse has shape \(1, 2, 4\), but must be \(1, 4, 2\)"),
        ([(OUT, None)], "lse is NoneType, but must be an array of floats"),
        ([(TokenOrder.zigzag(4, 2).reorder(OUT), LSE)], "is a plain array"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_attention(parts)


@pytest.mark.parametrize(
    ("mask_shape", "has_bias"), [((2, 4, 21, 21), True), ((21, 21), False), ((2, 1, 1, 21), True), ((4, 1, 21), False)]
)
def test_it_takes_what_jax_nn_takes(mask_shape, has_bias):
    case, rng = Case(length=21, bias="hqk"), np.random.default_rng(0)
    (*qkv, _), (dout, _) = case.arrays()
    mask, bias = rng.random(mask_shape) < 0.7, rng.normal(size=(1, 4, 21, 21)).astype(np.float32)
    mask[..., 0] = True  # jax.nn gives the mean of all values to a query that sees none
    lengths = {"query_seq_lengths": np.int32([21, 9]), "key_value_seq_lengths": np.int32([13, 21])}

    def results(function):
        def attend(q, k, v, bias):
            return [function(q, k, v, bias if has_bias else None, mask, is_causal=True, **lengths)]

        return outputs_and_gradients(attend, (*qkv, bias), [dout])

    ours = results(partial(ring_attention, mesh=cpu_mesh(3)))
    assert_close(ours, results(jax.nn.dot_product_attention), 1e-5, ["out", "dq", "dk", "dv", "bias"])


@pytest.mark.parametrize("strategy", ["auto", pytest.param("halo", marks=pytest.mark.slow)])
def test_new_tokens_align_with_the_filled_part_of_a_cache(strategy):
    (q, k, v), _ = Case(length=24).arrays()
    options = {"is_causal": True, "local_window_size": (4, 0)}
    whole = jax.nn.dot_product_attention(q, k, v, **options)
    new, filled = np.int32([3, 2]), np.int32([7, 20])
    latest = np.stack([q[0, 4:7], q[1, 18:21]])
    options |= {"query_seq_lengths": new, "key_value_seq_lengths": filled, "implementation": None}
    found = attention(latest, k, v, mesh=cpu_mesh(4), strategy=strategy, **options)
    np.testing.assert_allclose(found[0], whole[0, 4:7], atol=1e-5)
    np.testing.assert_allclose(found[1], whole[1, 18:21].at[2].set(0), atol=1e-5)


def test_a_bias_and_a_mask_may_be_split_along_different_explicit_axes():
    (q, k, v), _ = Case(length=8).arrays()
    mesh = jax.make_mesh((2,), ("sequence",), (jax.sharding.AxisType.Explicit,))
    bias, mask = np.random.default_rng(0).standard_normal((1, 1, 8, 8), np.float32), np.tri(8, dtype=bool)[None, None]
    specs = jax.P(None, None, "sequence"), jax.P(None, None, None, "sequence")
    split = (jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip((bias, mask), specs, strict=True))
    expected = jax.nn.dot_product_attention(q, k, v, bias, mask)
    np.testing.assert_allclose(attention(q, k, v, *split, mesh=mesh), expected, atol=1e-5)


def test_the_unfilled_part_of_a_cache_may_hold_anything_in_any_order():
    (q, k, v), _ = Case(length=1, key_length=24).arrays()
    filled = np.int32([5, 17])
    is_filled = np.arange(24) < filled[:, None]
    expected = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=filled)
    k, v = (np.where(is_filled[..., None, None], x, np.nan) for x in (k, v))
    ordered = TokenOrder.striped(1, 4).reorder(q), *map(TokenOrder.striped(24, 4).reorder, (k, v))
    for options in [{"key_value_seq_lengths": filled}, {"mask": is_filled[:, None, None]}]:
        np.testing.assert_allclose(attention(q, k, v, mesh=cpu_mesh(4), **options), expected, atol=1e-5)
        np.testing.assert_allclose(attention(*ordered, mesh=cpu_mesh(4), **options).restore(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((4, 4))}, "mask is float64, but must be an array of booleans"),
        ({"mask": np.ones((4, 5), bool)}, r"mask has shape \(4, 5\), but must broadcast"),
        ({"query_seq_lengths": np.array([1, 2])}, r"query_seq_lengths has shape \(2,\), but must be \[batch\]"),
        ({"key_value_seq_lengths": 3}, "key_value_seq_lengths is int, but must be an array of integers"),
    ],
)
def test_bad_masks_and_lengths(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(OUT, OUT, OUT, **options)
