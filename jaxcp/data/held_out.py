"""Decides which records are kept out of training.

A record's side follows from the hash of its prompt, or of its content if it has none. So the copies of a record, and
all answers to one prompt, are on the same side, in whichever source they are. Adding records moves none.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.corpus import Corpus


class Split(NamedTuple):
    is_held_out: dict[str, np.ndarray]  # for each source that is trained on, one flag for each document

    @property
    def fingerprint(self) -> dict[str, int | str] | None:
        """Identifies the documents that are kept out of training. It is None if there are none."""
        flags = np.concatenate(list(self.is_held_out.values()))
        digest = hashlib.sha256(np.packbits(flags).tobytes()).hexdigest()[:16]
        return {"documents": int(flags.sum()), "digest": digest} if flags.any() else None


def split_by_share(corpora: Mapping[str, Corpus], share: float) -> Split:
    """Holds out the keys that lie in the lowest `share` of all possible ones, but at least one, and never all."""
    keys = np.concatenate(list(map(_keys, corpora.values())))
    if keys.min() == keys.max():
        raise InputError(
            f"data.held_out.share={share} keeps the records of each prompt on one side, but "
            f"{' and '.join(corpora)} has only one prompt or text; add others, or set data.held_out.files instead."
        )
    largest = min(max(int(share * 2**64), int(keys.min())), int(keys.max()) - 1)
    return _split({name: _keys(corpus) <= np.uint64(largest) for name, corpus in corpora.items()})


def split_by_files(corpora: Mapping[str, Corpus], held_out: Corpus) -> Split:
    """Keeps out of training every record whose key is in the held-out files too."""
    return _split({name: np.isin(_keys(corpus), _keys(held_out)) for name, corpus in corpora.items()})


def _split(is_held_out: dict[str, np.ndarray]) -> Split:
    for name, flags in is_held_out.items():
        if flags.all():
            raise InputError(
                f"every record of {name} has the prompt or the content of a held-out one, which leaves nothing of it "
                "to train on; add other records to it, or change data.held_out."
            )
    return Split(is_held_out)


def _keys(corpus: Corpus) -> np.ndarray:
    assert corpus.samples is not None, "the cache makes a new entry for a run with a held-out set"
    return corpus.samples["key"]
