"""Group relative policy optimisation (GRPO: Shao et al. 2024, arXiv 2402.03300).

A *group* is the samples of one prompt. The host gives each sample an advantage and a weight, and then for each token

    ratio = exp(log_prob - old_log_prob)
    kl = ratio * (exp(d) - d - 1), where d = reference_log_prob - log_prob
    loss = weight * (beta * kl - min(ratio * advantage, clip(ratio, 1 - epsilon, 1 + epsilon_high) * advantage))

The step's loss is the sum over its tokens. The losses `grpo`, `dapo` (arXiv 2503.14476) and `dr_grpo` (arXiv
2503.20783) differ only in the weights.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.objectives import Objective, SumOverTokens, Targets
from jaxcp.objectives.config import ObjectiveConfig

_LEAST_DEVIATION = 1e-4  # it is added to the standard deviation that divides the advantages


class Columns(NamedTuple):
    """What the loss needs to know of a sample. The first three are one number, and the others one for each token.

    On the host they are Python's numbers and lists, and in the loss they are the arrays of `Targets.columns`.
    """

    advantage: Any
    weight: Any
    is_fresh: Any  # 1 if the weights are still those that sampled it, and otherwise 0
    old_log_probs: Any  # the trainer's, under the weights that sampled it; not read if it is fresh
    sampler_log_probs: Any  # only for the metrics


def grpo(config: ObjectiveConfig) -> Objective:
    low = 1 - config.epsilon
    high = 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)

    def loss(log_probs: Array, targets: Targets) -> tuple[Array, dict[str, Array]]:
        columns = Columns(**targets.columns)
        is_trained = targets.is_target & (columns.weight > 0)

        def mean(x: Array, where: Array = is_trained) -> Array:
            return x.sum(where=where) / jnp.maximum(where.sum(), 1)

        old_log_probs = jnp.where(columns.is_fresh > 0, lax.stop_gradient(log_probs), columns.old_log_probs)
        ratio = jnp.exp(jnp.where(is_trained, log_probs - old_log_probs, 0))
        is_clipped = jnp.where(columns.advantage > 0, ratio > high, (columns.advantage < 0) & (ratio < low))
        losses = -columns.advantage * jnp.where(is_clipped, jnp.where(ratio > high, high, low), ratio)
        gaps = jnp.where(targets.is_target, jnp.abs(old_log_probs - columns.sampler_log_probs), 0)
        metrics = {
            "clipped": mean(is_clipped),
            "ratio": 1 + mean(ratio - 1),
            "sampler_gap": mean(gaps, targets.is_target),
            "sampler_gap_max": gaps.max(),
        }
        if config.beta:
            difference = jnp.where(is_trained, targets.reference_log_probs - log_probs, 0)
            kl = jnp.expm1(difference) - difference
            if config.use_bias_correction_kl:
                kl *= ratio
            losses += config.beta * kl
            metrics["kl"] = mean(kl)
        return jnp.sum(columns.weight * losses), metrics

    return SumOverTokens(
        loss, columns=Columns._fields, uses_reference=config.uses_reference, temperature=config.temperature
    )


def advantages(rewards: np.ndarray, config: ObjectiveConfig) -> np.ndarray:
    """Takes a round's rewards as `[prompts, samples]` in float64, with NaN where a sample has none.

    Such a sample is left out of the statistics, and gets 0.
    """
    known = np.ma.masked_invalid(rewards)
    above_least = known - known.min(axis=1, keepdims=True)  # equal rewards give exactly 0, however their mean rounds
    centred = above_least - above_least.mean(axis=1, keepdims=True)
    if config.scale_rewards == "none":
        return centred.filled(0)
    spread = known if config.scale_rewards == "group" else known.reshape(1, -1)
    return (centred / (spread.std(axis=1, ddof=1, keepdims=True) + _LEAST_DEVIATION)).filled(0)


def token_weights(lengths: np.ndarray, config: ObjectiveConfig) -> np.ndarray:
    """Returns the weight of one token of each of a round's samples. A sample that is masked has the length 0."""
    samples_per_step = lengths.size / config.steps_per_generation
    divisors = {
        "dapo": max(lengths.sum(), 1) / config.steps_per_generation,
        "grpo": samples_per_step * np.maximum(lengths, 1),
        "dr_grpo": samples_per_step * config.max_new_tokens,
    }
    return (lengths > 0) / divisors[config.loss_type]
