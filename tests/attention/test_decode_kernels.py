"""The decode kernels beside dense attention in NumPy, and the choice between them."""

import faulthandler
import sys
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.kernels.accuracy import TOLERANCES, most_apart
from jaxcp.kernels.cards import AMPERE, HAS_MMA_SYNC, HOPPER, nvidia_capability
from jaxcp.ops.decode import registry
from jaxcp.ops.decode.contract import CachedKeys, DecodeCall
from jaxcp.ops.decode.mosaic import MosaicKernel
from jaxcp.ops.decode.registry import (
    DECODE,
    against_plain_decoding,
    choose_decode_kernel,
    passes,
    random_cache,
    random_queries,
    whole_attention,
)
from jaxcp.ops.decode.settings import parts_for, setting_for
from jaxcp.ops.decode.xla import XlaKernel
from tests.attention.test_delta_kernels import A100, H100
from tests.skips import skip_without_mma_sync, skip_without_mosaics_interpreter

PLAIN = DecodeCall("bfloat16", 128, 128, 128**-0.5)
CALLS = {
    "64": DecodeCall("float16", 64, 64, 0.125, soft_cap=3.0),
    "80": DecodeCall("bfloat16", 80, 80, 0.11),
    "96": DecodeCall("float16", 96, 96, 0.1),
    "128": PLAIN,
    "256": DecodeCall("bfloat16", 256, 256, 1 / 16, soft_cap=50.0),
    "512": DecodeCall("bfloat16", 512, 512, 1.0),
    "latent": DecodeCall("bfloat16", 576, 512, 192**-0.5, values_are_in_keys=True),
}
INTERPRETED = {"hopper": HOPPER, "ampere": AMPERE, "blackwell": (10, 0)}


def interpreted(*case, in_ci=False):
    return pytest.param(*case, marks=[pytest.mark.every_jax, pytest.mark.slow if in_ci else pytest.mark.exhaustive])


def on_a_gpu(*case):
    return pytest.param("on a gpu", *case, marks=pytest.mark.gpu)


def kernel_of_form(form, monkeypatch, call):
    if form.startswith("plain"):
        return XlaKernel(block_values=1 if form == "plain blocks" else 2**30)
    if form in INTERPRETED:
        skip_without_mosaics_interpreter()
        from tests.mosaic_interpreter import teach

        teach(monkeypatch, is_fused=False)
        return MosaicKernel(interpret=True, capability=INTERPRETED[form])
    card = jax.devices()[0]
    if reason := DECODE.obstacle("mosaic", card, call):
        pytest.skip(f"mosaic {reason}")
    if form == "on a gpu":
        return DECODE.make("mosaic", card, call)
    skip_without_mma_sync()
    if nvidia_capability(card) != HOPPER:
        pytest.skip("a Hopper GPU can also run Blackwell's form")
    return MosaicKernel(capability=INTERPRETED["blackwell"])


@pytest.fixture
def kernel_for(request, monkeypatch):
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)  # a deadlock hangs, on a card or off it
    yield partial(kernel_of_form, request.param, monkeypatch)
    faulthandler.cancel_dump_traceback_later()


def assert_is_dense_attention(found, q, keys, call):
    for row, (start, stop) in enumerate(zip(keys.start.tolist(), keys.stop.tolist(), strict=True)):
        out, lse = (np.asarray(x)[row] for x in found)
        if start >= stop:
            assert np.isneginf(lse).all() and not out.any()
            continue
        slots = np.arange(start, stop) % keys.k.shape[3]
        k = np.asarray(keys.k)[int(keys.layer), row][:, slots].astype(np.float64)
        v = k[..., : call.value_dim] if keys.v is None else np.asarray(keys.v)[int(keys.layer), row][:, slots]
        logits = call.scale * np.asarray(q)[row].astype(np.float64) @ k.swapaxes(1, 2)
        weights = np.exp(call.soft_cap * np.tanh(logits / call.soft_cap) if call.soft_cap else logits)
        expected = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)
        errors = np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors.max() < TOLERANCES[call.dtype] / 4, row
        np.testing.assert_allclose(lse, np.log(weights.sum(-1)), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("kernel_for", "name", "queries"),
    [
        ("plain", "latent", 3),
        ("plain blocks", "64", 4),
        interpreted("hopper", "64", 4, in_ci=True),
        interpreted("hopper", "latent", 9, in_ci=True),
        interpreted("hopper", "64", 136),
        *(interpreted("hopper", name, 1) for name in ("80", "96", "128", "256", "512")),
        interpreted("hopper", "latent", 128),
        *(interpreted(card, *case) for card in ("ampere", "blackwell") for case in [("64", 72), ("256", 8)]),
        *(on_a_gpu(name, queries) for name in CALLS for queries in (1, 128)),
        on_a_gpu("128", 32),
        pytest.param("with mma.sync on a gpu", "128", 4, marks=pytest.mark.gpu),
    ],
    indirect=["kernel_for"],
)
def test_a_kernel_gives_dense_attention_over_each_rows_range(kernel_for, name, queries):
    """The first range goes round the whole buffer, so it begins and ends inside the same step."""
    call = CALLS[name]
    keys = random_cache(call, [(700, 1020), (63, 65), (130, 7)], slots=320, kv_heads=1)
    q = random_queries(call, keys, queries)
    assert_is_dense_attention(whole_attention(kernel_for(call), q, keys, call), q, keys, call)


@pytest.mark.parametrize(
    ("kernel_for", "queries"),
    [
        ("plain blocks", 2),
        interpreted("hopper", 65, in_ci=True),
        *(interpreted(card, 2) for card in INTERPRETED),
        on_a_gpu(2),
        on_a_gpu(65),
    ],
    indirect=["kernel_for"],
)
def test_a_part_with_more_steps_than_stages_reads_its_own_head(kernel_for, queries, monkeypatch):
    monkeypatch.setattr("jaxcp.ops.decode.mosaic.parts_for", lambda *_: 1)
    call = CALLS["64"]
    keys = random_cache(call, [(2**31 - 400, 2**31 - 1)], slots=448)
    q = random_queries(call, keys, queries)
    assert_is_dense_attention(whole_attention(kernel_for(call), q, keys, call), q, keys, call)


@pytest.mark.parametrize("kernel_for", ["plain blocks", on_a_gpu()], indirect=True)
@pytest.mark.parametrize("ranges", [[(0, 0), (5, 5)], [(0, 1), (0, 256)], [(3, 9), (1000, 1100)], [(64, 128), (9, 0)]])
def test_the_probe_gives_the_mean_slot_of_the_visible_keys(kernel_for, ranges):
    call = DecodeCall("float16", 64, 64, 1.0)
    v = jnp.broadcast_to(jnp.arange(256, dtype="float16")[:, None], (1, 2, 1, 256, 64))
    keys = CachedKeys(jnp.ones_like(v), v, 0, *jnp.int32(ranges).T)
    out, lse = whole_attention(kernel_for(call), jnp.zeros((2, 1, 1, 64), "float16"), keys, call)
    seen = [np.arange(*each) % 256 for each in ranges]
    np.testing.assert_allclose(out[:, 0, 0, 0], [each.mean() if len(each) else 0 for each in seen], rtol=1e-5)
    np.testing.assert_allclose(np.exp(lse[:, 0, 0]), list(map(len, seen)), rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_for", ["on a gpu"], indirect=True)
def test_the_last_layer_of_a_cache_of_more_than_2_to_the_32_elements_is_read(kernel_for):
    """The values are in the keys, which halves the memory. That is 9 GB."""
    call = PLAIN._replace(values_are_in_keys=True)
    kernel = kernel_for(call)
    layer = jax.random.normal(jax.random.key(0), (1, 1, 8, 2**18, 128), "bfloat16")
    alone = CachedKeys(layer, None, 0, jnp.int32([5]), jnp.int32([2**18]))
    stacked = alone._replace(k=jnp.pad(layer, [(16, 0), *[(0, 0)] * 4]), layer=16)
    q = random_queries(call, alone, 4)
    expected = whole_attention(XlaKernel(block_values=2**25), q, alone, call)
    found = whole_attention(kernel, q, stacked, call)
    assert np.abs(found.out - expected.out).max() < TOLERANCES["bfloat16"] * np.abs(expected.out).max()


@pytest.mark.parametrize("kernel_for", [interpreted("hopper"), on_a_gpu()], indirect=True)
def test_the_kernel_passes_its_check(kernel_for):
    kernel = kernel_for(PLAIN)
    assert 0 < against_plain_decoding(PLAIN, slots=192 if kernel.interpret else 8192)(kernel) < 1e-2


@pytest.mark.parametrize(
    ("heads", "slots", "parts"),
    [(8, 131_072, 33), (8, 2**20, 264), (8, 256, 2), (512 * 8, 1024, 1), (32 * 8, 131_072, 33)],
)
def test_the_parts_fill_whole_waves_of_an_h100s_264_blocks(heads, slots, parts):
    assert parts_for(HOPPER, setting_for(HOPPER, PLAIN, queries=4), heads, slots) == parts


@pytest.mark.parametrize(
    ("device", "call", "reason"),
    [
        (H100, PLAIN._replace(dtype="float32"), "needs bfloat16 or float16, not float32"),
        (H100, PLAIN._replace(dim=72, value_dim=72), "cannot tile head dims of 72 and 72"),
        (H100, PLAIN._replace(dim=1024, value_dim=512), "too little shared memory"),
        (A100, CALLS["latent"], "at most 256 dims" if HAS_MMA_SYNC else "needs JAX 0.11.2"),
    ],
)
def test_what_the_kernel_cannot_take_goes_to_the_plain_form(device, call, reason):
    assert choose_decode_kernel("auto", device, call).name == "xla"
    assert reason in DECODE.obstacle("mosaic", device, call)


def test_nothing_runs_for_an_absent_card(monkeypatch):
    monkeypatch.setattr(registry, "passes", None)
    assert {choose_decode_kernel("auto", H100, call).name for call in CALLS.values()} == {"mosaic"}
    assert choose_decode_kernel("xla", H100, PLAIN).name == "xla"


@dataclass(frozen=True)
class MissesTheLastKey(XlaKernel):
    def attend(self, q, keys, call):
        return super().attend(q, keys._replace(stop=keys.stop - 1), call)


def test_the_check_sees_one_missing_key():
    call = DecodeCall("bfloat16", 16, 16, 0.25)
    assert against_plain_decoding(call, slots=128)(MissesTheLastKey()) > most_apart("bfloat16")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU cannot compile the kernel")
def test_a_kernel_that_does_not_compile_gives_way_with_one_note_even_inside_a_trace(monkeypatch, capsys):
    monkeypatch.setattr(registry, "_is_present", lambda _: True)
    call = DecodeCall("bfloat16", 16, 16, 0.25)
    names = []
    for _ in range(2):
        jax.eval_shape(lambda: names.append(choose_decode_kernel("auto", H100, call).name))
    assert names == ["xla"] * 2
    assert capsys.readouterr().err.count("note: the mosaic kernel for decoding fails (") == 1
    assert jax.eval_shape(lambda: jnp.zeros(int(passes(XlaKernel(), call)))).shape == (1,)


def test_the_plain_form_sums_its_blocks_in_float32_under_x64():
    call = DecodeCall("float32", 8, 8, scale=1.0)
    keys = random_cache(call, [(3, 200)], slots=256)
    attend = partial(XlaKernel(block_values=1).attend, call=call)
    with jax.enable_x64(True):
        found = jax.eval_shape(attend, random_queries(call, keys, 2), keys)
    assert found.out.dtype == found.lse.dtype == np.float32
