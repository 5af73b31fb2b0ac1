"""Describes sampled answers and their rewards: in numbers for `metrics.jsonl`, and in words for `samples.jsonl`."""

import math
from typing import NamedTuple

import numpy as np

from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.objectives.rewards import Rewarded
from jaxcp.train.rollouts import Rollout
from jaxcp.train.watch import Metrics

_GROUPS_SHOWN = 2
# A longer text is shown by its start and its end.
_PROMPT_TOKENS_SHOWN = 512
_ANSWER_TOKENS_SHOWN = 2048


class RewardedRollout(NamedTuple):
    rollout: Rollout
    rewarded: Rewarded
    advantages: np.ndarray  # `[prompts, samples]`
    seconds: float  # how long the reward functions took


def length_metrics(rollout: Rollout, prompts: slice = slice(None)) -> Metrics:
    """Sums up the lengths of the answers to these prompts."""
    lengths = _by_group([len(answer.tokens) for answer in rollout.answers], rollout)[prompts]
    is_truncated = _by_group([answer.is_truncated for answer in rollout.answers], rollout)[prompts]
    return {
        "completion_length": _mean(lengths),
        "completion_length_max": int(lengths.max()),
        "truncated": _mean(is_truncated),
    }


def reward_metrics(scored: RewardedRollout, prompts: slice = slice(None)) -> Metrics:
    """Sums up the groups of these prompts, with their lengths. A mean over no rewards is NaN."""
    rollout = scored.rollout
    rewarded = scored.rewarded
    rewards = _by_group(rewarded.totals, rollout)[prompts]
    known = rewards[~np.isnan(rewards)]
    is_varied = np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)
    return {
        "reward": _mean(rewards),
        "reward_std": float(known.std(ddof=1)) if known.size > 1 else 0.0,
        "rewards": {name: _mean(_by_group(each, rollout)[prompts]) for name, each in rewarded.by_function.items()},
        "unrewarded": _mean(np.isnan(rewards)),
        "uniform_groups": _mean(~is_varied),
        **length_metrics(rollout, prompts),
        **({"logged": rewarded.metrics} if rewarded.metrics else {}),
    }


def first_lines(rollout: Rollout) -> list[Metrics]:
    """Returns the first sample of a few prompts."""
    return [_line(rollout, group, 0) for group in range(len(rollout.questions))[:_GROUPS_SHOWN]]


def best_and_worst_lines(scored: RewardedRollout) -> list[Metrics]:
    """Returns the best and the worst sample of a few groups. It prefers groups in which those differ."""
    advantages = scored.advantages
    lines = []
    for group in np.argsort(~advantages.any(axis=1), kind="stable")[:_GROUPS_SHOWN].tolist():
        ranked = np.argsort(-advantages[group], kind="stable").tolist()
        lines += [_rewarded_line(scored, group, sample) for sample in (ranked[0], ranked[-1])]
    return lines


def _rewarded_line(scored: RewardedRollout, group: int, sample: int) -> Metrics:
    index = group * scored.rollout.samples + sample
    rewarded = scored.rewarded
    extras = {name: values[index] for name, values in rewarded.extras.items() if index < len(values)}
    return _line(scored.rollout, group, sample) | {
        "reward": rewarded.totals[index],
        "rewards": {name: values[index] for name, values in rewarded.by_function.items()},
        "advantage": scored.advantages[group, sample].item(),
        **({"extra": extras} if extras else {}),
    }


def _line(rollout: Rollout, group: int, sample: int) -> Metrics:
    question = rollout.questions[group]
    answer = rollout.answers[group * rollout.samples + sample]
    return {
        "record": question.origin,
        "prompt": _shown(question.ids, _PROMPT_TOKENS_SHOWN, rollout.tokenizer),
        "completion": _shown(np.array(answer.tokens), _ANSWER_TOKENS_SHOWN, rollout.tokenizer),
        "is_truncated": answer.is_truncated,
    }


def _by_group(of_samples: list[float], rollout: Rollout) -> np.ndarray:
    return np.reshape(of_samples, (-1, rollout.samples))


def _shown(ids: np.ndarray, most: int, tokenizer: Tokenizer) -> str:
    if len(ids) <= most:
        return tokenizer.decode(ids)
    half = most // 2
    return f"{tokenizer.decode(ids[:half])} [... {len(ids) - most:,} tokens ...] {tokenizer.decode(ids[-half:])}"


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan
