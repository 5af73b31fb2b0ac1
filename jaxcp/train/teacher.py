"""Opens a run's teacher, says which of the config's options it takes, and checks that it has the student's tokens.

A run does not store its teacher, which may be far larger than the student. Each start reads it again, and the run's
settings hold its checksum and its architecture. So a teacher may move, and a resume notices if it has changed.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.attn.strategies.choice import LATENT_RING
from jaxcp.data.config import DataConfig
from jaxcp.hf.tokenizer import Tokenizer, tokenizer_in
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import lengthened, rescaled
from jaxcp.models.decoder import Weights
from jaxcp.parallel.config import head_tiles
from jaxcp.runs.checksums import checksum
from jaxcp.runs.settings import Settings
from jaxcp.runs.source import Source, open_source
from jaxcp.train.config import Config
from jaxcp.train.record import teacher_to_read


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """Says in an error that "the model" is the teacher."""
    try:
        yield
    except InputError as error:
        raise InputError(f"for objective.teacher, {error}") from error


def teacher_of(config: Config) -> Source | None:
    """Reads no weights. The teacher's MTP modules are left out, since only its next token is taught."""
    if (given := config.objective.teacher) is None:
        return None
    with about_the_teacher():
        exact = teacher_to_read(config, given)
        source = open_source(exact.source, exact.step, exact.revision)
        architecture = rescaled(source.architecture, given).changed(mtp_depth=0)
        longer = lengthened(architecture, config.data.seq_len)
    if source.read_weights and architecture.is_past_its_context(config.data.seq_len):
        say(
            f"note: data.seq_len={config.data.seq_len} is past the teacher's {architecture.max_position_embeddings} "
            "tokens; objective.teacher.rope_scaling extends its context."
        )
    return source.with_architecture(longer)


def as_student(config: Config, student: Architecture, teacher: Architecture | None) -> Config:
    """Returns the config for the student's layout. `parallel.expert` may be meant for the teacher alone."""
    if teacher and teacher.expert_layers and not student.expert_layers:
        return _changed(config, parallel={"expert": 1})
    return config


def as_teacher(config: Config, teacher: Architecture, tensor: int) -> Config:
    """Returns the config for the teacher's layout, without the options that need a kind of layer which it lacks.

    Its head tile is the largest that suits its heads and is no larger than the student's. It has no backward pass.
    """
    train: dict[str, object] = {"remat": "layer", "expert_balancing": None}
    parallel: dict[str, object] = {}
    strategy = config.parallel.strategy
    lacks_latent = strategy == LATENT_RING and not teacher.has_latent
    lacks_windows = strategy == "halo" and not all(map(teacher.window, teacher.attention_kinds))
    if lacks_latent or lacks_windows:
        parallel["strategy"] = "auto"
    if not teacher.expert_layers:
        parallel["expert"] = 1
    if tile := config.train.head_tile:
        train["head_tile"] = max((size for size in head_tiles(teacher, tensor) if size <= tile), default=None)
    return _changed(config, train=train, parallel=parallel)


def _changed(config: Config, **sections: dict[str, object]) -> Config:
    """Validates nothing, since `jaxcp plan` calls it for each of thousands of layouts."""
    changed = {name: getattr(config, name).model_copy(update=keys) for name, keys in sections.items()}
    return config.model_copy(update=changed)


def shared_tokenizer(data: DataConfig, student: Source, teacher: Source) -> Tokenizer:
    """Returns the tokenizer of both models. A student that has none, as with fresh weights, takes its teacher's."""
    owner = student if data.tokenizer or _tokenizer_of(student) else teacher
    tokenizer = owner.tokenizer(data.tokenizer, data.chat_template)
    _check_same_tokens(teacher, tokenizer, student.architecture.vocab_size)
    return tokenizer


def _tokenizer_of(model: Source) -> Tokenizer | None:
    return tokenizer_in(model.files) if model.files else None


def _check_same_tokens(teacher: Source, student: Tokenizer, students_vocabulary: int) -> None:
    """Refuses a teacher for which some id is another token. The vocabularies may be padded to different sizes."""
    remedy = "use a teacher with the student's tokenizer"
    with about_the_teacher():
        tokenizer = _tokenizer_of(teacher)
    if tokenizer:
        if difference := _difference(tokenizer.tokens, student.tokens):
            raise InputError(
                f"objective.teacher={teacher.name!r} has another tokenizer: {difference}. Distillation compares the "
                f"two models id by id; {remedy}."
            )
        return
    if (size := teacher.architecture.vocab_size) < min(student.size, students_vocabulary):
        raise InputError(
            f"objective.teacher={teacher.name!r} has vocab_size={size}, so it lacks the student's token "
            f"{student.tokens.get(size)!r}; {remedy}."
        )
    if student.digest:
        say(f"note: the teacher {teacher.name} has no tokenizer, so its ids are taken to be the student's.")


def _difference(teachers: dict[int, str], students: dict[int, str]) -> str | None:
    for index in sorted(teachers.keys() | students.keys()):
        if teachers.get(index) != students.get(index):
            first, second = (repr(each[index]) if index in each else "no token" for each in (teachers, students))
            return f"id {index} is {first} for the teacher, and {second} for the student"
    return None


class LoadedTeacher(NamedTuple):
    source: Source
    weights: Weights

    def settings(self) -> Settings:
        """All processes must call it together. `max_position_embeddings` follows `data.seq_len`, so it is left out."""
        values = self.source.architecture.as_json()
        del values["max_position_embeddings"]
        architecture = {f"objective.teacher.{key}": x for key, x in values.items()}
        return {"objective.teacher": checksum(self.weights)} | architecture

    def free(self) -> None:
        """Takes the weights off the devices, whoever still refers to them."""
        for array in jax.tree.leaves(self.weights):
            array.delete()


def read_teacher(teacher: Source, shapes: Weights | None) -> LoadedTeacher:
    assert shapes
    with about_the_teacher():
        return LoadedTeacher(teacher, teacher.weights(shapes))
