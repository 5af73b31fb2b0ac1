"""Finds the tokens that end a model's answers.

A model's files state them in up to four places, which often disagree: `config.json`, its `text_config`,
`generation_config.json` and the tokenizer. A token that any of them names stops an answer.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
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
class _UnreadTokenizer:
    folder: Path
    digest: str
    vocab_size: int
    files: Repository = field(compare=False)

    @classmethod
    def of(cls, files: Repository, vocab_size: int) -> Self:
        folder = files.folder.absolute()  # the working directory may change before it is read
        return cls(folder, _digest_of_tokenizer(files), vocab_size, replace(files, folder=folder))

    def end_of_text(self) -> int | None:
        if _digest_of_tokenizer(self.files) != self.digest:
            raise InputError(f"the tokenizer of {self.files.name!r} has changed or gone since the model was loaded.")
        tokenizer = tokenizer_in(self.files)
        return tokenizer.end_of_text if tokenizer else None


def _digest_of_tokenizer(files: Repository) -> str:
    """It covers an adapter's base too, which may have the only tokenizer."""
    digest = hashlib.sha256(_digest_of_tokenizer(files.base).encode() if files.base else b"")
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        with contextlib.suppress(OSError):  # `tokenizer_in` reports a file that cannot be read
            digest.update((files.folder / name).read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class StopTokens:
    """A model's stop tokens. The tokenizer is parsed on first use, since a model can be trained and scored without it.

    It is a static part of the model. Two are equal if they give the same ids, so that two models share their tree
    structure and their compiled programs. Two loads of the same files are equal without being parsed.
    """

    ids: tuple[int, ...] = ()  # those that are known so far
    tokenizer: _UnreadTokenizer | None = None
    fault: str | None = None  # why `ids` may be incomplete

    @classmethod
    def of(cls, files: Repository, config: HfConfig, vocab_size: int) -> Self:
        tokenizer = _UnreadTokenizer.of(files, vocab_size)
        try:
            generation = read_generation_config(files)
        except (InputError, UnreachableError) as error:
            return cls(stop_tokens_of(config, {}, vocab_size), tokenizer, str(error))
        return cls(stop_tokens_of(config, generation, vocab_size), tokenizer)

    def complete(self) -> tuple[int, ...]:
        if self._read.fault:
            raise InputError(
                f"the model's stop tokens are not known, since {self._read.fault} Load the model again from whole "
                "files, or pass stop_tokens to generate."
            )
        return self._read.ids

    def readable(self) -> tuple[int, ...]:
        """Returns those that can be read, and only warns of the rest, so that trained weights can always be saved."""
        if self._read.fault:
            warnings.warn(f"the model's stop tokens may be incomplete, since {self._read.fault}", stacklevel=3)
        return self._read.ids

    @cached_property
    def _read(self) -> "StopTokens":
        if self.tokenizer is None:
            return self
        try:
            ids = [*self.ids, self.tokenizer.end_of_text()]
        except (InputError, UnreachableError) as error:
            return StopTokens(self.ids, fault=str(error))
        return StopTokens(stop_tokens_of({}, {}, self.tokenizer.vocab_size, ids), fault=self.fault)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StopTokens):
            return NotImplemented
        if self.tokenizer == other.tokenizer:
            return self.ids == other.ids and self.fault == other.fault
        return self._read == other._read

    def __hash__(self) -> int:
        return 0  # a hash of the ids would parse the tokenizer
