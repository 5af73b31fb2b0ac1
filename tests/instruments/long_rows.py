"""The temporary memory of each strategy on rows of millions of tokens, compiled for 8 H100s that are not there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

import jaxcp
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.tools.absent import compile_for
from tests.instruments.absent import absent_mesh
from tests.instruments.layer_traffic import latent_ring

MILLION, DEVICES = 2**20, 8
CASES: dict[str, dict[str, Any]] = {
    **{name: {"strategy": name} for name in ("ring", "all_gather", "ulysses", "split_kv", "latent_ring")},
    "hierarchical": {"strategy": "hierarchical", "ulysses_size": 4},
    "halo": {"strategy": "halo", "local_window_size": (4095, 0)},
    "ulysses with ranges": {"strategy": "ulysses"},
    "ring with ranges": {"strategy": "ring"},
    "dynamic": {},
}


def _attention(case: str, mesh: Mesh, length: int) -> tuple[Callable[..., Array], Any]:
    """Returns a function of q, k, v and the tokens' labels, and the labels of a row."""
    options, ids = CASES[case] | {"mesh": mesh, "is_causal": True}, np.zeros((1, length), np.int32)

    def on_latent(q: Array, k: Array, v: Array, ids: Array) -> Array:
        latent = Latent(k[:, :, :4].reshape(1, length, 1, 512), v[:, :, :1, :64], jnp.ones((512, 32, 192), q.dtype))
        return latent_ring(q, latent, mesh=mesh, is_causal=True, segment_ids=ids)

    if case == "dynamic":
        (microbatch,) = jaxcp.Scheduler(DEVICES, length // DEVICES).plan([length])
        return lambda *inputs: jaxcp.dynamic_attention(*inputs, **options), microbatch
    if case.endswith("ranges"):
        options.pop("is_causal")
        return lambda q, k, v, ids: jaxcp.attention(q, k, v, **options, **jaxcp.masks.block_causal(4096, ids)), ids
    if case == "latent_ring":
        return on_latent, ids
    return lambda q, k, v, ids: jaxcp.attention(q, k, v, **options, segment_ids=ids), ids


def temporary_gib(case: str, length: int) -> float:
    """Counts one device's temporary memory in both passes, for packed rows with the heads of Llama 3 8B."""
    mesh = absent_mesh("h100", DEVICES)
    (attend, labels), split = _attention(case, mesh, length), jax.NamedSharding(mesh, jax.P(None, "sequence"))

    def both_passes(q: Array, k: Array, v: Array, dout: Array, labels: Any) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, labels), q, k, v)
        return out, pull_back(dout)

    shapes = (jax.ShapeDtypeStruct((1, length, heads, 128), "bfloat16", sharding=split) for heads in (32, 8, 8, 32))
    labels = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), labels)
    analysis: Any = compile_for(mesh, both_passes, *shapes, labels).memory_analysis()
    return analysis.temp_size_in_bytes / 2**30
