"""Tokenises drafts, and marks the targets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcp.data.chat.template import Span
from jaxcp.data.chat.turns import Marked
from jaxcp.data.corpus import ids_of
from jaxcp.data.documents import TokenIds
from jaxcp.data.drafts import Draft
from jaxcp.hf.tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray  # of all documents, end to end; a token that is no target is stored as `~id`
    lengths: np.ndarray


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        closing = list(tokenizer.closing)
        if tokenizer.end_of_text is not None and tokenizer.end_of_text not in closing:
            closing.append(tokenizer.end_of_text)
        self._opening = ~np.array(tokenizer.opening, np.int32)
        self._closing = np.array(closing, np.int32)

    def encode(self, drafts: Sequence[Draft]) -> Encoded:
        """Drafts of one kind go to the tokenizer in one call, which it spreads over the cores."""
        plain = {parses: self._plain(drafts, parses) for parses in (False, True)}
        marked = {parses: self._marked(drafts, parses) for parses in (False, True)}

        def parts_of(draft: Draft) -> tuple[np.ndarray, ...]:
            content = draft.content
            if isinstance(content, str):
                stored = next(plain[draft.parses])
                has_targets = True
            else:
                ids, is_target = next(marked[draft.parses]) if isinstance(content, Marked) else content
                stored = np.where(is_target, ids, ~ids)
                has_targets = bool(is_target.any())
            return self._framed(stored, has_targets, draft.parses) if draft.is_framed else (stored,)

        documents = list(map(parts_of, drafts))
        tokens = np.concatenate([part for parts in documents for part in parts], dtype=np.int32)
        return Encoded(tokens, np.array([sum(map(len, parts)) for parts in documents]))

    def _plain(self, drafts: Sequence[Draft], parses: bool) -> Iterator[np.ndarray]:
        texts = [draft.content for draft in drafts if draft.parses == parses and isinstance(draft.content, str)]
        yield from self._tokenizer.encode(texts, special_tokens=False, parse=parses)

    def _marked(self, drafts: Sequence[Draft], parses: bool) -> Iterator[TokenIds]:
        texts = [draft.content for draft in drafts if draft.parses == parses and isinstance(draft.content, Marked)]
        firsts = [each.text[: min(each.cuts, default=None)] for each in texts]
        for (text, spans, cuts), first in zip(texts, self._tokenizer.encode_with_offsets(firsts, parses), strict=True):
            parts = [first]
            for start, end in itertools.pairwise([*cuts, len(text)]):
                ids, offsets = self._tokenizer.encode_continuation(text[start:end])
                parts.append((ids, offsets + start))
            ids, offsets = map(np.concatenate, zip(*parts, strict=True)) if cuts else first
            yield TokenIds(ids, _overlaps(offsets, spans))

    def _framed(self, stored: np.ndarray, ends_with_target: bool, parses: bool) -> tuple[np.ndarray, ...]:
        """Adds the tokens that start and end a text. A text that spells out its BOS or EOS does not get a second."""
        opening = self._opening
        closing = self._closing if ends_with_target else ~self._closing
        if parses and np.array_equal(ids_of(stored[: len(opening)]), ids_of(opening)):
            opening = opening[:0]
        if parses and self._is_closed(ids_of(stored[-len(closing) - 2 :])):
            closing = closing[:0]
        return opening, stored, closing

    def _is_closed(self, last_ids: np.ndarray) -> bool:
        """Returns whether a text ends with the closing tokens, which a line break may follow."""
        while last_ids.size and not self._tokenizer.decode(last_ids[-1:]).strip():
            last_ids = last_ids[:-1]
        return np.array_equal(last_ids[len(last_ids) - len(self._closing) :], self._closing)


def _overlaps(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Returns whether each token has a character in one of the spans, which must be in order."""
    starts, ends = np.array([*(span for span in spans if span[0] < span[1]), (2**62, 2**62)]).T
    # A tokenizer that trims offsets gives a token of spaces an empty range, at its end.
    first = np.minimum(offsets[:, 0], offsets[:, 1] - 1)
    return starts[np.searchsorted(ends, first, side="right")] < offsets[:, 1]
