"""`jaxcp eval` checks its inputs, scores each model in turn, and writes the results.

Loss by position shows whether a model gains from a long context or breaks down in it. The other measures are in
`longppl`, `passkey` and `tasks`.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp.data.listing import list_files
from jaxcp.data.records import read_document
from jaxcp.eval.longppl import KeyTokens
from jaxcp.eval.passkey import make_trial, passkey_grid, passkeys
from jaxcp.eval.picture import draw
from jaxcp.eval.subject import Scorer, Subject, SubjectConfig
from jaxcp.eval.tasks import PROBLEMS, check_task_fits, make_task_trial
from jaxcp.parallel.config import ParallelConfig
from jaxcp.parallel.mesh import make_mesh
from jaxcp.storage.files import make_writable, output_files, write_json

_BUCKETS = 8
_HEADINGS = {  # by task
    "passkey": "passkeys found",
    "keys": "all keys found",
    "distractors": "keys found among distractors",
    "chains": "chains followed",
}


@dataclass(frozen=True)
class EvalSettings:
    texts: Sequence[str]
    tokens: int | None
    windows: int
    bucket: int | None
    passkey_lengths: Sequence[int]
    depths: Sequence[float]
    trials: int
    special_tokens: bool
    context: int
    dtype: str
    tasks: Sequence[str]
    longppl: str | None  # the evaluator
    short: int


def evaluate(models: Sequence[str], settings: EvalSettings, output: str, overwrite: bool) -> None:
    if not set(settings.tasks) <= _HEADINGS.keys() or len(set(settings.tasks)) < len(settings.tasks):
        raise InputError(
            f"--tasks={','.join(settings.tasks)!r} must be any of {', '.join(_HEADINGS)}, each at most once and with "
            "commas between them; try passkey,chains."
        )
    files = output_files(output, [".json", ".png"], overwrite)
    paths = list_files(settings.texts, "--text").paths if settings.texts else []
    texts = {str(path): read_document(path) for path in paths}
    mesh = make_mesh(ParallelConfig(context=settings.context), flag="--context")
    subjects = [Subject(SubjectConfig.parse(model), mesh, settings.dtype) for model in models]
    length = settings.tokens or max(subject.architecture.max_position_embeddings for subject in subjects)
    for subject in subjects:
        subject.architecture.check_length(length * bool(texts), "--tokens")
        subject.architecture.check_length(max(settings.passkey_lengths, default=0), "--passkey")
    if len({subject.tokenizer.digest for subject in subjects}) > 1:
        say("note: these models' tokenizers are not the same files; if they cut text differently, so do the positions.")

    # Whatever is too short is refused now, and not after the first model's minutes of work.
    exams = [_Exam(subject, texts, length, settings) for subject in subjects]
    key_tokens = None
    if settings.longppl is not None:
        evaluator = Subject(SubjectConfig.parse(settings.longppl), mesh, settings.dtype)
        evaluator.architecture.check_length(length, "--tokens")
        rows, _ = _windows(evaluator, texts, length, settings)
        key_tokens = KeyTokens(evaluator, rows, settings.short, settings.special_tokens)
        for subject, exam in zip(subjects, exams, strict=True):
            key_tokens.check_same_tokens(subject, exam.rows)
    make_writable(files[0])
    if key_tokens:
        key_tokens.find()
    results: list[dict[str, Any]] = []
    for exam in exams:
        results.append(exam.take(key_tokens))
        try:  # after each model, so that a later failure loses nothing
            write_json(
                files[0], {"settings": asdict(settings) | {"tokens": length if texts else None}, "models": results}
            )
            draw(results, _HEADINGS, files[1])
        except OSError as error:
            raise RunError(f"writing {error.filename} failed ({error.strerror}); the results are above.") from None
    say(f"wrote {files[0]} and {files[1]}")


class _Exam:
    def __init__(self, subject: Subject, texts: dict[str, str], length: int, settings: EvalSettings) -> None:
        self._subject, self._length, self._settings = subject, length, settings
        self.rows, self._totals = _windows(subject, texts, length, settings)
        if settings.passkey_lengths:
            shortest = min(settings.passkey_lengths)
            for task, key in itertools.product(settings.tasks, passkeys(settings.trials)):
                if task in PROBLEMS:
                    check_task_fits(subject, task, shortest, key, settings.special_tokens)
                else:
                    make_trial(subject, shortest, 0, key, settings.special_tokens)

    def take(self, key_tokens: KeyTokens | None) -> dict[str, Any]:
        subject, settings, architecture = self._subject, self._settings, self._subject.architecture
        say(f"{subject.name}, in {subject.tokenizer.name}")
        result: dict[str, Any] = {
            "name": subject.name,
            "source": subject.origin,
            "max_position_embeddings": architecture.max_position_embeddings,
            "rope_scaling": architecture.as_json().get("rope_scaling"),
        }
        with subject.running() as model:
            scorer_for = cache(partial(subject.scorer, model))  # so that the tasks share a length's compiled program
            if self._totals:
                result |= self._score_texts(scorer_for(self._length), key_tokens)
            if settings.passkey_lengths:
                result |= {task: self._grid(task, scorer_for) for task in settings.tasks}
        try:
            json.dumps(result, allow_nan=False)
        except ValueError:
            raise RunError(
                f"{subject.name} gives a loss that is not finite; check its weights, or use float32."
            ) from None
        return result

    def _score_texts(self, score: Scorer, key_tokens: KeyTokens | None) -> dict[str, Any]:
        texts, windows = [], self._settings.windows
        for name, total in self._totals.items():
            say(f"  {name}: {windows} x {self._length:,} tokens from the start of its {total:,}")
            texts.append({"path": name, "tokens": total, "tokens_scored": windows * self._length})
        losses = np.array([score(row).losses for row in self.rows], np.float64)
        bucket = self._settings.bucket or ceil_div(self._length, _BUCKETS)
        curve = loss_by_position(losses.mean(axis=0), bucket)
        say(f"  loss per {bucket:,} targets: {' '.join(f'{loss:.4f}' for loss in curve['losses'])}")
        result = {"loss_by_position": curve | {"texts": texts}}
        if key_tokens:
            result["longppl"] = found = key_tokens.longppl(losses)
            if count := found["key_tokens"]:
                say(f"  LongPPL: {found['perplexity']:,.4f}, a loss of {found['loss']:.4f} on {count:,} key tokens")
            else:
                say("  LongPPL: none, since there are no key tokens")
        return result

    def _grid(self, task: str, scorer_for: Callable[[int], Scorer]) -> dict[str, Any]:
        subject, settings = self._subject, self._settings
        make = partial(make_task_trial, subject, task) if task in PROBLEMS else partial(make_trial, subject)
        trial_for = partial(make, special_tokens=settings.special_tokens)
        say(f"  {_HEADINGS[task]} at depths {' '.join(f'{depth:.0%}' for depth in settings.depths)}")
        grid = passkey_grid(scorer_for, trial_for, settings.passkey_lengths, settings.depths, settings.trials)
        for length, shares in zip(settings.passkey_lengths, grid["accuracy"], strict=True):
            say(f"  {length:>9,} tokens: {' '.join(f'{share:4.0%}' for share in shares)}")
        return grid


def _windows(
    subject: Subject, texts: dict[str, str], length: int, settings: EvalSettings
) -> tuple[np.ndarray, dict[str, int]]:
    """Returns the windows of all the texts as `[rows, length]`, and the number of tokens in each whole text."""
    rows, totals = [np.zeros((0, length), np.int32)], {}
    for name, text in texts.items():
        own, totals[name] = windows_of(subject, name, text, length, settings.windows, settings.special_tokens)
        rows.append(own)
    return np.vstack(rows), totals


def windows_of(
    subject: Subject, name: str, text: str, length: int, count: int, special_tokens: bool
) -> tuple[np.ndarray, int]:
    """Returns the text's first `count` windows of `length` tokens, and the number of tokens in the whole text."""
    opening = subject.start(special_tokens)
    ids, own = subject.encode(text, special_tokens=False), length - len(opening)
    if len(ids) < count * own:
        raise InputError(
            f"--text: {name!r} has {len(ids):,} tokens in {subject.tokenizer.name}, fewer than --windows={count} x "
            f"--tokens={length}; lower them, or give a longer text."
        )
    return np.hstack([np.tile(opening, (count, 1)), ids[: count * own].reshape(count, own)]), len(ids)


def loss_by_position(losses: np.ndarray, bucket: int) -> dict[str, Any]:
    """Target `i` is predicted from tokens 0 to `i`. The last bucket may be shorter than the others."""
    starts = range(0, len(losses), bucket)
    return {
        "mean_loss": losses.mean().item(),
        "starts": list(starts),
        "ends": [min(start + bucket, len(losses)) for start in starts],
        "losses": [losses[start : start + bucket].mean().item() for start in starts],
    }
