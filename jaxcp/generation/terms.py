"""Makes all processes of a call agree on what each would choose differently: the key, the memory and the kernels."""

import secrets
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from jaxcp._errors import InputError
from jaxcp.generation.layout import GenerationLayout
from jaxcp.generation.request import Request
from jaxcp.parallel.hardware import card_of, machine_memory


class Terms(NamedTuple):
    """What all processes of a call go by."""

    layout: GenerationLayout
    key: np.ndarray
    free_bytes: int  # on every device


def agreed_terms(layout: GenerationLayout, request: Request) -> Terms:
    """Without a key, process 0 draws one. If a decode kernel has failed its check in any process, none takes it."""
    key = np.frombuffer(secrets.token_bytes(8), np.uint32) if request.key is None else request.key
    free_bytes = _free_bytes(layout.mesh)
    if not layout.mesh.is_multi_process:
        return Terms(layout, key, free_bytes)
    is_plain = np.uint32(sum((kernel.name == "xla") << bit for bit, kernel in enumerate(layout.kernels.values())))
    local = np.frombuffer(request.digest(), np.uint32), key, np.uint32(free_bytes // 1024), is_plain
    with jax.set_mesh(None):
        digests, keys, free_kib, are_plain = process_allgather(local)
    if (others := np.flatnonzero((digests != digests[0]).any(axis=1))).size:
        raise InputError(
            f"process {others[0]} called generate with other arguments than process 0; give all processes the same "
            "prompts, options and key."
        )
    if (are_plain != are_plain[0]).any():
        layout = replace(layout, implementation="xla")
    return Terms(layout, keys[0], int(free_kib.min()) * 1024)


def _free_bytes(mesh: Mesh) -> int:
    """A device that reports no memory, as a CPU does, counts with half of its card or of its share of the machine."""
    reports = [device.memory_stats() or {} for device in mesh.local_devices]
    if all("bytes_limit" in report for report in reports):
        return max(min(report["bytes_limit"] - report["bytes_in_use"] for report in reports), 0)
    if card := card_of(mesh.local_devices[0].device_kind):
        return round(card.memory_gib * 2**30 / 2)
    return machine_memory() // (2 * len(reports))
