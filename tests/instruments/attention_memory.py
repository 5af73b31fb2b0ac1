"""The temporary memory of both passes of attention on each CPU device, as the compiler plans it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp import attention
from jaxcp.tools.timing import forward_and_backward


def temporary_bytes(devices: int, length: int, strategy: str = "ring", heads: int = 8) -> int:
    mesh = Mesh(np.array(jax.devices("cpu")[:devices]), ("sequence",))
    sharding = jax.NamedSharding(mesh, jax.P(None, "sequence"))
    x = jax.ShapeDtypeStruct((1, length, heads, 64), jnp.float32, sharding=sharding)

    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> tuple:
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, is_causal=True, strategy=strategy), q, k, v)
        return out, pull_back(dout)

    return jax.jit(both).lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes


def masked_temporary_bytes(mask: dict[str, Any], length: int = 32_768, devices: int = 4) -> int:
    """Of both passes of a ring over plain arrays, on each device. An empty `mask` stands for the causal one."""
    sharding = jax.NamedSharding(Mesh(np.array(jax.devices("cpu")[:devices]), ("sequence",)), jax.P(None, "sequence"))
    x = jax.ShapeDtypeStruct((1, length, 8, 64), "float32", sharding=sharding)
    return forward_and_backward(
        partial(attention, is_causal=not mask, strategy="ring"), [x] * 4, **mask
    ).temporary_bytes
