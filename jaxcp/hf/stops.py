"""Finds the tokens that end a model's answers.

A model's files state them in up to four places, which often disagree: `config.json`, its `text_config`,
`generation_config.json` and the tokenizer. A token that any of them names stops an answer.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxcp._errors import InputError, UnreachableError
from jaxcp.hf.config import HfConfig, read_generation_config
from jaxcp.hf.repository import Repository
from jaxcp.hf.tokenizer import end_of_text_in


def stop_tokens_of(
    config: HfConfig, generation: HfConfig, vocab_size: int, others: Iterable[int | None] = ()
) -> tuple[int, ...]:
    """Returns the ids that the configs name, and `others`, in rising order.

    An id outside the vocabulary is left out, since it is never drawn. A small model may inherit one as a default.
    """
    named: list[Any] = list(others)
    for keys in (config, config.get("text_config"), generation):
        ids = keys.get("eos_token_id") if isinstance(keys, Mapping) else None
        named += ids if isinstance(ids, list | tuple) else [ids]
    return tuple(sorted({token for token in named if type(token) is int and 0 <= token < vocab_size}))


def stop_tokens_in(files: Repository, config: HfConfig, vocab_size: int) -> tuple[int, ...]:
    """A file that cannot be read only gives a warning, since a model can be trained and scored without it."""

    def read_or_warn(read: Callable[[Repository], Any]) -> Any:
        try:
            return read(files)
        except (InputError, UnreachableError) as error:
            warnings.warn(f"the stop_tokens of {files.name!r} may be incomplete, since {error}", stacklevel=2)
            return None

    generation = read_or_warn(read_generation_config) or {}
    return stop_tokens_of(config, generation, vocab_size, [read_or_warn(end_of_text_in)])
