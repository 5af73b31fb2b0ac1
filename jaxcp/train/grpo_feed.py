"""Supplies the steps of a GRPO run, by sampling answers from the live weights and having them rewarded.

A *round* samples once, for `steps_per_generation` steps' worth of prompts. Its steps then take those prompts part by
part, `num_iterations` times over. Only process 0 calls the reward functions.

Rewarding may take longer than a preempted job has left, so a signal ends it at once, as it ends the sampling.
"""

import base64
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxcp._errors import RunError
from jaxcp.data.prompt_set import Question
from jaxcp.generation.engine import Answer
from jaxcp.objectives.config import SAMPLING_KEYS, ObjectiveConfig
from jaxcp.objectives.grpo import Columns, advantages, token_weights
from jaxcp.objectives.rewards import Rewarded, Rewards, TrainerState
from jaxcp.runs.settings import Settings
from jaxcp.train.feed import Supply
from jaxcp.train.rollout_logs import RewardedRollout, best_and_worst_lines, reward_metrics
from jaxcp.train.rollouts import Rollout, Rollouts, record_of
from jaxcp.train.watch import Metrics

if TYPE_CHECKING:
    from jaxcp.train.loop import Loop

_DECIDE_THE_SCORE = {"rewards", "reward_weights", *SAMPLING_KEYS}
_DRAWN = np.dtype([("token", "<i4"), ("old_log_prob", "<f4"), ("sampler_log_prob", "<f4")])


class _Round(NamedTuple):
    """All that the steps of a round need, as JSON. A checkpoint in the middle of a round stores it."""

    drawn: list[str]  # for each sample, its array of `_DRAWN` in base64, since a round may have millions of tokens
    advantages: list[float]
    weights: list[float]
    metrics: list[Metrics]  # for each step's part of the prompts

    def record(self, sample: int, question: Question, is_fresh: bool) -> dict[str, Any]:
        drawn = np.frombuffer(base64.b64decode(self.drawn[sample]), _DRAWN)
        columns = Columns(
            advantage=self.advantages[sample],
            weight=self.weights[sample],
            is_fresh=float(is_fresh),
            old_log_probs=drawn["old_log_prob"],
            sampler_log_probs=drawn["sampler_log_prob"],
        )
        return record_of(question, drawn["token"]) | columns._asdict()


class GrpoFeed:
    """The `Feed` of a GRPO run. Only process 0 has `rewards`."""

    def __init__(self, objective: ObjectiveConfig, rollouts: Rollouts, rewards: Rewards | None) -> None:
        self._objective = objective
        self._rollouts = rollouts
        self._prompts = rollouts.prompts
        self._rewards = rewards
        if rewards and self._prompts.sizes:
            rewards.check_keywords(self._prompts.columns)

    def describe(self) -> list[str]:
        return self._rollouts.describe()

    def supply(self, loop: "Loop", given: Sequence[Any] | None) -> Supply:
        objective = self._objective
        questions, earlier_steps = self._rollouts.questions(loop, given)
        fresh = None if earlier_steps else self._rewarded(loop, self._rollouts.for_next_step(loop, questions))
        present = self._round(loop, fresh) if fresh else _Round(**loop.carry)  # type: ignore[arg-type]

        part = earlier_steps % objective.steps_per_generation
        size = len(present.drawn) // objective.steps_per_generation
        records = [
            present.record(sample, questions[sample // objective.samples], is_fresh=not earlier_steps)
            for sample in range(part * size, (part + 1) * size)
        ]
        seconds = {
            "sampling_seconds": fresh.rollout.seconds if fresh else 0.0,
            "reward_seconds": fresh.seconds if fresh else 0.0,
        }
        carry = present._asdict() if earlier_steps + 1 < objective.steps_per_round else None
        return Supply(records, present.metrics[part] | seconds, carry, best_and_worst_lines(fresh) if fresh else ())

    def score(self, loop: "Loop") -> Metrics:
        metrics = reward_metrics(self._rewarded(loop, self._rollouts.held_out(loop)))
        if math.isnan(metrics["reward"]):
            raise RunError(
                "the reward functions returned only None for the prompts of data.held_out, so those give no score; "
                "hold out prompts that they apply to."
            )
        return {"loss": -metrics["reward"]} | metrics

    def held_out_digest(self, settings: Settings) -> str | None:
        return self._rollouts.held_out_digest(self._objective.model_dump_json(include=_DECIDE_THE_SCORE))

    def _progress(self, loop: "Loop") -> TrainerState:
        objective = self._objective
        start = loop.data_start
        steps = start.steps_before(loop.steps_done + 1) / objective.num_iterations
        prompts_done = start.row + steps * objective.prompts_per_step
        epoch = prompts_done / max(sum(self._prompts.sizes), 1)
        return TrainerState(loop.steps_done, loop.config.train.last_step, epoch)

    def _rewarded(self, loop: "Loop", rollout: Rollout) -> RewardedRollout:
        started = time.perf_counter()
        rewarded = None
        # With no mesh, a function that uses JAX does not wait for the other processes.
        with loop.hosts.together(), self._rollouts.signals.at_once(), jax.set_mesh(None):
            if self._rewards:
                keywords = self._keywords(rollout) | {"trainer_state": self._progress(loop)}
                rewarded = self._rewards(keywords, [question.origin for question in rollout.asked])
        rewarded = Rewarded(*loop.hosts.exchange(rewarded)[0])
        by_group = advantages(np.reshape(rewarded.totals, (-1, rollout.samples)), self._objective)
        return RewardedRollout(rollout, rewarded, by_group, time.perf_counter() - started)

    def _keywords(self, rollout: Rollout) -> dict[str, list[Any]]:
        """A record that lacks a column has None in it. An answer to messages is a list of one message."""
        tokenizer = rollout.tokenizer
        questions = rollout.questions
        asked = rollout.asked
        prompts = [tokenizer.decode(each.ids) if each.content is None else each.content for each in questions]
        texts = [tokenizer.decode_answer(answer.tokens) for answer in rollout.answers]
        names = dict.fromkeys([*self._prompts.columns, *(name for each in questions for name in each.columns)])
        return {name: [each.columns.get(name) for each in asked] for name in names} | {
            "prompts": [prompt for prompt in prompts for _ in range(rollout.samples)],
            "completions": [
                [{"role": "assistant", "content": text}] if isinstance(question.content, list) else text
                for question, text in zip(asked, texts, strict=True)
            ],
            "completion_ids": [list(answer.tokens) for answer in rollout.answers],
        }

    def _round(self, loop: "Loop", fresh: RewardedRollout) -> _Round:
        objective = self._objective
        rollout = fresh.rollout
        answers = rollout.answers
        lengths = [len(answer.tokens) for answer in answers]
        is_masked = np.array([objective.mask_truncated_completions and answer.is_truncated for answer in answers])
        weights = token_weights(np.where(is_masked, 0, lengths), objective)
        old_log_probs = list(map(np.zeros, lengths))  # a round's first step takes them from its own forward pass
        if objective.steps_per_round > 1:
            old_log_probs = loop.scorer.log_probs(rollout.records())
        drawn = list(map(_encoded, answers, old_log_probs))
        size = len(rollout.questions) // objective.steps_per_generation
        parts = [slice(first, first + size) for first in range(0, len(rollout.questions), size)]
        metrics = [reward_metrics(fresh, part) for part in parts]
        return _Round(drawn, fresh.advantages.ravel().tolist(), weights.tolist(), metrics)


def _encoded(answer: Answer, old_log_probs: np.ndarray) -> str:
    drawn = np.rec.fromarrays([np.array(answer.tokens), old_log_probs, np.array(answer.log_probs)], _DRAWN)
    return base64.b64encode(drawn.tobytes()).decode()
