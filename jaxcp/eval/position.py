"""Loss by position: whether a model gains from a long context, or falls apart in it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcp._errors import InputError
from jaxcp.eval.subject import Scorer, Subject


def windows_of(
    subject: Subject, name: str, text: str, length: int, count: int, special_tokens: bool
) -> tuple[np.ndarray, int]:
    """The first `count` stretches of `length` tokens, and how many tokens the text has in all."""
    opening = subject.opening if special_tokens else np.zeros(0, np.int32)
    ids, own = subject.encode(text, special_tokens=False), length - len(opening)
    if len(ids) < count * own:
        raise InputError(
            f"--text: {name!r} has {len(ids):,} tokens in {subject.tokenizer.name}, fewer than --windows={count} x "
            f"--tokens={length}; lower them, or give a longer text."
        )
    return np.hstack([np.tile(opening, (count, 1)), ids[: count * own].reshape(count, own)]), len(ids)


def loss_by_position(score: Scorer, rows: Iterable[np.ndarray], bucket: int) -> dict[str, Any]:
    """Target `i` is predicted from tokens 0 to `i`. The last bucket may be shorter than the others."""
    losses = np.array([score(row).losses for row in rows], np.float64).mean(axis=0)
    starts = range(0, len(losses), bucket)
    return {
        "mean_loss": losses.mean().item(),
        "starts": list(starts),
        "ends": [min(start + bucket, len(losses)) for start in starts],
        "losses": [losses[start : start + bucket].mean().item() for start in starts],
    }
