"""Supplies the steps of a GRPO run, by sampling answers from the live weights and having them rewarded.

A *round* samples once, for `steps_per_generation` steps' worth of prompts. Its steps then take those prompts part by
part, `num_iterations` times over. Every process gets all samples, and only process 0 calls the reward functions.

Sampling and rewarding may take longer than a preempted job has left, so a signal ends them at once.
"""

import base64
import hashlib
import json
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxcp._errors import InputError, Interrupted, RunError
from jaxcp.data.prompt_set import PromptSet, Question
from jaxcp.generation.engine import Answer, generate
from jaxcp.generation.request import PromptError, checked_request
from jaxcp.objectives.grpo import Columns, advantages, token_weights
from jaxcp.objectives.rewards import Rewarded, Rewards, TrainerState
from jaxcp.train.config import Config
from jaxcp.train.feed import Supply
from jaxcp.train.rollout_logs import Rollout, rollout_metrics, sample_lines
from jaxcp.train.stop import Signals
from jaxcp.train.watch import Metrics

if TYPE_CHECKING:
    from jaxcp.train.loop import Loop

_HELD_OUT_KEY = 0  # a round's key is that of its first step, and steps count from 1
# The held-out reward depends on these keys of the objective.
_DECIDE_THE_SCORE = {"rewards", "reward_weights", "samples", "max_new_tokens", "temperature", "top_k", "top_p"}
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
        return _record(question, drawn["token"]) | columns._asdict()


class Rollouts:
    """The `Feed` of a GRPO run. `config` has the sizes of the rows, and only process 0 has `rewards`."""

    def __init__(self, config: Config, prompts: PromptSet, rewards: Rewards | None, signals: Signals) -> None:
        self._config = config
        self._objective = config.objective
        self._prompts = prompts
        self._rewards = rewards
        self._signals = signals
        if rewards and prompts.sizes:
            rewards.check_keywords(prompts.columns)

    def describe(self) -> list[str]:
        objective = self._objective
        data = self._config.data
        lines = [
            f"samples:  {objective.samples} for each of {objective.prompts_per_step} prompts a step, of up to "
            f"{objective.max_new_tokens:,} tokens, trained in rows of {data.batch_size} x {data.seq_len:,}"
        ]
        if self._prompts.purpose.sharing and (longest := self._prompts.longest):
            group = objective.tokens_of_group(longest)
            if group > data.seq_len == self._prompts.config.seq_len:
                lines.append(
                    f"note: a prompt with all its samples may take {group:,} tokens. Where they need several rows, "
                    "each row computes the prompt again; a longer data.seq_len avoids that."
                )
        return lines

    def supply(self, loop: "Loop", given: Sequence[Any] | None) -> Supply:
        objective = self._objective
        if given is None:
            questions, earlier_steps = self._prompts.round_of(loop.steps_done + 1, self._config.seed, loop.data_start)
        else:
            questions = self._from_memory(loop, given)
            earlier_steps = 0
        rollout = None if earlier_steps else self._rollout(loop, questions, loop.steps_done + 1)
        present = self._round(loop, rollout) if rollout else _Round(**loop.carry)  # type: ignore[arg-type]

        part = earlier_steps % objective.steps_per_generation
        size = len(present.drawn) // objective.steps_per_generation
        records = [
            present.record(sample, questions[sample // objective.samples], is_fresh=not earlier_steps)
            for sample in range(part * size, (part + 1) * size)
        ]
        seconds = {
            "sampling_seconds": rollout.sampling_seconds if rollout else 0.0,
            "reward_seconds": rollout.reward_seconds if rollout else 0.0,
        }
        carry = present._asdict() if earlier_steps + 1 < objective.steps_per_round else None
        return Supply(records, present.metrics[part] | seconds, carry, sample_lines(rollout) if rollout else ())

    def score(self, loop: "Loop") -> Metrics:
        """Every scoring draws with the same key, so that its result changes only with the weights."""
        rollout = self._rollout(loop, self._prompts.scored(), _HELD_OUT_KEY)
        metrics = rollout_metrics(rollout, slice(None))
        if math.isnan(metrics["reward"]):
            raise RunError(
                "the reward functions returned only None for the prompts of data.held_out, so those give no score; "
                "hold out prompts that they apply to."
            )
        return {"loss": -metrics["reward"]} | metrics

    def held_out_digest(self) -> str | None:
        if not self._prompts.held_out_prompts:
            return None
        options = self._objective.model_dump_json(include=_DECIDE_THE_SCORE)
        return _digest(self._prompts.scored(), json.dumps([self._config.seed, options]))

    def _from_memory(self, loop: "Loop", records: Sequence[Any]) -> list[Question]:
        objective = self._objective
        if objective.steps_per_round > 1:
            raise InputError(
                "step makes one update from its records, but objective.num_iterations and steps_per_generation ask for "
                f"{objective.steps_per_round}; remove those, or put the prompts into data.files and pass no records."
            )
        with loop.hosts.together():
            questions = self._prompts.from_memory(records)
            for question in questions:
                if len(question.ids) + objective.max_new_tokens > (length := self._config.data.seq_len):
                    raise InputError(
                        f"{question.origin} has {len(question.ids):,} tokens, but the rows have {length:,} for a "
                        "prompt and its answer, since they are sized for data.files; shorten it, or name no files."
                    )
        loop.hosts.check_same({"the digest of the step's prompts": _digest(questions)})
        return questions

    def _progress(self, loop: "Loop") -> TrainerState:
        objective = self._objective
        start = loop.data_start
        steps = start.steps_before(loop.steps_done + 1) / objective.num_iterations
        prompts_done = start.row + steps * objective.prompts_per_step
        epoch = prompts_done / max(sum(self._prompts.sizes), 1)
        return TrainerState(loop.steps_done, loop.config.train.last_step, epoch)

    def _rollout(self, loop: "Loop", questions: list[Question], key_number: int) -> Rollout:
        started = time.perf_counter()
        try:
            answers = self._sampled(loop, questions, key_number)
        except PromptError as error:
            raise InputError(f"{questions[error.index].origin} {error.fault}") from None
        sampled = time.perf_counter()
        rewarded = None
        # With no mesh, a function that uses JAX does not wait for the other processes.
        with loop.hosts.together(), self._signals.at_once(), jax.set_mesh(None):
            if self._rewards:
                keywords = self._keywords(questions, answers) | {"trainer_state": self._progress(loop)}
                rewarded = self._rewards(keywords, [each.origin for each in self._repeated(questions)])
        rewarded = Rewarded(*loop.hosts.exchange(rewarded)[0])
        return Rollout(
            questions=questions,
            answers=answers,
            rewarded=rewarded,
            advantages=advantages(np.reshape(rewarded.totals, (len(questions), -1)), self._objective),
            tokenizer=self._prompts.tokenizer,
            sampling_seconds=sampled - started,
            reward_seconds=time.perf_counter() - sampled,
        )

    def _sampled(self, loop: "Loop", questions: list[Question], key_number: int) -> list[Answer]:
        objective = self._objective
        model = loop.model
        with jax.set_mesh(None):
            key = jax.random.fold_in(jax.random.key(self._config.seed), key_number)
            request = checked_request(
                model.architecture,
                [question.ids for question in questions],
                objective.max_new_tokens,
                temperature=objective.temperature,
                top_k=objective.top_k,
                top_p=objective.top_p,
                key=key,
                stop_tokens=model.stop_tokens,
                samples=objective.samples,
            )

        def stop_at_a_signal(*_: int) -> None:
            if loop.in_any_process(self._signals.came):
                raise Interrupted

        return generate(model, model.parallelism, request, stop_at_a_signal, loop.watchdog.waiting)

    def _keywords(self, questions: list[Question], answers: list[Answer]) -> dict[str, list[Any]]:
        """A record that lacks a column has None in it. An answer to messages is a list of one message."""
        tokenizer = self._prompts.tokenizer
        prompts = [tokenizer.decode(each.ids) if each.content is None else each.content for each in questions]
        texts = [tokenizer.decode_answer(answer.tokens) for answer in answers]
        names = dict.fromkeys([*self._prompts.columns, *(name for each in questions for name in each.columns)])
        of_samples = self._repeated(questions)
        return {name: [each.columns.get(name) for each in of_samples] for name in names} | {
            "prompts": self._repeated(prompts),
            "completions": [
                [{"role": "assistant", "content": text}] if isinstance(question.content, list) else text
                for question, text in zip(of_samples, texts, strict=True)
            ],
            "completion_ids": [list(answer.tokens) for answer in answers],
        }

    def _round(self, loop: "Loop", rollout: Rollout) -> _Round:
        objective = self._objective
        answers = rollout.answers
        lengths = [len(answer.tokens) for answer in answers]
        is_masked = np.array([objective.mask_truncated_completions and answer.is_truncated for answer in answers])
        weights = token_weights(np.where(is_masked, 0, lengths), objective)
        old_log_probs = list(map(np.zeros, lengths))  # a round's first step takes them from its own forward pass
        if objective.steps_per_round > 1:
            samples = zip(self._repeated(rollout.questions), answers, strict=True)
            old_log_probs = loop.log_probs([_record(question, answer.tokens) for question, answer in samples])
        drawn = list(map(_encoded, answers, old_log_probs))
        size = len(rollout.questions) // objective.steps_per_generation
        parts = [slice(first, first + size) for first in range(0, len(rollout.questions), size)]
        metrics = [rollout_metrics(rollout, part) for part in parts]
        return _Round(drawn, rollout.advantages.ravel().tolist(), weights.tolist(), metrics)

    def _repeated(self, of_prompts: list[Any]) -> list[Any]:
        """Turns an entry for each prompt into one for each sample."""
        return [each for each in of_prompts for _ in range(self._objective.samples)]


def _record(question: Question, completion: Sequence[int] | np.ndarray) -> dict[str, Any]:
    return {"prompt_ids": question.ids, "completion_ids": completion}


def _encoded(answer: Answer, old_log_probs: np.ndarray) -> str:
    drawn = np.rec.fromarrays([np.array(answer.tokens), old_log_probs, np.array(answer.log_probs)], _DRAWN)
    return base64.b64encode(drawn.tobytes()).decode()


def _digest(questions: list[Question], options: str = "") -> str:
    return hashlib.sha256(options.encode() + b"".join(each.digest() for each in questions)).hexdigest()[:16]
