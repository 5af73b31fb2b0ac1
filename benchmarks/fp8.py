"""What `quantize="fp8"` costs in accuracy and saves in traffic.

JAX_PLATFORMS=cpu python -m benchmarks.fp8
"""

from functools import partial

import jax
import numpy as np

from benchmarks.main_job import run
from jaxcp import attention
from jaxcp.attn.agreement import random_inputs
from jaxcp.tools.timing import forward_and_backward
from tests.instruments.traffic import LAYOUTS, Shape, bytes_sent


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    inputs = random_inputs(2048, 8, 2, 128, 128, "bfloat16")
    dense = partial(jax.nn.dot_product_attention, is_causal=True)
    expected = jax.tree.leaves(forward_and_backward(dense, [x.astype("float32") for x in inputs])())
    for devices in (1, 8):
        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("sequence",))
        attend = partial(attention, mesh=mesh, strategy="ring", is_causal=True, quantize="fp8")
        found = jax.tree.leaves(forward_and_backward(attend, inputs)())
        errors = (np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True))
        print(f"{devices} devices, errors of out, dq, dk and dv: {', '.join(f'{error:.4f}' for error in errors)}")

    print("| Strategy | K and V over bfloat16's | All that both passes send |")
    for name, options in LAYOUTS.items():
        (plain, narrow), both = (
            [bytes_sent(shape, **options, quantize=each).sum(1).max() for each in (None, "fp8")]
            for shape in (Shape(backward=False), Shape())
        )
        others = Shape().queries_and_outputs_bytes(**options)
        print(f"| `{name}` | {(narrow - others) / (plain - others):.3f} | {both[1] / both[0]:.2f} |", flush=True)

    plain, narrow = (
        run("train.dtype=bfloat16", f"train.quantize={each}")[1][-20:, 0].mean() for each in ("null", "fp8")
    )
    print(f"the main job's last 20 steps: {narrow:.4f} with FP8, and {plain:.4f} without; {narrow / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
