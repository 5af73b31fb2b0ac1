import itertools
import json

import numpy as np

from jaxcp.data.batches import PLAIN
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import ids_of
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.hf.tokenizer import Bytes


def dataset(files=None, tokenizer=None, vocab_size=50_000, purpose=PLAIN, **settings):
    config = DataConfig(
        files=files and [str(file) for file in (files if isinstance(files, list) else [files])], **settings
    )
    return Dataset(config, list_sources(config), tokenizer or Bytes(), vocab_size, purpose)


def documents(data):
    """Returns each document's ids, and whether each id is a target."""
    corpus = data.training[0].rows.corpus
    stored = [
        corpus.tokens[end - length : end] for end, length in zip(corpus.documents["end"], corpus.lengths, strict=True)
    ]
    return [(ids_of(x).tolist(), (x >= 0).tolist()) for x in stored]


def trained_answers(ids, is_target):
    """Returns the context and the tokens of each run of targets."""
    edges = np.flatnonzero(np.diff([False, *is_target, False])).reshape(-1, 2)
    return [(ids[:start], ids[start:end]) for start, end in edges]


def marked(data):
    """Returns the text of each document, with its targets between ⟦ and ⟧."""

    def parts(ids, is_target):
        for are_targets, tokens in itertools.groupby(zip(ids, is_target, strict=True), lambda token: token[1]):
            text = data.tokenizer.decode(np.array([token for token, _ in tokens]))
            yield f"⟦{text}⟧" if are_targets else text

    return ["".join(parts(*document)) for document in documents(data)]


def texts(files, **settings):
    return [bytes(ids).decode() for ids, _ in documents(dataset(files, **settings))]


def as_lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def write_lines(path, *records):
    path.write_text(as_lines(records))
    return path
