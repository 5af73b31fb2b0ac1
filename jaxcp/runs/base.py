"""Stores a run's frozen base once, beside its checkpoints, and makes sure that a checkpoint meets its own base.

The base is what LoRA leaves frozen, or the reference model of an objective such as DPO. Each checkpoint holds its
checksum. So a run needs nothing of `model.source` once it has started.
"""

from typing import NamedTuple

from jaxcp._errors import InputError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.runs.checkpoint import CHECKSUMS, Checkpoint, DamagedError
from jaxcp.runs.checksums import checksum
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.folder import RunFolder
from jaxcp.runs.saver import Saver
from jaxcp.storage.files import make_folder, remove_folder

BASE = "base"  # it lies in the folder of the checkpoints, and holds one checkpoint of its own
_STEP = 1


class _Base(NamedTuple):
    weights: Weights


def save_base(run: RunFolder, base: Weights, config: CheckpointConfig, hosts: Hosts) -> None:
    """Replaces the base of any earlier attempt. Call it only for a run that has no checkpoint."""
    folder = run.checkpoints / BASE
    with hosts.together():
        if hosts.is_first:
            remove_folder(folder)
            make_folder(folder)
    with hosts.together():
        saver = Saver(folder, config, {}, run.check_claim)
    saver.save(_STEP, _Base(base))
    saver.wait()


def base_metadata(base: Weights | None) -> dict[str, object]:
    """Returns what each checkpoint stores of its base."""
    return {BASE: {"weights": checksum(base)}} if base else {}


def read_base(checkpoint: Checkpoint, like: Weights) -> Weights:
    base = Checkpoint(checkpoint.path.parent / BASE / str(_STEP))
    remedy = f"restore {base.path} from a copy of this run. The checkpoints hold only the weights that were trained."
    try:
        if base.metadata()[CHECKSUMS] != checkpoint.metadata()[BASE]:
            raise InputError(f"{checkpoint.path} was trained on other frozen weights than {base.path} holds; {remedy}")
        return base.weights(like)
    except DamagedError as error:
        raise InputError(f"the run's frozen weights are lost: {error.fault}; {remedy}") from error
