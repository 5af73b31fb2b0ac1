"""Reads the extra columns that an objective asks for, as one float32 for each token of a document."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcp.data.documents import Document, TokenIds
from jaxcp.data.fields import Fields, RecordError, decoded


def values_in(record: Fields, names: Sequence[str], documents: Sequence[Document]) -> np.ndarray:
    """Returns `[tokens, columns]`, or `[1, columns]` if every column holds one number for the whole record."""
    if missing := [name for name in names if record.get(name) is None]:
        raise RecordError(f"no column {missing[0]!r}, which the objective needs; add it to every record.")
    return np.stack(np.broadcast_arrays(*(_column(record[name], name, documents) for name in names)), axis=1)


def _column(value: Any, name: str, documents: Sequence[Document]) -> np.ndarray:
    given = decoded(value.lower() if isinstance(value, str) else value)  # a CSV holds numbers and booleans as text
    items = given if isinstance(given, list) else [given]
    is_float32 = (isinstance(item, int | float) and abs(item) <= np.finfo(np.float32).max.item() for item in items)
    if not all(is_float32):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a finite number, or a list of those; correct it.")
    numbers = np.array(items, np.float32)
    if not isinstance(given, list):
        return numbers
    if len(documents) > 1 or not isinstance(document := documents[0], TokenIds):
        raise RecordError(
            f"{name} has a number for each token, which needs a record of one document's input_ids; save it so, or "
            "give one number for the whole record."
        )
    if len(numbers) == len(document.ids):
        return numbers
    if len(numbers) != (targets := document.is_target[1:].sum()):
        raise RecordError(
            f"{name} has {len(numbers)} numbers, but must have one for each of the {len(document.ids)} tokens without "
            f"padding, or for each of the {targets} targets; correct it."
        )
    by_token = np.zeros(len(document.ids), np.float32)  # the first token is never a target
    by_token[1:][document.is_target[1:]] = numbers
    return by_token
