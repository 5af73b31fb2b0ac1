"""Builds the mesh, from accelerators if there are any and else from as many CPU devices as it needs."""

import contextlib
import re
from collections.abc import Iterator

import jax
from jax.sharding import AxisType, Mesh

from jaxcp._errors import InputError, RunError
from jaxcp.models.sharding import MESH_AXES
from jaxcp.train.config import ParallelConfig

# Every CPU device is a thread that all others wait for at each exchange.
MAX_CPU_DEVICES = 256


def make_mesh(parallel: ParallelConfig, flag: str | None = None) -> Mesh:
    """`flag` is the option that set `parallel.context`, if no config did."""
    needed = parallel.data * parallel.context
    if jax.config.jax_num_cpu_devices < needed <= MAX_CPU_DEVICES:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # JAX has started already, so its devices are fixed
            jax.config.update("jax_num_cpu_devices", needed)
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise InputError(f"JAX found no devices: {error}") from None
    if len(devices) < needed:
        wanted = f"parallel.data={parallel.data} x parallel.context={parallel.context} needs {needed} devices"
        if flag:
            limit = len(devices) if devices[0].platform != "cpu" else MAX_CPU_DEVICES
            raise InputError(f"{flag}={needed} needs as many devices, but this machine gives {limit}; lower it.")
        if devices[0].platform == "cpu":
            limit = MAX_CPU_DEVICES if needed > MAX_CPU_DEVICES else len(devices)
            raise InputError(f"{wanted}, but a CPU gives {limit} here; lower them until their product fits.")
        raise InputError(
            f"{wanted}, but this machine has {len(devices)} x {devices[0].device_kind}; use parallel.data=1 "
            f"parallel.context={len(devices)}, or set JAX_PLATFORMS=cpu to try the layout on a CPU."
        )
    names = MESH_AXES["batch"], MESH_AXES["seq"]
    return jax.make_mesh((parallel.data, parallel.context), names, (AxisType.Auto,) * 2, devices=devices[:needed])


def describe(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    sizes = " x ".join(f"{name}={size}" for name, size in mesh.shape.items())
    if device.platform == "cpu":
        return f"{sizes}; no accelerator, so made {mesh.size} CPU device{'s' * (mesh.size > 1)}"
    return f"{sizes} on {mesh.size} of {jax.device_count()} x {device.device_kind}"


@contextlib.contextmanager
def explaining_lack_of_memory(remedies: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (found := re.search(r"out of memory[^\n]*", str(error), re.IGNORECASE)):
            raise
        raise RunError(f"{found[0][:200].rstrip('.')}; {remedies}, or use a smaller model.") from error
