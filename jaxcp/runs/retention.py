"""Decides which checkpoints a run keeps: the newest few, and those with the lowest held-out loss.

Each checkpoint stores its own `Standing`, so the ranking holds across resumes. Losses compare only within one held-out
set. If a resume changes the set, the best checkpoints on the earlier set stay.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxcp.data.batches import HeldOutBatches
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.migrations import objective_as_hashed


class Standing(NamedTuple):
    held_out_set: str | None = None  # from `held_out_digest`
    held_out_loss: float | None = None  # None if the step was not scored
    is_extra: bool = False  # the step was saved only for its loss, and does not count toward `checkpoint.keep`


Standings = Mapping[int, Standing]  # by step
UNSCORED = Standing()


def held_out_digest(batches: HeldOutBatches, settings: dict[str, Any]) -> str:
    """Identifies what a held-out loss measures: the rows that are scored, and the objective."""
    digest = hashlib.sha256(json.dumps(objective_as_hashed(settings), sort_keys=True).encode())
    for position in range(batches.rows_scored):
        step, index = divmod(position, batches.size)
        row = batches.row(step + 1, index).whole()
        # The samples' numbers follow the batch's size, and the further targets the model. Neither changes the loss.
        for array in jax.tree.leaves(row._replace(samples=None, ahead=())):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def ranked(standings: Standings, held_out_set: str | None) -> list[int]:
    """Lists the steps that were scored on this set, from the lowest loss up. Of equals, the earlier comes first."""
    scores = [
        (standing.held_out_loss, step)
        for step, standing in standings.items()
        if standing.held_out_set == held_out_set and standing.held_out_loss is not None
    ]
    return [step for _, step in sorted(scores)]


def best_step(standings: Standings) -> int | None:
    """Returns the step with the lowest loss on the run's latest held-out set that has scored any."""
    for step in sorted(standings, reverse=True):
        if steps := ranked(standings, standings[step].held_out_set):
            return steps[0]
    return None


def steps_to_keep(standings: Standings, config: CheckpointConfig) -> set[int]:
    regular = sorted(step for step, standing in standings.items() if not standing.is_extra)
    kept = {max(standings), *regular[-config.keep :]}
    for held_out_set in {standing.held_out_set for standing in standings.values()}:
        kept.update(ranked(standings, held_out_set)[: config.keep_best])
    return kept
