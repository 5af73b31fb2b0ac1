"""Temporary memory per device of a causal ring, forward and backward, as the compiler plans it.

python -m benchmarks.memory
"""

import jax

from tests.instruments.attention_memory import temporary_bytes

LENGTH = 32_768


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
