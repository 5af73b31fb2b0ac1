"""Distillation written plainly in PyTorch, with whole logits and one record at a time."""

import numpy as np
import torch

from tests.hf.helpers import tiny_model


def saved_teacher(folder, variant="gemma2", name="teacher", **changes):
    """It is wider than the tiny students, except Phi-3, whose RoPE factors fix its width."""
    width = {} if variant == "phi3" else {"hidden_size": 48}
    (model := tiny_model(variant, **width | changes)).save_pretrained(folder / name)
    return model


def torch_divergence(student_logits, teacher_logits, beta=0.0, temperature=1.0):
    """Returns one value for each token, over the ids that both models have. The student pays for its other ids."""
    size = min(student_logits.shape[-1], teacher_logits.shape[-1])
    padding = -torch.log1p(-(student_logits / temperature).softmax(-1)[..., size:].sum(-1))
    student = torch.distributions.Categorical(logits=student_logits[..., :size] / temperature)
    teacher = torch.distributions.Categorical(logits=teacher_logits[..., :size] / temperature)
    kl = torch.distributions.kl_divergence
    if beta in (0, 1):
        return padding + (kl(student, teacher) if beta else kl(teacher, student))
    mixture = torch.distributions.Categorical(probs=beta * teacher.probs + (1 - beta) * student.probs)
    return padding + beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def torch_distillation(student, teacher, records, beta=0.0, temperature=1.0, next_token_weight=0.0):
    """Returns the mean loss of the targets. A record has `input_ids`, or `prompt_ids` and `completion_ids`."""
    losses = []
    for record in records:
        prompt = record.get("prompt_ids", [])
        ids = torch.tensor(np.append(prompt, record.get("completion_ids", record.get("input_ids")))).long()
        first = max(len(prompt) - 1, 0)
        logits = student(ids[None]).logits[0, first:-1]
        with torch.no_grad():
            teachers = teacher(ids[None]).logits[0, first:-1]
        ordinary = torch.nn.functional.cross_entropy(logits, ids[first + 1 :], reduction="none")
        divergence = torch_divergence(logits, teachers, beta, temperature)
        losses.append((1 - next_token_weight) * divergence + next_token_weight * ordinary)
    return torch.cat(losses).mean()
