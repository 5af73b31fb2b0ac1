"""Bytes that each strategy sends in a forward and a backward pass, counted from the lowered program.

The compiled program will not do: on a CPU the compiler widens bfloat16 collectives.

JAX_PLATFORMS=cpu python -m benchmarks.traffic
"""

import time

import jax
import numpy as np
from jax.sharding import Mesh

from tests.instruments.traffic import LAYOUTS, Shape, bytes_sent, formula, leaving_groups


def compile_seconds(devices: int) -> float:
    jax.clear_caches()
    mesh, started = Mesh(np.array(jax.devices()[:devices]), ("sequence",)), time.perf_counter()
    Shape(devices=devices, length=4096 * devices).lowered(None, mesh, strategy="ring").compile()
    return time.perf_counter() - started


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 64)
    shape, window = Shape(), {"local_window_size": (512, 0)}
    print(f"{shape}\n| Strategy | MiB counted | Counted / formula | MiB leaving a group of 4 | MiB in natural order |")
    for name, options in LAYOUTS.items():
        sent, natural = bytes_sent(shape, **options), bytes_sent(shape, None, **options).sum(1).max()
        most, leaving = sent.sum(1).max(), leaving_groups(sent, 4)
        ratio = most / formula(shape, **options)
        print(f"| `{name}` | {most / 2**20:.1f} | {ratio:.3f} | {leaving / 2**20:.1f} | {natural / 2**20:.1f} |")
    for order in ("zigzag", None):
        auto, ring = (bytes_sent(shape, order, strategy=name, **window).sum(1).max() for name in ("auto", "ring"))
        hierarchical, plain = (
            leaving_groups(bytes_sent(shape, order, **LAYOUTS[x]), 4) for x in ("hierarchical", "ring")
        )
        print(f"{order or 'natural'} order: auto / ring under a window of 512: {auto / ring:.4f}; ", end="")
        print(f"hierarchical / ring, leaving a group of 4: {hierarchical / plain:.3f}")
    few, many = np.median([[compile_seconds(8), compile_seconds(64)] for _ in range(3)], axis=0)
    print(f"compiling the ring, 64 devices / 8: {many / few:.2f} ({many:.1f} s / {few:.1f} s)")


if __name__ == "__main__":
    main()
