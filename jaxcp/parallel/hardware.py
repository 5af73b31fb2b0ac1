"""The rates and sizes of each card, for estimates and for compiling without the card."""

import math
import os
from typing import NamedTuple

from jaxcp._errors import InputError


class DeviceStandIn(NamedTuple):
    """The attributes of a JAX device from which a kernel and a type are chosen."""

    platform: str
    device_kind: str
    compute_capability: str | None


class Hardware(NamedTuple):
    """One device. Links are in GB/s and one way; the network is the share of one card in the usual machine."""

    kind: str  # as JAX names it
    peak_tflops: float  # dense bfloat16
    link: float
    network: float
    memory_gib: float
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_memory: int = 233_472  # per multiprocessor; a block gets 1 KiB less
    memory_bandwidth: float = 3350  # in GB/s
    # These are the fractions of the peaks that an H100 reaches.
    linear_share: float = 0.76  # in matrix products
    attention_share: float = 0.45
    memory_share: float = 0.9

    @property
    def memory_rate(self) -> float:
        """The bytes a second that operations outside products and kernels read and write."""
        return self.memory_share * self.memory_bandwidth * 1e9

    @property
    def device(self) -> DeviceStandIn:
        if self.kind == "cpu":
            return DeviceStandIn("cpu", self.kind, None)
        return DeviceStandIn("gpu", self.kind, "{}.{}".format(*self.capability))


# The figures are from the makers' data sheets. A device gets the first entry whose name occurs in its kind.
CARDS = {
    "h100-pcie": Hardware("NVIDIA H100 PCIe", 756, 50, 25, 79, multiprocessors=114, memory_bandwidth=2000),
    "h100-nvl": Hardware("NVIDIA H100 NVL", 835, 50, 25, 93, memory_bandwidth=3900),
    "h100": Hardware("NVIDIA H100 80GB HBM3", 989, 450, 50, 79),
    "h200": Hardware("NVIDIA H200", 989, 450, 50, 139, memory_bandwidth=4800),
    "b200": Hardware("NVIDIA B200", 2250, 900, 50, 178, (10, 0), 148, memory_bandwidth=7700),
    "a100": Hardware("NVIDIA A100-SXM4-80GB", 312, 300, 25, 79, (8, 0), 108, 167_936, 2039),
    "a100-40gb": Hardware("NVIDIA A100-SXM4-40GB", 312, 300, 25, 39, (8, 0), 108, 167_936, 1555),
    "l40s": Hardware("NVIDIA L40S", 362, 25, 12, 44, (8, 9), 142, 102_400, 864),
    "l4": Hardware("NVIDIA L4", 121, 25, 3, 22, (8, 9), 58, 102_400, 300),
}
# One core in float32, with the shares that `benchmarks.dynamic_cpu` measures. Those include its passes over
# memory. Its links are a round guess.
CPU = Hardware("cpu", 0.1, 1, 1, 0, memory_bandwidth=math.inf, linear_share=0.25, attention_share=0.38)


def card_of(device_kind: str) -> Hardware | None:
    words = "-{}-".format(device_kind.replace(" ", "-").lower())
    return next((card for name, card in CARDS.items() if f"-{name}-" in words), None)


def hardware_of(device_kind: str) -> Hardware:
    """Only the ratios matter to a schedule, so an unknown accelerator is taken for an H100."""
    return CPU if device_kind == "cpu" else card_of(device_kind) or CARDS["h100"]


def named_hardware(name: str, or_cpu: bool = False) -> Hardware:
    known = CARDS | ({"cpu": CPU} if or_cpu else {})
    if name.lower() not in known:
        raise InputError(f"--gpu={name!r} is not a known card; use one of {', '.join(sorted(known))}.")
    return known[name.lower()]


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
