"""What a kernel may ask about the device that will run it, and about this version of JAX."""

import re
from typing import Protocol

import jax

GPU_PLATFORMS = "gpu", "cuda"
HAS_TRITON_LOWERING = jax.__version_info__ < (0, 12, 2)
HAS_MMA_SYNC = jax.__version_info__ >= (0, 11, 2)  # in Mosaic GPU

Capability = tuple[int, int]  # NVIDIA's compute capability
AMPERE = (8, 0)
SMALLEST_CARD = (8, 6)  # it has 100 KiB of shared memory per multiprocessor, the least from Ampere on
HOPPER = (9, 0)

# An abstract mesh gives only a card's name. A card that is neither here nor listed gets the smallest tiles.
_CAPABILITIES = {
    "V100|T4": (7, 0),
    "A100|A30": (8, 0),
    "L4|L40S?": (8, 9),
    "G?H[12]00": (9, 0),
    "G?B[23]00": (10, 0),
    r"RTX 50\d0|RTX PRO \d+ Blackwell": (12, 0),
}
# KiB of shared memory for one block. Any other card has 99.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, HOPPER: 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}


class Device(Protocol):
    """A concrete or an abstract device."""

    @property
    def platform(self) -> str: ...
    @property
    def device_kind(self) -> str: ...


def needs_ampere(device: Device) -> str | None:
    is_new_enough = (nvidia_capability(device) or (0, 0)) >= AMPERE
    return None if is_new_enough else f"needs an NVIDIA GPU from Ampere on, not {device.device_kind}"


def needs_triton_lowering(device: Device) -> str | None:
    lack = f"needs the Triton lowering of Pallas, which JAX {jax.__version__} lacks"
    return needs_ampere(device) or (None if HAS_TRITON_LOWERING else lack)


def needs_mosaic_products(device: Device) -> str | None:
    if nvidia_capability(device) == HOPPER or HAS_MMA_SYNC:
        return needs_ampere(device)
    return needs_ampere(device) or f"needs JAX 0.11.2 or later on {device.device_kind}, not {jax.__version__}"


def shared_kib(capability: Capability) -> int:
    """Returns the most shared memory that one block may have. A multiprocessor has 1 KiB more."""
    return _SHARED_KIB.get(capability, 99)


def nvidia_capability(device: Device) -> Capability | None:
    """Returns the compute capability of an NVIDIA GPU, and None for any other device."""
    if device.platform not in GPU_PLATFORMS:
        return None
    if not hasattr(device, "compute_capability"):
        device = next((other for other in jax.devices() if other.device_kind == device.device_kind), device)
    if stated := getattr(device, "compute_capability", None):
        version = re.fullmatch(r"(\d+)\.(\d+)\w*", stated)  # AMD's cards say gfx942 and the like
        return (int(version[1]), int(version[2])) if version else None
    for names, capability in _CAPABILITIES.items():
        if re.search(rf"\b({names})\b", device.device_kind):
            return capability
    return SMALLEST_CARD if "NVIDIA" in device.device_kind else None
