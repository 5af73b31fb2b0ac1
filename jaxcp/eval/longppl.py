"""LongPPL (Fang et al., arXiv 2410.23771) is the perplexity on the tokens that a long context helps most.

One model, the evaluator, scores each token twice: after all the tokens before it, and after only the last few. A token
is a key token if

    log p(token | long context) - log p(token | short context) > alpha   and   log p(token | long context) > beta.

Every model is then scored, with the long context, on those same tokens.
"""

from typing import Any

import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.eval.subject import Scorer, Subject

ALPHA, BETA = 2.0, -2.0


class KeyTokens:
    """The key tokens of `rows`, which are `[rows, length]`. It checks its inputs when made, and works in `find`.

    Each short pass scores `stride` tokens after the `short` tokens before them, and then slides on by `stride`. The
    first would see just what the long pass sees, so it is skipped, and no token within it is a key token.
    """

    def __init__(self, evaluator: Subject, rows: np.ndarray, short: int) -> None:
        self._evaluator = evaluator
        self._rows = rows
        self._short = short
        self._stride = ceil_div(short, 4)
        self._span = short + self._stride
        length = rows.shape[1]
        if length <= self._span:
            raise InputError(
                f"--tokens={length} must be more than the {self._span:,} tokens that a short pass sees with "
                f"--short={short}; lower --short, or raise --tokens."
            )
        if short <= len(evaluator.opening):
            raise InputError(f"--short={short} leaves no text after the tokenizer's opening tokens; raise it.")
        self._is_key = np.zeros((len(rows), length - 1), bool)  # by target, as the losses are

    def check_same_tokens(self, subject: Subject, rows: np.ndarray) -> None:
        if not np.array_equal(rows, self._rows):
            raise InputError(
                f"--longppl needs the same tokens for every model, but {subject.tokenizer.name} and the evaluator's, "
                f"{self._evaluator.tokenizer.name}, encode the text differently; choose an evaluator with the models' "
                "tokenizer, and score models with another tokenizer separately."
            )

    def find(self) -> None:
        evaluator = self._evaluator
        count, length = self._rows.shape
        say(f"finding key tokens with {evaluator.name}, against a short context of {self._short:,} tokens")
        if length > (known := evaluator.architecture.max_position_embeddings):
            say(f"  note: --tokens={length} is past its {known:,} positions, so it may find few key tokens there.")
        with evaluator.running() as model:
            score = evaluator.scorer(model)
            self._is_key = np.array([self._find_in(row, score) for row in self._rows])
        say(f"  {self._is_key.sum():,} key tokens among the {count * (length - self._span):,} past the short context")
        if not self._is_key.any():
            say("  note: LongPPL needs key tokens; try more text, a lower --short, or an evaluator that reads further.")

    def _find_in(self, row: np.ndarray, score: Scorer) -> np.ndarray:
        opening = self._evaluator.opening
        long = np.asarray(score(row, len(row)).losses)
        short = long.copy()
        for start in range(self._stride, len(row) - self._short, self._stride):
            # A pass starts with BOS as a row does. Without it, some models would do badly on every token.
            tokens = np.append(opening, row[start + len(opening) : start + self._span])
            losses = score(tokens, self._span).losses
            short[start + self._short - 1 : start + self._span - 1] = losses[self._short - 1 :]
        return (short - long > ALPHA) & (-long > BETA)

    def longppl(self, subject: Subject, losses: np.ndarray) -> dict[str, Any]:
        """Takes a model's `[rows, length - 1]` losses. With no key tokens, the loss and the perplexity are None."""
        count = self._is_key.sum().item()
        result = {"loss": None, "perplexity": None, "key_tokens": count, "evaluator": self._evaluator.name}
        if not count:
            say("  LongPPL: none, since there are no key tokens")
            return result
        loss = losses[self._is_key].mean().item()
        perplexity = np.exp(loss).item()
        subject.check_finite(perplexity)
        say(f"  LongPPL: {perplexity:,.4f}, a loss of {loss:.4f} on {count:,} key tokens")
        return result | {"loss": loss, "perplexity": perplexity}
