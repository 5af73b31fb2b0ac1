"""Reads what the command is asked: prompts on the command line, text files before them, or files of records."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.data.config import Choice, DataConfig, Reading
from jaxcp.data.dataset import check_templates
from jaxcp.data.fields import Fields, Record, RecordError
from jaxcp.data.generation_prompts import PromptReader
from jaxcp.data.json_records import json_records
from jaxcp.data.listing import list_files
from jaxcp.data.records import kind_of, opened, read_document, read_records
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.storage.files import is_local
from jaxcp.storage.remote import File
from jaxcp.storage.text import as_text, whole_text
from jaxcp.tools.generate.answers import ANSWER_FIELDS

STANDARD_INPUT = "-"
_ITS_NAME = "standard input"


class Asked(NamedTuple):
    """A prompt that is not tokenised yet."""

    place: str  # names it in messages
    record: Any
    fields: Fields  # what its answers repeat


class Question(NamedTuple):
    place: str
    ids: np.ndarray
    fields: Fields


class Framing(NamedTuple):
    """The options that turn a record into ids. Most are named after keys of a config's `data` section."""

    system: str | None
    apply_chat_template: Choice
    chat_template: str | None
    chat_template_kwargs: Any
    parse_special_tokens: Choice
    prompt_column: str | None
    ignore_columns: Sequence[str]


class Inputs(NamedTuple):
    """The command has either `records`, or any of the other two."""

    prompts: Sequence[str]
    texts: Sequence[str]
    records: Sequence[str]

    def read(self) -> tuple[list[Asked], list[Path]]:
        """Returns what is asked, and the local files that hold it."""
        flag = "--records" if self.records else "--text"
        files = [file for entry in self.records or self.texts for file in _files_of(entry, flag)]
        asked = _asked_in_records(files) if self.records else self._asked_after(list(map(_document, files)))
        return asked, list(filter(is_local, files))

    def _asked_after(self, documents: list[str]) -> list[Asked]:
        """Each prompt follows all the documents."""
        if documents and not any(map(str.strip, documents)):
            raise InputError(f"--text={self.texts[0]!r} is empty; give a text, or leave it out.")
        fields: Fields = {"text_files": list(self.texts)} if documents else {}
        if not self.prompts:
            return [Asked("--text", _joined(documents), fields)]
        asked = []
        for number, prompt in enumerate(self.prompts, 1):
            place = "--prompt" if len(self.prompts) == 1 else f"--prompt number {number}"
            if not prompt.strip():
                raise InputError(f"{place} is empty, so there is nothing to answer; fill it.")
            joined = _joined([*documents, prompt])
            asked.append(Asked(f"--text with {place}" if documents else place, joined, fields | {"prompt": prompt}))
        return asked


def _joined(parts: Sequence[str]) -> str:
    """Puts one blank line between the parts, however many line breaks a file ends with."""
    return "\n\n".join([*(part.rstrip("\n") for part in parts[:-1]), parts[-1]])


def _files_of(entry: str, flag: str) -> Sequence[File | None]:
    """None stands for standard input."""
    if entry == STANDARD_INPUT:
        return [None]
    listing = list_files([entry], flag)
    for note in listing.notes:
        say(f"note: {flag}: {note}")
    return listing.paths


def _document(file: File | None) -> str:
    if file is None:
        return whole_text(as_text(sys.stdin.buffer), _ITS_NAME)
    if kind_of(file) != "text":
        raise InputError(
            f"--text: {str(file)!r} holds records; pass it as --records to have each answered, or pipe it into "
            "`--text -` to ask about all of it."
        )
    return read_document(file)


def _asked_in_records(files: Sequence[File | None]) -> list[Asked]:
    asked = [
        Asked(place.within(file or _ITS_NAME), record, _fields_of(record))
        for file in files
        for place, record in _records(file)
        if place.line  # an empty file gives one record, which has no line
    ]
    if not asked:
        raise InputError('--records has no records; write one on each line, as in {"prompt": "Why?"}.')
    return asked


def _records(file: File | None) -> Iterator[Record]:
    if file is None:
        yield from json_records(as_text(sys.stdin.buffer), _ITS_NAME)
        return
    if kind_of(file) not in ("json", "jsonl"):
        raise InputError(
            f"--records: {str(file)!r} is not named as JSON Lines; save it so, with a name that ends in .jsonl. If it "
            "is one text, pass it as --text."
        )
    with opened(file) as stream:
        yield from read_records(file, stream, ())


def _fields_of(record: Any) -> Fields:
    return record if isinstance(record, dict) else {"prompt": record}


def tokenised(asked: Sequence[Asked], tokenizer: Tokenizer, framing: Framing) -> list[Question]:
    try:
        reader = _reader(tokenizer, framing)
        return [_question(each, reader, framing) for each in asked]
    except InputError as error:
        raise InputError(_with_options_for_keys(str(error))) from None


def _reader(tokenizer: Tokenizer, framing: Framing) -> PromptReader:
    if framing.chat_template is not None:
        tokenizer.use_chat_template(framing.chat_template)
    if not tokenizer.chat_templates and (framing.system is not None or framing.apply_chat_template is True):
        flag = "--apply-chat-template" if framing.system is None else "--system"
        raise InputError(
            f"{flag} needs a chat template, but there is none in {tokenizer.name}; remove it, give --chat-template a "
            "Jinja file, or use the model's instruction-tuned sibling."
        )
    if not isinstance(framing.chat_template_kwargs, dict):
        raise InputError("--chat-template-kwargs must be keys with values in braces; try '{enable_thinking: false}'.")
    data = DataConfig(chat_template=framing.chat_template, chat_template_kwargs=framing.chat_template_kwargs)
    check_templates(data, tokenizer)
    reading = Reading(
        prompt_column=framing.prompt_column,
        ignore_columns=tuple(framing.ignore_columns),
        parse_special_tokens=framing.parse_special_tokens,
        apply_chat_template=framing.apply_chat_template,
    )
    return PromptReader(tokenizer, reading, data.chat_template_kwargs, framing.system)


def _question(asked: Asked, reader: PromptReader, framing: Framing) -> Question:
    try:
        prompt = reader.read(asked.record)
    except RecordError as error:
        raise InputError(f"{asked.place}: {error}") from None
    if taken := sorted(asked.fields.keys() & ANSWER_FIELDS):
        raise InputError(f"{asked.place}: the answer would replace the column {taken[0]!r}; rename it, or remove it.")
    if prompt.passed_over:
        name = prompt.passed_over[0]
        raise InputError(
            f"{asked.place}: the column {name!r} may be a part of the prompt, but the model would not see it. Join it "
            f"to the prompt, or if it does not matter, pass --ignore-columns={name}."
        )
    if framing.apply_chat_template is False and isinstance(prompt.content, list):
        raise InputError(f"{asked.place}: messages need the chat template; remove --no-chat-template, or give a text.")
    return Question(asked.place, np.array(prompt.ids, np.int32), asked.fields)


def _with_options_for_keys(message: str) -> str:
    """The readers name their remedies by the keys of a config, which this command takes as options."""
    message = re.sub(r"data\.ignore_columns=\[(.*?)\]", r"--ignore-columns=\1", message)
    message = message.replace("data.tokenizer", "MODEL's tokenizer")
    keys = "|".join(sorted(Framing._fields, key=len, reverse=True))
    return re.sub(rf"\bdata\.({keys})", lambda found: "--" + found[1].replace("_", "-"), message)
