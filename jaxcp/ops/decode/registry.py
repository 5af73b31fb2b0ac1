"""Chooses the decode kernel."""

from jaxcp.kernels.cards import Device
from jaxcp.kernels.operation import Operation
from jaxcp.ops.decode.contract import DecodeCall, DecodeKernel

DECODE: Operation[DecodeKernel] = Operation(modules={"xla": f"{__package__}.xla"}, preferred=lambda _: [])


def choose_decode_kernel(implementation: str, device: Device, call: DecodeCall) -> DecodeKernel:
    """Returns the plain form if `implementation` is `xla`, and otherwise the best kernel that can serve the call."""
    name = "xla" if implementation == "xla" else DECODE.usable(device, call)[0]
    return DECODE.make(name, device, call)
