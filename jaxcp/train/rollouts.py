"""Samples answers to a run's prompts from its live weights. The feeds of GRPO and of distillation build on that.

Every process gets all samples. Sampling may take longer than a preempted job has left, so a signal ends it at once.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxcp._errors import InputError, Interrupted
from jaxcp.data.prompt_set import PromptSet, Question
from jaxcp.generation.engine import Answer, generate
from jaxcp.generation.request import PromptError, checked_request
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.objectives.config import SAMPLING_KEYS
from jaxcp.train.config import Config
from jaxcp.train.stop import Signals

if TYPE_CHECKING:
    from jaxcp.train.loop import Loop

_HELD_OUT_KEY = 0  # a round's key is that of its first step, and steps count from 1


class Rollout(NamedTuple):
    """The answers to some prompts. They come prompt by prompt, and each prompt has equally many."""

    questions: list[Question]
    answers: list[Answer]
    tokenizer: Tokenizer
    seconds: float  # how long the sampling took

    @property
    def samples(self) -> int:
        return len(self.answers) // len(self.questions)

    @property
    def asked(self) -> list[Question]:
        """The prompt of each answer."""
        return [question for question in self.questions for _ in range(self.samples)]

    def records(self) -> list[dict[str, Any]]:
        return [record_of(question, answer.tokens) for question, answer in zip(self.asked, self.answers, strict=True)]


class Rollouts:
    """Samples the rollouts of a run. `config` has the sizes of the rows."""

    def __init__(self, config: Config, prompts: PromptSet, signals: Signals) -> None:
        self.prompts = prompts
        self.signals = signals
        self._config = config
        self._objective = config.objective

    def describe(self) -> list[str]:
        objective = self._objective
        data = self._config.data
        lines = [
            f"samples:  {objective.samples} for each of {objective.prompts_per_step} prompts a step, of up to "
            f"{objective.max_new_tokens:,} tokens, trained in rows of {data.batch_size} x {data.seq_len:,}"
        ]
        if self.prompts.purpose.sharing and (longest := self.prompts.longest):
            group = objective.tokens_of_group(longest)
            if group > data.seq_len == self.prompts.config.seq_len:
                lines.append(
                    f"note: a prompt with all its samples may take {group:,} tokens. Where they need several rows, "
                    "each row computes the prompt again; a longer data.seq_len avoids that."
                )
        return lines

    def questions(self, loop: "Loop", given: Sequence[Any] | None) -> tuple[list[Question], int]:
        """Returns the prompts of the next step's round, and how many steps of that round are done."""
        if given is None:
            return self.prompts.round_of(loop.steps_done + 1, self._config.seed, loop.data_start)
        return self._from_memory(loop, given), 0

    def for_next_step(self, loop: "Loop", questions: list[Question]) -> Rollout:
        return self._rollout(loop, questions, loop.steps_done + 1)

    def held_out(self, loop: "Loop") -> Rollout:
        """Every call draws with the same key, so that its result changes only with the weights."""
        return self._rollout(loop, self.prompts.scored(), _HELD_OUT_KEY)

    def held_out_digest(self, options: str) -> str | None:
        """Identifies the held-out prompts and their key, together with the `options` that decide their score."""
        if not self.prompts.held_out_prompts:
            return None
        return _digest(self.prompts.scored(), json.dumps([self._config.seed, options]))

    def _from_memory(self, loop: "Loop", records: Sequence[Any]) -> list[Question]:
        objective = self._objective
        if objective.steps_per_round > 1:
            raise InputError(
                "step makes one update from its records, but objective.num_iterations and steps_per_generation ask for "
                f"{objective.steps_per_round}; remove those, or put the prompts into data.files and pass no records."
            )
        with loop.hosts.together():
            questions = self.prompts.from_memory(records)
            for question in questions:
                if len(question.ids) + objective.max_new_tokens > (length := self._config.data.seq_len):
                    raise InputError(
                        f"{question.origin} has {len(question.ids):,} tokens, but the rows have {length:,} for a "
                        "prompt and its answer, since they are sized for data.files; shorten it, or name no files."
                    )
        loop.hosts.check_same({"the digest of the step's prompts": _digest(questions)})
        return questions

    def _rollout(self, loop: "Loop", questions: list[Question], key_number: int) -> Rollout:
        started = time.perf_counter()
        try:
            answers = self._answers(loop, [question.ids for question in questions], key_number)
        except PromptError as error:
            raise InputError(f"{questions[error.index].origin} {error.fault}") from None
        return Rollout(questions, answers, self.prompts.tokenizer, time.perf_counter() - started)

    def _answers(self, loop: "Loop", prompts: list[np.ndarray], key_number: int) -> list[Answer]:
        model = loop.model
        options = {name: getattr(self._objective, name) for name in SAMPLING_KEYS}
        with jax.set_mesh(None):
            key = jax.random.fold_in(jax.random.key(self._config.seed), key_number)
            request = checked_request(model.architecture, prompts, key=key, stop_tokens=model.stop_tokens, **options)

        def stop_at_a_signal(*_: int) -> None:
            if loop.in_any_process(self.signals.came):
                raise Interrupted

        return generate(model, model.parallelism, request, stop_at_a_signal, loop.watchdog.waiting)


def record_of(question: Question, completion: Sequence[int] | np.ndarray) -> dict[str, Any]:
    return {"prompt_ids": question.ids, "completion_ids": completion}


def _digest(questions: list[Question], options: str = "") -> str:
    return hashlib.sha256(options.encode() + b"".join(each.digest() for each in questions)).hexdigest()[:16]
