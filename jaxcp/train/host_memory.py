"""Counts what a run keeps in the host's memory, and refuses a run for which the machine has too little."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxcp._errors import InputError
from jaxcp.distributed.launch import visible_gpus
from jaxcp.models.execution import OFFLOADING
from jaxcp.parallel.hardware import machine_memory
from jaxcp.runs.checksums import is_offloaded
from jaxcp.train.config import TrainConfig
from jaxcp.train.step import Stepper

USABLE_SHARE = 0.9  # of a machine's memory; the rest is for the system and the data
# XLA reads this when JAX first uses a GPU. It limits the host memory of each card, by default to 64 GiB.
_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DEFAULT_LIMIT_GIB = 64


def set_xlas_limit(train: TrainConfig) -> None:
    """Gives each card an equal share of the host. XLA rounds what it takes up to a power of two, or to its limit.

    A run that offloads nothing needs that memory only to save, and keeps XLA's default if that is higher.
    """
    if not (cards := visible_gpus(os.environ) or len(list(Path("/dev").glob("nvidia[0-9]*")))):
        return
    share = int(USABLE_SHARE * machine_memory() / cards / 2**30)
    if train.remat in OFFLOADING or train.offload_optimizer or share > _DEFAULT_LIMIT_GIB:
        os.environ.setdefault(_LIMIT, str(share))


def _shard_bytes(x: jax.ShapeDtypeStruct) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


def _moments_on_host(stepper: Stepper) -> int:
    return sum(_shard_bytes(x) for x in jax.tree.leaves(stepper.abstract_state) if is_offloaded(x))


def during_a_save(stepper: Stepper, devices: int = 1) -> int:
    """Returns the most bytes that a save copies from that many devices into XLA's memory on the host.

    Orbax takes one replica of each shard. Offloaded moments are copied in all their replicas.
    """

    def copied(x: jax.ShapeDtypeStruct) -> int:
        shards = devices * _shard_bytes(x)
        return shards if is_offloaded(x) else min(shards, x.size * x.dtype.itemsize)

    return sum(map(copied, jax.tree.leaves(stepper.abstract_state)))


def on_host(stepper: Stepper, batch_size: int) -> float:
    """Returns the bytes that one device keeps on its host during a step."""
    layout = stepper.layout
    moments = _moments_on_host(stepper)
    if layout.execution.remat not in OFFLOADING:
        return moments
    tokens = layout.tokens_at_once(batch_size)
    return moments + stepper.counts.kept_bytes(layout.execution, layout.mesh, tokens, layout.microbatches)


def check_host_memory(stepper: Stepper, batch_size: int, machines: Sequence[str]) -> None:
    """`machines` names the machine of each process. Steps go on during a save, so their needs add up."""
    offloaded = on_host(stepper, batch_size)
    remat = stepper.layout.execution.remat
    by_machine = Counter(machines[device.process_index] for device in stepper.layout.mesh.devices.flat)
    devices = by_machine[machines[jax.process_index()]]
    needed = devices * offloaded + during_a_save(stepper, devices)
    if offloaded and needed > USABLE_SHARE * (present := machine_memory()):
        causes = []
        remedies = ["set train.remat=offload_inputs"] if remat == "offload" else []
        if remat in OFFLOADING:
            causes.append(f"train.remat={remat}")
            remedies.append(f"set train.remat=full, lower data.seq_len={stepper.layout.seq_len}")
            remedies += ["raise train.microbatches"] if batch_size > 1 else []
        if _moments_on_host(stepper):
            causes.append("train.offload_optimizer=true")
            remedies.append("set train.offload_optimizer=false")
        raise InputError(
            f"with {' and '.join(causes)}, the devices keep {needed / 2**30:,.1f} GiB on the host during a save, which "
            f"is more than {USABLE_SHARE:.0%} of this machine's {present / 2**30:,.1f} GiB; {', '.join(remedies)}, or "
            f"use more machines. `jaxcp plan --longest --host-memory {present // 2**30}` finds the longest row that "
            "fits."
        )
    each = offloaded + during_a_save(stepper)
    if offloaded and (limit := os.environ.get(_LIMIT, "")).isdigit() and each > int(limit) * 2**30:
        raise InputError(
            f"{_LIMIT}={limit} is below the {each / 2**30:,.1f} GiB that each device keeps on the host during a save; "
            "set it higher."
        )
