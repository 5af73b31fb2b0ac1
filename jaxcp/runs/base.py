"""Stores a run's frozen base once, beside its checkpoints, and makes sure that a checkpoint meets its own base.

The base is what LoRA leaves frozen, or the reference model of an objective such as DPO. Each checkpoint holds its
checksum. So a run needs nothing of `model.source` once it has started.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxcp._errors import InputError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.runs.checkpoint import Checkpoint, DamagedError, Saver, checksums
from jaxcp.runs.config import CheckpointConfig
from jaxcp.storage.files import Location, reaching

BASE = "base"  # it lies in the folder of the checkpoints, and holds one checkpoint of its own
_STEP = 1


class _Base(NamedTuple):
    weights: Weights


def save_base(
    checkpoints: Location, base: Weights, config: CheckpointConfig, hosts: Hosts, check_claim: Callable[[], None]
) -> None:
    """Replaces the base of any earlier attempt. Call it only for a run that has no checkpoint."""
    folder = checkpoints / BASE
    with hosts.together(), reaching(folder):
        if hosts.is_first and isinstance(folder, Path):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        elif hosts.is_first and not isinstance(folder, Path) and folder.exists():
            folder.fs.rm(str(folder), recursive=True)
    with hosts.together():
        saver = Saver(folder, config, {}, check_claim)
    saver.save(_STEP, _Base(base))
    saver.wait()


def base_metadata(base: Weights | None) -> dict[str, Any]:
    """Returns what each checkpoint stores of its base."""
    return {BASE: checksums({"weights": base})["ordered_checksums"]} if base else {}


def read_base(checkpoint: Checkpoint, like: Weights) -> Weights:
    own = Checkpoint(checkpoint.path.parent / BASE / str(_STEP))
    remedy = f"restore {own.path} from a copy of this run. The checkpoints hold only the weights that were trained."
    try:
        if own.metadata()["ordered_checksums"] != checkpoint.metadata()[BASE]:
            raise InputError(f"{checkpoint.path} was trained on other frozen weights than {own.path} holds; {remedy}")
        return own.weights(like)
    except DamagedError as error:
        raise InputError(f"the run's frozen weights are lost: {str(error).rpartition(';')[0]}; {remedy}") from error
