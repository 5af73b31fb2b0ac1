"""Decides which documents stay together in a row, and which of their tokens are stored only once.

Documents that start with the same tokens form a tree. Sorted by their tokens, they are in depth-first order already, so
each document adds to the row only what follows its common prefix with the one before:

    document      shared    in the row
    a b c d e     0         a b c d e
    a b c x y     2                 c x y
    a b q         1                 b q

A token has one target, but the last common token has a different one in each document. So that token is repeated. In
the example, one `c` is followed by `d` and the other by `x`. Each MTP module looks one token further ahead, and so
needs one more token repeated.

Two tokens are equal only if both are targets or neither is. So a shared target counts once for each of its documents.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxcp.data.corpus import Corpus
from jaxcp.models.visibility import LocalSpan
from jaxcp.parallel.batch import TreeLabels

# Sharing puts similar records into the same step. That is done only for a prefix of at least this many tokens, which
# is also at least this fraction of the document. Within one step, the answers to a prompt share it at any length.
_LEAST_TOKENS = 16
_LEAST_FRACTION = 1 / 8


class Sharing(NamedTuple):
    """What the model and the objective say about sharing."""

    spans: tuple[LocalSpan, ...] = ()  # those of the model and its teacher, which count along a path
    mtp_depth: int = 0
    only_prompts: bool = False  # whether every target must belong to one document alone
    across_records: bool = True  # whether different records may share a prefix, or only the documents of one
    is_one_step: bool = False  # whether all documents go into the same step anyway


class Groups(NamedTuple):
    """A group is a run of `order` that is packed into one row."""

    order: np.ndarray  # the indices of all documents
    starts: np.ndarray  # where each group starts in `order`
    shared: np.ndarray  # for each document, how many of its first tokens it takes from the one before it in `order`

    def lengths(self, document_lengths: np.ndarray) -> np.ndarray:
        return np.add.reduceat((document_lengths - self.shared)[self.order], self.starts)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.order))


def whole_samples(corpus: Corpus, lengths: np.ndarray, units: np.ndarray, sharing: Sharing | None) -> Groups:
    """Groups the documents that an objective must see in one step. `units` numbers each one's sample or pair.

    A document of length 0 is not in use.
    """
    follows = np.append(False, units[1:] == units[:-1])
    shared = _shared_with_previous(corpus, lengths, follows, sharing) if sharing else np.zeros_like(lengths)
    return Groups(np.arange(len(lengths)), np.flatnonzero(~follows), shared)


def turns(corpus: Corpus, lengths: np.ndarray, seq_len: int, sharing: Sharing) -> Groups:
    """Groups the turns of each conversation that is split, as many at a time as fit a row."""
    samples = corpus.sample_numbers
    shared = _shared_with_previous(corpus, lengths, np.append(False, samples[1:] == samples[:-1]), sharing)
    used = 0
    for index in np.flatnonzero(shared):
        used = (used if shared[index - 1] else lengths[index - 1]) + lengths[index] - shared[index]
        if used > seq_len:
            shared[index] = 0
    return Groups(np.arange(len(lengths)), np.flatnonzero(shared == 0), shared)


def _shared_with_previous(corpus: Corpus, lengths: np.ndarray, follows: np.ndarray, sharing: Sharing) -> np.ndarray:
    shared = np.zeros_like(lengths)
    for second in np.flatnonzero(follows & (lengths > 0)).tolist():
        both = (_shareable(corpus, lengths, index, sharing) for index in (second - 1, second))
        shared[second] = max(common_length(*both) - 1 - sharing.mtp_depth, 0)
    return shared


def _shareable(corpus: Corpus, lengths: np.ndarray, document: int, sharing: Sharing) -> np.ndarray:
    end = corpus.documents["end"][document]
    tokens = corpus.tokens[end - lengths[document] : end]
    return tokens[: np.argmax(tokens >= 0)] if sharing.only_prompts else tokens  # a prompt ends at the first target


def trees(corpus: Corpus, lengths: np.ndarray, seq_len: int, sharing: Sharing, fixed: Groups | None = None) -> Groups:
    """Groups the documents that have a long common prefix, as many at a time as fit a row.

    The `fixed` groups, which must be in the corpus's order, stay as they are if they have several documents.
    """
    everything = np.arange(len(lengths))
    fixed = fixed or Groups(everything, everything, np.zeros_like(lengths))
    is_free = np.repeat(fixed.sizes == 1, fixed.sizes) & (lengths <= seq_len)
    candidates = np.flatnonzero(is_free)
    if not sharing.is_one_step:
        long_enough = candidates[lengths[candidates] > _LEAST_TOKENS]
        candidates = _with_a_common_start(corpus, corpus.documents["end"] - lengths, long_enough)

    key = partial(_shareable, corpus, lengths, sharing=sharing)
    in_order = sorted(candidates.tolist(), key=lambda index: key(index).tobytes())
    shared = fixed.shared.copy()
    is_first = np.isin(everything, fixed.starts)
    used = 0
    previous = corpus.tokens[:0]
    for index in in_order:
        common = common_length(previous, key(index))
        is_same_prompt = sharing.is_one_step and sharing.only_prompts and common == len(previous) == len(key(index))
        previous = key(index)
        count = common - 1 - sharing.mtp_depth
        is_long = common >= max(_LEAST_TOKENS, _LEAST_FRACTION * lengths[index])
        if (is_long or is_same_prompt) and count > 0 and used + lengths[index] - count <= seq_len:
            shared[index] = count
            is_first[index] = False
            used += lengths[index] - count
        else:
            used = lengths[index]
    order = np.concatenate([np.array(in_order, int), np.setdiff1d(everything, candidates)])
    return Groups(order, np.flatnonzero(is_first[order]), shared)


def _with_a_common_start(corpus: Corpus, firsts: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Rules out by a hash the documents whose first tokens no other has, so that few need to be sorted."""
    hashes = np.zeros(len(documents), np.int64)
    for offset in range(_LEAST_TOKENS):
        hashes = hashes * 1_000_003 + corpus.tokens[firsts[documents] + offset]
    _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return documents[counts[which] > 1]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def tree_labels(shared: np.ndarray, lengths: np.ndarray, sharing: Sharing) -> TreeLabels:
    """Labels the tokens of one row. Its piece i shares `shared[i]` tokens with piece i - 1, and adds `lengths[i]`."""
    ends = np.cumsum(lengths)
    depth = int((shared + lengths).max())
    piece = np.repeat(np.arange(len(lengths)), lengths)
    columns = np.arange(ends[-1])
    # `last[d]` is the last piece that passes through the present path's token at depth d.
    last = np.zeros(depth, int)
    last_piece = np.zeros_like(columns)
    for index, branch in reversed(list(enumerate([*shared[1:], 0]))):
        last[branch : shared[index] + lengths[index]] = index
        last_piece[ends[index] - lengths[index] : ends[index]] = last[shared[index] :][: lengths[index]]
    windows = {span: columns - _oldest_seen(shared, lengths, span) for span in sharing.spans}
    return TreeLabels(ends[last_piece] - columns, last_piece - piece + 1, windows)


def _oldest_seen(shared: np.ndarray, lengths: np.ndarray, span: LocalSpan) -> np.ndarray:
    """Returns for each token the column of the oldest one that a local layer sees on its path."""
    ends = np.cumsum(lengths)
    path = np.zeros((shared + lengths).max(), int)  # the column of the present path's token at each depth
    oldest = np.zeros(ends[-1], int)
    for start, length, end in zip(shared, lengths, ends, strict=True):
        path[start : start + length] = np.arange(end - length, end)
        depths = np.arange(start, start + length)
        behind = depths % span.size if span.is_chunk else np.minimum(depths, span.size - 1)
        oldest[end - length : end] = path[depths - behind]
    return oldest
