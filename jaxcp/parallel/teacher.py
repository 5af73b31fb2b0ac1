"""A frozen teacher beside the model that is trained, on the same mesh and the same tokens."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.models.decoder import Decoder
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.objectives.distill import Distillation
from jaxcp.ops.head import Head
from jaxcp.parallel.layout import Layout


class TeacherOutput(NamedTuple):
    """The teacher's forward pass over one device's tokens. The loss makes logits of it, a chunk at a time."""

    hidden: Array
    head: Head


@dataclass(frozen=True)
class Teacher:
    model: Decoder  # only the shapes of its weights are read
    layout: Layout  # it has its own strategies and kernels, and the student's token order
    config: ObjectiveConfig

    def loss(self, head: Head, student: Head) -> Distillation:
        """Takes both models' heads, as one device holds them."""
        vocabulary = self.model.architecture.vocab_size
        is_narrower = vocabulary < len(student.matrix) * lax.axis_size(student.axis)
        head = _with_columns_of(student, head).rounded(self.model.dtype)
        return Distillation(head, self.config, vocabulary if is_narrower else None)


def _with_columns_of(student: Head, teacher: Head) -> Head:
    """Gives the teacher's head the student's part of the vocabulary, with zeros for the tokens that it lacks.

    Tensor parallelism splits two vocabularies at different ids if they are padded to different sizes.
    """
    size = len(student.matrix)
    if len(teacher.matrix) == size and teacher.axis == student.axis:
        return teacher
    whole = lax.all_gather(teacher.matrix, teacher.axis, tiled=True)
    ids = lax.axis_index(student.axis) * size + jnp.arange(size)
    return replace(teacher, matrix=whole.take(ids, axis=0, fill_value=0), axis=student.axis)
