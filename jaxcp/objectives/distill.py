"""Distillation, by the generalised Jensen-Shannon divergence of GKD (Agarwal et al. 2023, arXiv 2306.13649).

    beta KL(T || M) + (1 - beta) KL(S || M),  where M = beta T + (1 - beta) S

T is the teacher's distribution of the next token, and S is the student's. The formula gives 0 at both ends, so there
beta = 0 stands for the forward KL(T || S), and beta = 1 for the reverse KL(S || T).

Both distributions are over the ids that both models have. If the student's vocabulary is padded further, the loss adds
-log S(those ids), or nothing would keep it from drawing padding. The forward KL is then that of its whole vocabulary.
"""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.ops.head import Head, HeadLabels, Logits, TokenLosses

_IMPOSSIBLE = -1e30  # the logit of a token that only one model has; -inf would make NaN of its 0 log 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Distillation:
    """A `HeadLoss`. The `extras` of its labels are the teacher's hidden states."""

    teacher: Head  # it has the same columns as the student's logits on this device
    config: ObjectiveConfig = field(metadata={"static": True})
    # If the student's vocabulary is padded further than the teacher's, this is the size of the teacher's.
    shared_vocabulary: int | None = field(default=None, metadata={"static": True})

    def __call__(self, logits: Logits, labels: HeadLabels) -> TokenLosses:
        student = logits._replace(values=logits.values / self.config.temperature)
        teacher = logits._replace(values=self.teacher.logits(labels.extras) / self.config.temperature)
        padding_loss: Array | float = 0.0
        if self.shared_vocabulary:
            shared = _up_to(self.shared_vocabulary, student)
            padding_loss = student.logsumexp() - shared.logsumexp()
            student = shared
            teacher = _up_to(self.shared_vocabulary, teacher)
        terms = divergence_terms(student.log_softmax(), teacher.log_softmax(), self.config.beta)
        divergence = logits.sum(terms) + padding_loss
        next_token_loss = -logits.log_prob(labels.targets)
        weight = self.config.next_token_weight
        losses = (1 - weight) * divergence + weight * next_token_loss if weight else divergence
        return TokenLosses(losses, {"divergence": divergence, "next_token_loss": next_token_loss})


def _up_to(size: int, logits: Logits) -> Logits:
    return logits._replace(values=jnp.where(logits.ids < size, logits.values, _IMPOSSIBLE))


def divergence_terms(student: Array, teacher: Array, beta: float) -> Array:
    """Takes log-probabilities, and returns the terms whose sum over the vocabulary is the divergence."""
    if beta == 0:
        return _kl_terms(teacher, student)
    if beta == 1:
        return _kl_terms(student, teacher)
    mixture = jnp.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl_terms(teacher, mixture) + (1 - beta) * _kl_terms(student, mixture)


def _kl_terms(log_p: Array, log_q: Array) -> Array:
    return jnp.exp(log_p) * (log_p - log_q)
