"""Bytes on the wire, counted from lowered programs, and the choices that rest on them."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxcp import TokenOrder, choose_strategy
from jaxcp.attn.placement import neighbours_along
from jaxcp.attn.strategies.choice import Problem, choose
from tests.cases import cpu_mesh
from tests.instruments.layer_traffic import deltanet_bytes, ring_bytes
from tests.instruments.traffic import LAYOUTS, Shape, bytes_sent, formula, leaving_groups


@pytest.mark.parametrize("shape", [Shape(), Shape(heads=9, kv_heads=3, dtype="float32")], ids=["32/8", "9/3"])
@pytest.mark.parametrize("name", [*LAYOUTS, "split_kv"])
def test_each_strategy_sends_what_its_formula_says(name, shape):
    options = LAYOUTS.get(name, {"strategy": name})
    assert bytes_sent(shape, **options).sum(1).max() == pytest.approx(formula(shape, **options), rel=0.1)


@pytest.mark.parametrize("order", [None, "zigzag"])
def test_auto_sends_a_tenth_of_the_rings_bytes_under_a_window(order):
    auto, ring = (bytes_sent(Shape(), order, strategy=name, local_window_size=(512, 0)) for name in ("auto", "ring"))
    assert auto.sum(1).max() < ring.sum(1).max() / 10


def test_groups_keep_most_traffic_inside_them():
    hierarchical, ring = (leaving_groups(bytes_sent(Shape(), **LAYOUTS[name]), 4) for name in ("hierarchical", "ring"))
    assert 0 < hierarchical <= ring / 3


def shapes(heads, kv_heads, length=32_768):
    q, k = (jax.ShapeDtypeStruct((1, length, count, 128), "bfloat16") for count in (heads, kv_heads))
    return q, k, k


@pytest.mark.parametrize(
    ("heads", "kv_heads", "options", "choice"),
    [
        (32, 8, {}, ("ulysses", None)),
        (32, 1, {"is_causal": False}, ("ring", None)),
        (12, 4, {}, ("hierarchical", 4)),
        (9, 3, {}, ("ring", None)),
        (32, 8, {"local_window_size": (512, 0)}, ("halo", None)),
        (32, 8, {"local_window_size": (30_000, 0)}, ("ulysses", None)),
        (12, 4, {"strategy": "hierarchical"}, ("hierarchical", 4)),
    ],
)
def test_the_choice_follows_the_mask_and_the_heads(heads, kv_heads, options, choice):
    assert choose_strategy(*shapes(heads, kv_heads), mesh=cpu_mesh(8), **{"is_causal": True} | options) == choice


def test_auto_avoids_the_halo_in_an_order_that_has_none():
    x = TokenOrder.striped(64, 8).reorder(np.zeros((1, 64, 1, 8), np.float32))
    assert choose_strategy(x, x, x, mesh=cpu_mesh(8), local_window_size=1).strategy == "ring"


def test_between_hosts_the_all_to_all_stays_inside_each():
    problem = Problem(8, 8, queries=512, keys=512, heads=64, kv_heads=8, width=256, itemsize=2, halo=None)
    assert choose("auto", None, problem) == ("ulysses", None)
    assert choose("auto", None, replace(problem, devices_per_host=4)) == ("hierarchical", 4)


@pytest.mark.parametrize(("hosts", "together"), [([0] * 8, 8), ([0] * 4 + [1] * 4, 4), ([0, 1] * 4, 1)])
def test_host_boundaries_are_read_from_the_mesh(hosts, together):
    mesh = SimpleNamespace(
        devices=np.array([[SimpleNamespace(process_index=host) for host in hosts]] * 2),
        axis_names=("data", "sequence"),
        shape={"data": 2, "sequence": 8},
    )
    assert neighbours_along(("sequence",), mesh) == together


def test_the_rings_program_does_not_grow_with_the_devices():
    def lines(devices):
        return Shape(devices=devices).lowered("zigzag", strategy="ring").as_text().count("\n")

    assert lines(64) <= 1.05 * lines(8)


def test_a_recurrence_sends_the_same_at_ten_times_the_length():
    assert deltanet_bytes(81_920, devices=2) == deltanet_bytes(8192, devices=2) > 0


def test_the_latent_ring_sends_under_a_fiftieth_at_deepseeks_sizes():
    assert 0 < 50 * ring_bytes("latent_ring", 1024, 4) < ring_bytes("ring", 1024, 4)
