"""Turns documents into token ids."""

from collections.abc import Sequence

import numpy as np

from jaxcp._errors import InputError
from jaxcp.hf.tokenizer import Tokenizer


def tokenize(documents: Sequence[bytes], tokenizer: Tokenizer, vocab_size: int) -> list[np.ndarray]:
    """Each has the tokenizer's special tokens, and ends with its end-of-text token if it has one."""
    encoded, end = (
        tokenizer.encode([text.decode(errors="surrogateescape") for text in documents]),
        tokenizer.end_of_text,
    )
    if end is not None:
        encoded = [ids if end in ids[-1:] else np.append(ids, np.int32(end)) for ids in encoded]
    check_vocabulary(encoded, tokenizer, vocab_size)
    return encoded


def check_vocabulary(texts: Sequence[np.ndarray], tokenizer: Tokenizer, vocab_size: int) -> None:
    if (largest := max(int(ids.max(initial=0)) for ids in texts)) >= vocab_size:
        raise InputError(
            f"the text has token {largest} in {tokenizer.name}, but the model has vocab_size={vocab_size}; use the "
            "model's own tokenizer, or a model with a larger vocabulary."
        )
