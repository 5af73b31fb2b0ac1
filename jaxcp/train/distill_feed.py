"""Supplies the steps of on-policy distillation, in which the teacher corrects answers that the student has sampled.

The answers are trained as any records are. No gradient passes through the sampling, as in GKD (arXiv 2306.13649).
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxcp.objectives.config import SAMPLING_KEYS
from jaxcp.runs.settings import Settings
from jaxcp.train.feed import Supply
from jaxcp.train.rollout_logs import first_lines, length_metrics
from jaxcp.train.rollouts import Rollouts
from jaxcp.train.watch import Metrics

if TYPE_CHECKING:
    from jaxcp.train.loop import Loop

_DECIDE_THE_SCORE = tuple(f"objective.{key}" for key in ("teacher", "beta", *SAMPLING_KEYS))


class DistillFeed(NamedTuple):
    """The `Feed` of a run with `objective.on_policy`. Each step samples its own answers, so it carries nothing over."""

    rollouts: Rollouts

    def describe(self) -> list[str]:
        return self.rollouts.describe()

    def supply(self, loop: "Loop", given: Sequence[Any] | None) -> Supply:
        questions, _ = self.rollouts.questions(loop, given)
        rollout = self.rollouts.for_next_step(loop, questions)
        metrics = length_metrics(rollout) | {"sampling_seconds": rollout.seconds}
        return Supply(rollout.records(), metrics, carry=None, samples=first_lines(rollout))

    def score(self, loop: "Loop") -> Metrics:
        rollout = self.rollouts.held_out(loop)
        return loop.scorer.means_of_records(rollout.records()) | length_metrics(rollout)

    def held_out_digest(self, settings: Settings) -> str | None:
        options = {key: value for key, value in settings.items() if key.startswith(_DECIDE_THE_SCORE)}
        return self.rollouts.held_out_digest(json.dumps(options, sort_keys=True))
