"""Describes the samples of a GRPO round: in numbers for `metrics.jsonl`, and a few in words for `samples.jsonl`."""

import math
from typing import NamedTuple

import numpy as np

from jaxcp.data.prompt_set import Question
from jaxcp.generation.engine import Answer
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.objectives.rewards import Rewarded
from jaxcp.train.watch import Metrics

_GROUPS_SHOWN = 2
# A longer text is shown by its start and its end.
_PROMPT_TOKENS_SHOWN = 512
_ANSWER_TOKENS_SHOWN = 2048


class Rollout(NamedTuple):
    """The answers to some prompts, with their rewards. The samples come prompt by prompt."""

    questions: list[Question]
    answers: list[Answer]
    rewarded: Rewarded
    advantages: np.ndarray  # `[prompts, samples]`
    tokenizer: Tokenizer
    sampling_seconds: float
    reward_seconds: float


def rollout_metrics(rollout: Rollout, prompts: slice) -> Metrics:
    """Sums up the groups of these prompts. A mean over no rewards is NaN."""

    def by_group(of_samples: list[float]) -> np.ndarray:
        return np.reshape(of_samples, rollout.advantages.shape)[prompts]

    rewards = by_group(rollout.rewarded.totals)
    known = rewards[~np.isnan(rewards)]
    lengths = by_group([len(answer.tokens) for answer in rollout.answers])
    is_varied = np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)
    return {
        "reward": _mean(rewards),
        "reward_std": float(known.std(ddof=1)) if known.size > 1 else 0.0,
        "rewards": {name: _mean(by_group(each)) for name, each in rollout.rewarded.by_function.items()},
        "unrewarded": _mean(np.isnan(rewards)),
        "uniform_groups": _mean(~is_varied),
        "completion_length": _mean(lengths),
        "completion_length_max": int(lengths.max()),
        "truncated": _mean(by_group([answer.is_truncated for answer in rollout.answers])),
        **({"logged": rollout.rewarded.metrics} if rollout.rewarded.metrics else {}),
    }


def sample_lines(rollout: Rollout) -> list[Metrics]:
    """Returns the best and the worst sample of a few groups. It prefers groups in which those differ."""
    advantages = rollout.advantages
    lines = []
    for group in np.argsort(~advantages.any(axis=1), kind="stable")[:_GROUPS_SHOWN].tolist():
        ranked = np.argsort(-advantages[group], kind="stable").tolist()
        lines += [_line(rollout, group, sample) for sample in (ranked[0], ranked[-1])]
    return lines


def _line(rollout: Rollout, group: int, sample: int) -> Metrics:
    index = group * rollout.advantages.shape[1] + sample
    question = rollout.questions[group]
    answer = rollout.answers[index]
    rewarded = rollout.rewarded
    extras = {name: values[index] for name, values in rewarded.extras.items() if index < len(values)}
    return {
        "record": question.origin,
        "prompt": _shown(question.ids, _PROMPT_TOKENS_SHOWN, rollout.tokenizer),
        "completion": _shown(np.array(answer.tokens), _ANSWER_TOKENS_SHOWN, rollout.tokenizer),
        "is_truncated": answer.is_truncated,
        "reward": rewarded.totals[index],
        "rewards": {name: values[index] for name, values in rewarded.by_function.items()},
        "advantage": rollout.advantages[group, sample].item(),
        **({"extra": extras} if extras else {}),
    }


def _shown(ids: np.ndarray, most: int, tokenizer: Tokenizer) -> str:
    if len(ids) <= most:
        return tokenizer.decode(ids)
    half = most // 2
    return f"{tokenizer.decode(ids[:half])} [... {len(ids) - most:,} tokens ...] {tokenizer.decode(ids[-half:])}"


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan
