"""`jaxcp eval` checks its inputs, scores each model in turn, and writes the results.

Loss by position shows whether a model gains from a long context or breaks down in it. The other measures are in
`longppl`, `tasks` and `generated`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp.data.listing import list_files
from jaxcp.data.records import read_document
from jaxcp.eval.generated import SPARE_TOKENS, generated_grid
from jaxcp.eval.longppl import KeyTokens
from jaxcp.eval.picture import draw
from jaxcp.eval.subject import Scorer, Subject
from jaxcp.eval.tasks import HEADINGS, make_trial, passkeys, score_grid
from jaxcp.storage.files import make_writable, output_files, write_json

Result = dict[str, Any]  # a part of the JSON file
_BUCKETS = 8


class EvalSettings(BaseModel):
    """The command's options that decide the results, and that are stored with them."""

    texts: list[str]
    tokens: int | None
    windows: int
    bucket: int | None
    passkey_lengths: list[int]
    depths: list[float]
    trials: int
    special_tokens: bool
    context: int
    dtype: str
    tasks: list[str]
    generate: bool
    longppl: str | None  # the evaluator
    short: int


class Windows(NamedTuple):
    rows: np.ndarray  # the first windows of each text, as [rows, length]
    totals: dict[str, int]  # the number of tokens in each whole text


def evaluate(models: list[str], settings: EvalSettings, output: str, overwrite: bool) -> None:
    if not set(settings.tasks) <= HEADINGS.keys() or len(set(settings.tasks)) < len(settings.tasks):
        raise InputError(
            f"--tasks={','.join(settings.tasks)!r} must be any of {', '.join(HEADINGS)}, each at most once and with "
            "commas between them; try passkey,chains."
        )
    data_file, picture = output_files(output, [".json", ".png"], overwrite)
    paths = list_files(settings.texts, "--text").paths if settings.texts else []
    texts = {str(path): read_document(path) for path in paths}
    subjects = [Subject(model, settings.context, settings.dtype, settings.special_tokens) for model in models]
    length = settings.tokens or max(subject.architecture.max_position_embeddings for subject in subjects)
    if len({subject.tokenizer.digest for subject in subjects}) > 1:
        say("note: these models' tokenizers are not the same files; if they cut text differently, so do the positions.")

    # Whatever is too short or too long is refused now, and not after the first model's minutes of work.
    windows = {subject: _windows(subject, texts, length, settings.windows) for subject in subjects}
    if settings.passkey_lengths:
        for subject, task, key in itertools.product(subjects, settings.tasks, passkeys(settings.trials)):
            subject.architecture.check_length(max(settings.passkey_lengths), "--passkey")
            make_trial(subject, task, min(settings.passkey_lengths), 0, key, SPARE_TOKENS if settings.generate else 0)
    key_tokens = None
    if settings.longppl is not None:
        evaluator = Subject(settings.longppl, settings.context, settings.dtype, settings.special_tokens)
        key_tokens = KeyTokens(evaluator, _windows(evaluator, texts, length, settings.windows).rows, settings.short)
        for subject in subjects:
            key_tokens.check_same_tokens(subject, windows[subject].rows)
    make_writable(data_file)

    if key_tokens:
        key_tokens.find()
    stored_settings = settings.model_dump() | {"tokens": length if texts else None}
    results = []
    for subject in subjects:
        results.append(_measure(subject, windows[subject], key_tokens, settings))
        try:  # after each model, so that a later failure loses nothing
            write_json(data_file, {"settings": stored_settings, "models": results})
            draw(results, picture)
        except OSError as error:
            raise RunError(f"writing {error.filename} failed ({error.strerror}); the results are above.") from None
    say(f"wrote {data_file} and {picture}")


def _windows(subject: Subject, texts: dict[str, str], length: int, count: int) -> Windows:
    rows = []
    totals = {}
    for name, text in texts.items():
        subject.architecture.check_length(length, "--tokens")
        ids = subject.encode(text)
        needed = count * (length - len(subject.opening))
        if len(ids) < needed:
            raise InputError(
                f"--text: {name!r} has {len(ids):,} tokens in {subject.tokenizer.name}, fewer than --windows={count} x "
                f"--tokens={length}; lower them, or give a longer text."
            )
        rows += [np.append(subject.opening, window) for window in np.split(ids[:needed], count)]
        totals[name] = len(ids)
    return Windows(np.array(rows), totals)


def _measure(subject: Subject, windows: Windows, key_tokens: KeyTokens | None, settings: EvalSettings) -> Result:
    say(f"{subject.name}, in {subject.tokenizer.name}")
    result: Result = {
        "name": subject.name,
        "source": subject.source.name,
        "max_position_embeddings": subject.architecture.max_position_embeddings,
        "rope_scaling": subject.architecture.as_json().get("rope_scaling"),
    }
    with subject.running() as model:
        score = subject.scorer(model)
        if windows.totals:
            result["loss_by_position"], losses = _loss_by_position(score, windows, settings)
            if key_tokens:
                result["longppl"] = key_tokens.longppl(subject, losses)
        for task in settings.tasks if settings.passkey_lengths else ():
            heading = HEADINGS[task] + (" in generated answers" if settings.generate else "")
            say(f"  {heading} at depths {' '.join(f'{depth:.0%}' for depth in settings.depths)}")
            grid = task, settings.passkey_lengths, settings.depths, settings.trials
            if settings.generate:
                result[task] = generated_grid(subject, model, *grid)
            else:
                result[task] = score_grid(subject, score, *grid)
            for length, shares in zip(settings.passkey_lengths, result[task]["accuracy"], strict=True):
                say(f"  {length:>9,} tokens: {' '.join(f'{share:4.0%}' for share in shares)}")
    return result


def _loss_by_position(score: Scorer, windows: Windows, settings: EvalSettings) -> tuple[Result, np.ndarray]:
    """Returns the curve and each row's losses. Target `i` follows tokens 0 to `i`. The last bucket may be shorter."""
    length = windows.rows.shape[1]
    texts = []
    for name, total in windows.totals.items():
        say(f"  {name}: {settings.windows} x {length:,} tokens from the start of its {total:,}")
        texts.append({"path": name, "tokens": total, "tokens_scored": settings.windows * length})
    losses = np.array([score(row, length).losses for row in windows.rows], np.float64)
    bucket = settings.bucket or ceil_div(length, _BUCKETS)
    starts = list(range(0, length - 1, bucket))
    means = [losses[:, start : start + bucket].mean().item() for start in starts]
    say(f"  loss per {bucket:,} targets: {' '.join(f'{loss:.4f}' for loss in means)}")
    ends = [*starts[1:], length - 1]
    return {"mean_loss": losses.mean().item(), "starts": starts, "ends": ends, "losses": means, "texts": texts}, losses
