"""The decode kernel, compiled for cards that are not there."""

import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxcp.attn.merge import merged
from jaxcp.ops.decode.contract import CachedKeys
from jaxcp.ops.decode.registry import choose_decode_kernel
from jaxcp.ops.decode.settings import setting_for
from jaxcp.tools.absent import compile_for
from tests.attention.test_decode_kernels import CALLS, PLAIN
from tests.grids import grid
from tests.instruments.absent import CARDS, absent_mesh
from tests.instruments.usage import kernel_usage
from tests.skips import skip_unless_it_compiles

pytestmark = pytest.mark.every_jax

CACHE = 32, 1, 8, 262_144 + 64  # a stride that is no power of two shows in the PTX as a product


def decoding(mesh, call, queries):
    """A loop that writes a key into each of two layers and attends to it, and the shapes of its arguments."""
    kernel = choose_decode_kernel("auto", mesh.devices[0], call)
    assert kernel.name == "mosaic"

    def step(index, state):
        q, keys = state
        for layer in (0, CACHE[0] - 1):
            corner = tuple(jnp.int32([layer, 0, 0, index, 0]))
            write = partial(lax.dynamic_update_slice, update=q[None, :, :, :1], start_indices=corner)
            k, v = jax.tree.map(write, (keys.k, keys.v))
            keys = keys._replace(k=k, v=v)
            out = merged(kernel.attend(q, keys._replace(layer=layer), call), axis=0).out
            q = q + out.mean(-1, keepdims=True).astype(q.dtype)
        return q, keys._replace(stop=keys.stop + 1)

    def loop(q, keys):
        return lax.fori_loop(jnp.int32(0), keys.stop[0], step, (q, keys))

    def shape(*sizes, dtype=call.dtype):
        split = jax.NamedSharding(mesh, jax.P("sequence"))
        return jax.ShapeDtypeStruct((mesh.size * sizes[0], *sizes[1:]), dtype, sharding=split)

    v = None if call.values_are_in_keys else shape(*CACHE, call.value_dim)
    keys = CachedKeys(shape(*CACHE, call.dim), v, None, shape(1, dtype="int32"), shape(1, dtype="int32"))
    split = jax.shard_map(loop, mesh=mesh, in_specs=jax.P("sequence"), out_specs=jax.P("sequence"))
    return jax.jit(split, donate_argnums=1), shape(*CACHE[1:3], queries, call.dim), keys


def usage_on(card, call, queries):
    """Mosaic compiles for only one kind of card in a process."""
    skip_unless_it_compiles("mosaic", card)
    if card == "h100":
        return _usage_on(card, call, queries)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_usage_on, card, call, queries).result()


def _usage_on(card, call, queries):
    mesh = absent_mesh(card)
    return kernel_usage("mosaic", mesh, *decoding(mesh, call, queries))[0]


@pytest.mark.parametrize(
    ("card", "name", "queries"),
    [
        *grid(["h100"], CALLS, [4, 128], in_ci=[("h100", "latent", 128)]),
        *grid(["a100", "b200", "l4"], ["64", "128", "256"], [32]),
    ],
)
def test_as_many_blocks_as_are_planned_fit_a_multiprocessor_with_no_spills(card, name, queries):
    usage = usage_on(card, CALLS[name], queries)
    setting = setting_for(CARDS[card].capability, CALLS[name], queries)
    assert usage.spilled_bytes == 0 and not usage.serialized_wgmma, usage
    assert setting.resident * (usage.shared_bytes + 1024) <= CARDS[card].shared_memory, usage
    assert setting.resident * setting.warpgroups * 128 * usage.registers <= 65_536, usage


@pytest.mark.exhaustive
def test_the_kernel_compiles_with_64_bit_types():
    with jax.enable_x64():
        assert _usage_on("h100", CALLS["64"], 128).spilled_bytes == 0


@pytest.mark.slow
def test_a_loop_in_a_shard_map_copies_no_part_of_the_cache():
    mesh = absent_mesh("h100", 2)
    compiled = compile_for(mesh, *decoding(mesh, PLAIN, 4))
    text = compiled.as_text()
    assert len(re.findall(r"custom-call\(.*jaxcp_decode", text)) == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22  # one head's keys of one layer are 64 MiB
    of_the_cache = set(re.findall(rf"= bf16\[[\d,]*{CACHE[3]},128\]\S* ([\w-]+)\(", text))
    assert of_the_cache <= {"parameter", "get-tuple-element", "bitcast", "dynamic-update-slice", "fusion"}


@pytest.mark.parametrize("card", grid(["h100", "a100"], in_ci=["h100"]))
def test_no_offset_into_the_cache_has_32_bits(card):
    """TMA takes the head's number and the slot as coordinates. With `cp.async`, the kernel computes the address."""
    stride = CACHE[3] * PLAIN.dim
    assert math.prod(CACHE[:3]) * stride > 2**33
    ptx = usage_on(card, PLAIN, 16).ptx  # Mosaic dumps a program once in a process, so no other test has this size
    products = re.findall(rf"(?:mul|mad)\.(\w+\.\w+)\s[^;]*, (?:{stride}|{2 * stride})\b", ptx)
    if card == "h100":
        assert not products
        assert len(re.findall(r"cp\.async\.bulk\.tensor\.5d", ptx)) >= 4  # K and V, before the loop and in it
    else:
        assert products
        assert all("wide" in each or each.endswith("64") for each in products), products
