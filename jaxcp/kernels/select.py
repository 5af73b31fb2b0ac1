"""Picks a kernel for the devices that will run it, which need not be JAX's default ones."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import jax
from jax import lax

from jaxcp.kernels.contract import Attended, Gradients, Kernel, Keys, Queries, Scoring, Upstream
from jaxcp.kernels.pallas import MAX_HEAD_DIM, MIN_CAPABILITY, SMALLEST_CARD, PallasKernel
from jaxcp.kernels.xla import XlaKernel

Implementation = Literal["auto", "xla", "pallas"]

# An abstract mesh gives only a card's name. A card that is neither here nor listed gets the smallest tiles.
_CAPABILITIES = {"A100|A30": (8, 0), "G?H[12]00": (9, 0), "G?B[23]00": (10, 0), "V100|T4": (7, 0)}


def choose_kernel(implementation: str, device: Any | None, head_dim: int) -> Kernel:
    """`device` is concrete or abstract, or `None` where only lowering will tell the platform."""
    if implementation not in get_args(Implementation):
        raise ValueError(f"implementation={implementation!r} is not a kernel; use 'auto', 'xla' or 'pallas'.")
    if implementation == "xla":
        return XlaKernel()

    target = device or jax.devices()[0]
    capability = _nvidia_capability(target)
    if obstacle := _obstacle_to_pallas(target, capability, head_dim):
        if implementation == "auto":
            return XlaKernel()
        raise NotImplementedError(f"implementation='pallas' {obstacle}; use implementation='xla'.")

    on_nvidia = PallasKernel(capability or SMALLEST_CARD)
    on_cpu = XlaKernel() if implementation == "auto" else PallasKernel(MIN_CAPABILITY, interpret=True)
    if device is None:
        return _PerPlatform(on_nvidia, on_cpu)
    return on_nvidia if capability else on_cpu


def _nvidia_capability(device: Any) -> tuple[int, int] | None:
    if device.platform not in ("gpu", "cuda"):
        return None
    alike = (other for other in [device, *jax.devices()] if other.device_kind == device.device_kind)
    if stated := next(filter(None, (getattr(other, "compute_capability", None) for other in alike)), None):
        version = re.fullmatch(r"(\d+)\.(\d+)\w*", stated)  # AMD's cards say gfx942 and the like
        return (int(version[1]), int(version[2])) if version else None
    for names, capability in _CAPABILITIES.items():
        if re.search(rf"\b({names})\b", device.device_kind):
            return capability
    return SMALLEST_CARD if "NVIDIA" in device.device_kind else None


def _obstacle_to_pallas(device: Any, capability: tuple[int, int] | None, head_dim: int) -> str | None:
    if device.platform != "cpu" and (capability is None or capability < MIN_CAPABILITY):
        return f"needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    if head_dim > MAX_HEAD_DIM:
        return f"takes head dims up to {MAX_HEAD_DIM}, not {head_dim}"
    return None


@dataclass(frozen=True)
class _PerPlatform:
    cuda: Kernel
    default: Kernel

    @property
    def name(self) -> str:
        return f"{self.cuda.name} or {self.default.name}"

    @property
    def interpret(self) -> bool:
        return self.default.interpret

    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        cuda, default = (partial(kernel.forward, scoring=scoring) for kernel in (self.cuda, self.default))
        return lax.platform_dependent(queries, keys, cuda=cuda, default=default)

    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        cuda, default = (partial(kernel.backward, scoring=scoring) for kernel in (self.cuda, self.default))
        return lax.platform_dependent(queries, keys, upstream, cuda=cuda, default=default)
