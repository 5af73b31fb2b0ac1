"""The `pallas` kernel beside cuDNN on one NVIDIA GPU, causal, in bfloat16.

python -m benchmarks.gpu
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from benchmarks.timing import causal_flops, forward_and_backward, race, random_inputs
from jaxcp import ring_attention


def compare(peer: str, length: int, heads: int, key_heads: int, dim: int, rounds: int) -> None:
    inputs = random_inputs(length, heads, key_heads, dim, "bfloat16")
    functions: dict[str, Callable] = {
        "pallas": partial(ring_attention, is_causal=True, implementation="pallas"),
        peer: partial(jax.nn.dot_product_attention, is_causal=True, implementation=peer),
    }
    forward = {name: partial(jax.jit(attend), *inputs[:3]) for name, attend in functions.items()}
    both = {name: forward_and_backward(attend, inputs) for name, attend in functions.items()}

    # A time means nothing if the answer is wrong.
    ours, theirs = ([np.float32(x) for x in jax.tree.leaves(call())] for call in both.values())
    errors = np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)])
    if not errors.max() < 0.02:
        sys.exit(f"pallas and {peer} disagree: relative errors of out, dq, dk and dv are {errors}")

    for label, calls, products in [("forward", forward, 2), ("forward and backward", both, 7)]:
        seconds = race(calls, rounds)
        rates = (f"{name} {causal_flops(length, heads, dim, products) / s / 1e12:.3g}" for name, s in seconds.items())
        ratio = seconds[peer] / seconds["pallas"]
        print(f"{length} tokens, dim {dim}, {label}: {' and '.join(rates)} TFLOP/s; {ratio:.2f} x {peer}'s speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384, 65536])
    parser.add_argument("--dims", type=int, nargs="+", default=[64, 128])
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU. On a machine with one, install jaxcp with the cuda12 or cuda13 extra.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, 32 heads, 8 key heads")
    for dim in arguments.dims:
        for length in arguments.lengths:
            compare("cudnn", length, 32, 8, dim, rounds=10)


if __name__ == "__main__":
    main()
