"""Reads a record of ready token ids as documents.

Another trainer may have padded or packed the record. The padding is then removed, and the record is split into its
documents again.
"""

import itertools
import reprlib
from collections.abc import Callable, Iterable

import numpy as np

from jaxcp.data.documents import TokenIds
from jaxcp.data.fields import Fields, RecordError, decoded, list_in

# Each of these is 1 at the targets.
MASKS = tuple(
    f"{kind}_{suffix}"
    for kind in ("loss", "assistant", "completion", "response", "answer", "action", "label", "target", "train")
    for suffix in ("mask", "masks")
)
_PROMPT_LENGTHS = ("prompt_length", "prompt_len")
_POSITIONS = ("position_ids", "input_pos")
_SEGMENTS = ("segment_ids", "sequence_ids", "sequence_id", "document_ids")
_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "lengths")
_OFFSETS = ("cu_seqlens", "cu_seq_lens", "seq_start_id")
# Columns of these names may hold something else. They mark documents only where they fit the tokens.
_LOOSE = {*_SEGMENTS, "lengths"}
TOKEN_COLUMNS = (
    *("labels", "attention_mask", "prompt_ids"),
    *(*MASKS, *_PROMPT_LENGTHS, *_POSITIONS, *_SEGMENTS, *_LENGTHS, *_OFFSETS),
)


def token_documents(record: Fields, name: str) -> tuple[list[TokenIds], set[str]]:
    """Returns the documents in a record of token ids, and the `TOKEN_COLUMNS` in it that could not be used."""
    padded = _integers_in(record, name)
    unused = set()

    def usable(columns: tuple[str, ...], read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        found = {}
        for column in _filled(record, columns):
            try:
                found[column] = read(column)
            except RecordError:
                if column not in _LOOSE and isinstance(decoded(record[column]), list):
                    raise
                unused.add(column)
        return found

    def per_token(column: str) -> np.ndarray:
        return _integers_in(record, column, len(padded))

    is_real = np.ones(len(padded), bool)
    numberings = []  # a document starts wherever one of these changes
    if record.get("attention_mask") is not None:
        numberings.append(per_token("attention_mask"))
        is_real = numberings[0] != 0
    for segments in usable(_SEGMENTS, per_token).values():
        numberings.append(segments)
        # Padding is a negative id, or a 0 after documents that count from 1.
        is_real &= segments > 0 if segments[0] == 1 else segments >= 0

    is_target = _targets(record, padded, is_real)[is_real]
    ids = _within_any_vocabulary(padded[is_real], name)
    is_target[: _prompt_length(record, ids)] = False

    numberings = [each[is_real] for each in numberings]
    for column, positions in usable(_POSITIONS, lambda column: per_token(column)[is_real]).items():
        numberings.append(np.cumsum(np.diff(positions, prepend=0) <= 0))
        if (np.diff(positions) > 1).any():
            raise RecordError(
                f"{column} jumps ahead, but a document's tokens are trained at the positions 0, 1, 2 and so on. If "
                f"that will do, set data.ignore_columns=[{column}]."
            )
    numberings += usable((*_LENGTHS, *_OFFSETS), lambda column: _numbered(record, column, is_real)).values()
    starts = 1 + np.flatnonzero(np.diff(numberings).any(axis=0)) if numberings else ()
    documents = [TokenIds(ids[a:b], is_target[a:b]) for a, b in itertools.pairwise((0, *starts, len(ids)))]

    # If a `_LOOSE` column separates a prompt from its answer, it marks those two parts rather than documents.
    loose = set(_filled(record, _LOOSE))
    if loose and any(not one.is_target.any() and two.is_target[0] for one, two in itertools.pairwise(documents)):
        documents, unused = token_documents({key: record[key] for key in record.keys() - loose}, name)
        unused |= loose
    return documents, unused


def _filled(record: Fields, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if record.get(column) is not None]


def _targets(record: Fields, padded: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Returns whether the record's masks and labels all call each token a target."""
    is_target = np.ones(len(padded), bool)
    for mask in _filled(record, MASKS):
        is_target &= _integers_in(record, mask, len(padded)) != 0
    if record.get("labels") is not None:
        labels = _integers_in(record, "labels", len(padded))
        is_target &= labels >= 0
        if (differing := np.flatnonzero(is_target & is_real & (labels != padded))).size:
            raise RecordError(f"labels[{differing[0]}] is neither its token nor -100; save the labels unshifted.")
    return is_target


def _prompt_length(record: Fields, ids: np.ndarray) -> int:
    """Returns how many of the `ids` the record's other columns call its prompt."""
    prompt = _integers_in(record, "prompt_ids")
    if not np.array_equal(prompt, ids[: len(prompt)]):
        raise RecordError("the token ids do not start with prompt_ids; name the answer's own ids `completion_ids`.")
    lengths = [len(prompt)]
    for name in _filled(record, _PROMPT_LENGTHS):
        length = decoded(record[name])
        if type(length) is not int or not 0 <= length <= len(ids):
            raise RecordError(f"{name}={reprlib.repr(length)} must be from 0 to the {len(ids)} tokens; correct it.")
        lengths.append(length)
    return max(lengths)


def ids_in(record: Fields, name: str) -> np.ndarray:
    return _within_any_vocabulary(_integers_in(record, name), name)


def _within_any_vocabulary(ids: np.ndarray, name: str) -> np.ndarray:
    if (outside := ids[(ids < 0) | (ids >= 2**31)]).size:
        raise RecordError(f"{name} holds {outside[0]}, which is outside any vocabulary; correct it.")
    return ids.astype(np.int32)


def _numbered(record: Fields, name: str, is_real: np.ndarray) -> np.ndarray:
    """Returns the document number of each token that is not padding, from a column of document lengths or starts."""
    values = lengths = _integers_in(record, name)
    if name in _OFFSETS:
        lengths = np.diff([0, *values, len(is_real)])
    if (lengths >= 0).all() and (lengths <= len(is_real)).all() and lengths.sum() in (len(is_real), is_real.sum()):
        numbers = np.repeat(np.arange(len(lengths)), lengths)
        return numbers[is_real] if len(numbers) == len(is_real) else numbers
    raise RecordError(
        f"{name}={reprlib.repr(values.tolist())} does not divide the record's {len(is_real)} tokens into documents; "
        "correct it, or remove it."
    )


def _integers_in(record: Fields, name: str, length: int | None = None) -> np.ndarray:
    values = list_in(record, name)
    if not set(map(type, values)) <= ({int} if length is None else {int, bool}):
        wrong = next(value for value in values if type(value) is not int)
        raise RecordError(f"{name} holds {reprlib.repr(wrong)}, but must be a flat list of whole numbers; correct it.")
    if length not in (None, len(values)):
        raise RecordError(f"{name} has {len(values)} entries for {length} tokens; give one for each, or remove it.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise RecordError(f"{name} holds a number that is outside any vocabulary; correct it.") from None
