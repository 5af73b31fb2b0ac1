"""Flash attention for NVIDIA GPUs from Ampere on, through the Triton lowering of Pallas.

It takes every option and every type. On a CPU it runs in the interpreter of Pallas.
"""

from jaxcp.attn.kernels.backend import Needs, Settings, Tunable, triton_variations
from jaxcp.attn.kernels.pallas.settings import widest_head
from jaxcp.kernels.cards import AMPERE, Device, needs_triton_lowering, nvidia_capability
from jaxcp.kernels.operation import Backend


def _obstacle(device: Device, needs: Needs) -> str | None:
    if device.platform != "cpu" and (why := needs_triton_lowering(device)):
        return why
    widest = widest_head(nvidia_capability(device) or AMPERE, 4 if needs.dtype == "float32" else 2)
    return needs.beyond(max_head_dim=widest, takes_float32=True)


def _make(capability: tuple[int, int] | None, settings: Settings | None) -> Tunable:
    from jaxcp.attn.kernels.pallas.launch import PallasKernel

    return PallasKernel(capability or AMPERE, interpret=capability is None, settings=settings)


BACKENDS = {"pallas": Backend(_obstacle, _make, triton_variations)}
