"""Registers, spills and shared memory of each kernel's programs. It compiles and runs nothing, so it needs no GPU.

JAX_PLATFORMS=cpu python -m benchmarks.gpu_compile [KERNEL ...]
"""

import sys

import jax

from jaxcp.attn.kernels.backend import Needs
from jaxcp.attn.kernels.registry import obstacle
from tests.instruments.absent import absent_mesh
from tests.instruments.usage import usage_on

CARDS_OF = {
    "mosaic": ("a100", "l4", "h100", "b200", "rtx-pro-6000"),
    "mosaic_fused": ("h100",),
    "pallas": ("a100", "l4", "h100"),
    "triton": ("a100", "l4", "h100"),
}
DIMS = (64, 64), (128, 128), (192, 128), (256, 256), (512, 512)


def main() -> None:
    print(f"JAX {jax.__version__}, bfloat16, with GQA, a window and a soft cap")
    print("| Kernel | Card | Dims | Registers | Spilled bytes | Shared KiB |")
    for kernel in sys.argv[1:] or CARDS_OF:
        for card in CARDS_OF[kernel]:
            for dim, value_dim in DIMS:
                if obstacle(kernel, absent_mesh(card).devices[0], Needs("bfloat16", dim, value_dim)):
                    continue
                usage = usage_on(kernel, card, dim, value_dim, "bfloat16", every_option=True)
                rows = ((each.registers, each.spilled_bytes, round(each.shared_bytes / 1024)) for each in usage)
                cells = " | ".join(", ".join(map(str, column)) for column in zip(*rows, strict=True))
                serialized = " serialized" * any(each.serialized_wgmma for each in usage)
                print(f"| `{kernel}` | {card.upper()} | {dim}/{value_dim} | {cells} |{serialized}", flush=True)


if __name__ == "__main__":
    main()
