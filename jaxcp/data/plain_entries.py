"""Tells whether a cache entry that was made under earlier rules has the tokens that the present rules would give.

That is so for most plain texts, and it spares a large corpus from being tokenised again.
"""

import re
from collections import deque
from typing import Any

import numpy as np

from jaxcp.data.columns import may_matter
from jaxcp.data.corpus import Corpus, ids_of
from jaxcp.data.drafts import SpecialTokens
from jaxcp.data.listing import Listing
from jaxcp.data.preparation import MOST_UNREAD
from jaxcp.data.records import kind_of, opened, read_records
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.storage.remote import File

_EDGE_TOKENS = 48  # enough to spell a special token, with some white space


def still_holds(corpus: Corpus, summary: dict[str, Any], listing: Listing, tokenizer: Tokenizer) -> bool:
    unread = summary["unread"]
    return (
        summary["forms"].keys() <= {"text", "text files"}
        and len(unread) < MOST_UNREAD
        and not any(may_matter(name) or name != name.lower() for name in unread)
        and not corpus.has_prompt(len(tokenizer.opening)).any()
        and all(map(_is_read_as_before, listing.paths))
        and not _has_a_special_token_at_an_edge(corpus, tokenizer)
    )


def _is_read_as_before(path: File) -> bool:
    """Earlier rules could lose records of a spreadsheet or an xz file, and kept what joining files leaves in a text."""
    kind = kind_of(path)
    with opened(path) as file:
        if kind in ("parquet", "arrow"):
            deque(read_records(path, file, ["text"]), maxlen=0)  # this refuses joined tables
            return True
        if kind == "text":  # a compressed file, or one in another encoding, has characters that are replaced
            return not re.search("\n\ufeff|\x1a|\ufffd", file.read().decode(errors="replace"))
        return kind not in ("csv", "tsv") and file.read(6) != b"\xfd7zXZ\x00"


def _has_a_special_token_at_an_edge(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    specials = SpecialTokens(tokenizer)
    ends = corpus.documents["end"]
    for start, end in zip(ends - corpus.lengths, ends, strict=True) if tokenizer.spelled_out else ():
        ids = corpus.tokens[start:end]
        for edge in (ids[:_EDGE_TOKENS], ids[-_EDGE_TOKENS:]):
            ordinary = [token for token in ids_of(edge).tolist() if token not in tokenizer.spelled_out]
            if specials.at_an_edge(tokenizer.decode(np.array(ordinary, int))):
                return True
    return False
