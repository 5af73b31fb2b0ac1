"""Finds the tokens that end a model's answers.

A model's files state them in up to four places, which often disagree: `config.json`, its `text_config`,
`generation_config.json` and the tokenizer. A token that any of them names stops an answer.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from jaxcp._errors import InputError, UnreachableError
from jaxcp.hf.config import HfConfig, read_generation_config
from jaxcp.hf.repository import Repository
from jaxcp.hf.tokenizer import tokenizer_in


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


@dataclass(frozen=True)
class StopTokens:
    """A model's stop tokens. A file that cannot be read stops no load, since training and scoring do not need it."""

    ids: tuple[int, ...] = ()
    fault: str | None = None  # why `ids` may be incomplete

    @classmethod
    def of(cls, files: Repository, config: HfConfig, vocab_size: int) -> Self:
        generation: HfConfig = {}
        end_of_text = None
        fault = None
        try:
            generation = read_generation_config(files)
        except (InputError, UnreachableError) as error:
            fault = str(error)
        try:
            if tokenizer := tokenizer_in(files):
                end_of_text = tokenizer.end_of_text
        except (InputError, UnreachableError) as error:
            fault = str(error)
        return cls(stop_tokens_of(config, generation, vocab_size, [end_of_text]), fault)

    def complete(self) -> tuple[int, ...]:
        if self.fault:
            raise InputError(
                f"the model's stop tokens are not known, since {self.fault} Load the model again from whole files, "
                "or pass stop_tokens to generate."
            )
        return self.ids

    def readable(self) -> tuple[int, ...]:
        """Returns those that could be read, and only warns of the rest, so that trained weights can always be saved."""
        if self.fault:
            warnings.warn(f"the model's stop tokens may be incomplete, since {self.fault}", stacklevel=3)
        return self.ids
