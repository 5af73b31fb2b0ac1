"""Scores the retrieval tasks by the answers that a model generates greedily.

As in RULER, an answer may have any wording, and a row's length includes the room for it. RULER looks for the right
strings anywhere in the answer. Here only its first numbers count, so a model cannot pass by listing every number.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcp._progress import ticking
from jaxcp.eval.subject import Subject
from jaxcp.eval.tasks import make_trial, passkeys
from jaxcp.runtime.model import LanguageModel

SPARE_TOKENS = 48  # that an answer may have beyond the shortest right one
_NUMBER = re.compile(r"\d{5,}")
_THOUSANDS = re.compile(r"(?<=\b\d\d),(?=\d{3}\b)")


def is_right(answer: str, expected: str) -> bool:
    """Returns whether the answer's first different numbers are those in `expected`, in any order."""
    wanted = _NUMBER.findall(expected)
    given = dict.fromkeys(_NUMBER.findall(_THOUSANDS.sub("", answer)))
    return set(itertools.islice(given, len(wanted))) == set(wanted)


def generated_grid(
    subject: Subject, model: LanguageModel, task: str, lengths: Sequence[int], depths: Sequence[float], trials: int
) -> dict[str, Any]:
    """`accuracy` has a row for each length, and a column for each depth. `answers` has each trial's text too."""
    accuracy = []
    answers = []
    for length in lengths:
        texts, expected = _answers(subject, model, task, length, depths, trials)
        is_found = list(map(is_right, texts, expected))
        accuracy.append(np.reshape(is_found, (len(depths), trials)).mean(axis=1).tolist())
        answers.append([texts[start : start + trials] for start in range(0, len(texts), trials)])
    grid = {"lengths": list(lengths), "depths": list(depths), "trials": trials}
    return grid | {"accuracy": accuracy, "answers": answers}


def _answers(
    subject: Subject, model: LanguageModel, task: str, length: int, depths: Sequence[float], trials: int
) -> tuple[list[str], list[str]]:
    """Returns the generated answers and the right ones, depth by depth."""
    rows = [make_trial(subject, task, length, depth, key, SPARE_TOKENS) for depth in depths for key in passkeys(trials)]
    prompts = [row.tokens[: row.answer[0]].tolist() for row in rows]
    with ticking(f"answering {len(rows):,} rows of {length:,} tokens") as show:
        answers = model.generate(
            prompts,
            length - max(map(len, prompts)),
            temperature=0,
            progress=lambda done, total: show(f"{done / total:.0%}"),
        )
    decode = subject.tokenizer.decode_answer
    return [decode(answer.tokens) for answer in answers], [decode(row.tokens[row.answer].tolist()) for row in rows]
