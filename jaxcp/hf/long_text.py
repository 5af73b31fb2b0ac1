"""Cuts a long text into stretches that tokenise apart as they would together.

A tokenizer takes one core and about 100 bytes for each character of a text, however long it is.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

Encode = Callable[[list[str]], list[list[int]]]

STRETCH = 2**17
_CONTEXT = 256
_TRIES = 8
_WORD_END = re.compile(r"(?<=\w)\W")


class Stretch(NamedTuple):
    """It starts before its cut, so that whatever a tokenizer does at the start of a text falls on tokens to skip."""

    start: int
    end: int
    skip: int


def stretches(text: str, encode: Encode) -> Iterator[Stretch]:
    start = skip = 0
    for near in range(STRETCH, len(text) - STRETCH // 2, STRETCH):
        word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + STRETCH // 4))
        for cut in itertools.chain(itertools.islice(word_ends, _TRIES), range(near, near + _TRIES)):
            if count := _tokens_before_a_clean_cut(text, cut, encode):
                yield Stretch(start, cut, skip)
                start, skip = cut - _CONTEXT, count
                break
    yield Stretch(start, len(text), skip)


def _tokens_before_a_clean_cut(text: str, cut: int, encode: Encode) -> int | None:
    """Clean means that a token ends there, and that the ones after it do not depend on where the reading began.

    That fails within a long run of one letter or of digits, which is grouped from its start.
    """
    starts = cut - _CONTEXT, cut - _CONTEXT - 1
    before, whole, other_before, other_whole = encode([text[a:b] for a in starts for b in (cut, cut + _CONTEXT)])
    after = whole[len(before) :]
    return len(before) if whole == before + after and other_whole == other_before + after else None
