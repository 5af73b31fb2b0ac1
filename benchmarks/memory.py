"""Temporary memory per device of a causal ring, forward and backward, as the compiler plans it.

python -m benchmarks.memory
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp import attention

LENGTH = 32_768


def temporary_bytes(devices: int, length: int, strategy: str = "ring", heads: int = 8) -> int:
    mesh = Mesh(np.array(jax.devices("cpu")[:devices]), ("sequence",))
    sharding = jax.NamedSharding(mesh, jax.P(None, "sequence"))
    x = jax.ShapeDtypeStruct((1, length, heads, 64), jnp.float32, sharding=sharding)

    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> tuple:
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, is_causal=True, strategy=strategy), q, k, v)
        return out, pull_back(dout)

    return jax.jit(both).lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    sizes = {layout: temporary_bytes(*layout) for layout in [(2, LENGTH), (8, LENGTH), (8, 10 * LENGTH)]}
    for (devices, length), size in sizes.items():
        print(f"{devices} devices, {length:>7,} tokens: {size / 2**20:7.1f} MiB")
    on_two, on_eight, longer = sizes.values()
    print(f"8 devices / 2 devices: {on_eight / on_two:.3f}")
    print(f"10 x the length / the length: {longer / on_eight:.2f}")


if __name__ == "__main__":
    main()
