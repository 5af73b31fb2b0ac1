"""The memory that one forward and one backward hop of the ring write outside the kernels. It needs no GPU.

It compiles causal `ring_attention` for 8 H100s at 131,072 tokens, with 32 heads of 128 and 8 KV heads in bfloat16. A
hop is the body of a while loop, divided by the number of exchanges in it. Each operation counts with its whole output,
even an update in place.

JAX_PLATFORMS=cpu python -m benchmarks.ring_hop [KERNEL]
"""

import argparse

from jaxcp.attn.kernels.registry import KERNELS
from tests.instruments.ring_hop import (
    compiled_ring,
    writes_in,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", nargs="?", default="auto", choices=["auto", *KERNELS[1:]])
    writes = writes_in(compiled_ring(parser.parse_args().kernel))
    for hop in ("forward", "backward"):
        own = sorted((write for write in writes if write.hop == hop), key=lambda write: -write.mib)
        print(f"A {hop} hop writes {sum(write.mib for write in own):,.1f} MiB:")
        for write in own:
            print(f"{write.mib:10.2f}  {write.operation}  {write.shape}")
    print(f"Together they write {sum(write.mib for write in writes):,.1f} MiB outside the kernels and the exchanges.")


if __name__ == "__main__":
    main()
