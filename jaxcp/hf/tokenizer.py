"""Turns text into token ids, either as UTF-8 bytes or with a Hugging Face tokenizer.

A model should be trained and scored on the tokens that it will be served. So `as_transformers_reads` makes the same
changes to a `tokenizer.json` that transformers 5 makes when it loads one.

The `tokenizers` library gives each text one core and about 100 bytes for each character, however long the text is. So
`text_slices` cuts a long text into slices that give the same tokens separately as they would together.
"""

import hashlib
import itertools
import json
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from jaxcp._errors import InputError
from jaxcp.hf.repository import TOKENIZER_ESSENTIALS, TOKENIZER_FILES, Repository, open_repository
from jaxcp.storage.files import read_json, read_text, user_path, write_json

Encode = Callable[[list[str]], list[list[int]]]

SLICE_CHARACTERS = 2**17
_OVERLAP = 256
_TRIES = 8
_NEAR_A_BOUNDARY = 64  # characters; a special token's spelling fits
_LEADS = "\n", "0", "a"
_LEAD_TOKENS = 8  # of a prompt, which are decoded with its answer
_WORD_END = re.compile(r"(?<=\w)\W")

_CLASS_IN_BOTH_VERSIONS = "PreTrainedTokenizerFast"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_CHARACTERS_PER_CALL = 64 * SLICE_CHARACTERS

_ADDED_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


class Tokenizer(ABC):
    name: str
    digest: str | None = None  # the digest of its tokenizer.json, if it has one
    size: int
    chat_templates: dict[str, str]  # by name
    special_tokens: dict[str, str]  # by role, such as `bos_token`
    added_tokens: Mapping[int, str] = MappingProxyType({})  # by id
    spelled_out: Mapping[int, str] = MappingProxyType({})  # the added tokens that a text gets only under `parse`
    opening: Sequence[int] = ()  # the ids that the tokenizer puts before a text, such as BOS
    closing: Sequence[int] = ()
    end_of_text: int | None = None

    @property
    @abstractmethod
    def tokens(self) -> dict[int, str]:
        """The spelling of each id."""

    @abstractmethod
    def encode(self, texts: Sequence[str], special_tokens: bool = True, parse: bool = False) -> list[np.ndarray]:
        """Returns each text's ids. `special_tokens` adds the `opening` and `closing` tokens.

        A special token that a text spells out is encoded as plain text, unless `parse` is true.
        """

    @abstractmethod
    def encode_with_offsets(self, texts: Sequence[str], parse: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each text's ids, with no tokens added, and each token's range of characters as `[tokens, 2]`."""

    def keeps_boundary(self, before: str, after: str) -> bool:
        """Returns whether the text `before` keeps the tokens that it has by itself when `after` follows it."""
        return True

    def encode_continuation(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Encodes a text that a model writes after a prompt, in the form of `encode_with_offsets`.

        Some tokenizers put a space at the start of a text. So it is encoded after a character that it does not merge
        with, whose tokens are then removed.
        """
        lead = next((lead for lead in _LEADS if self.keeps_boundary(lead, text)), "")
        (lead_ids, _), (ids, offsets) = self.encode_with_offsets([lead, lead + text], parse=True)
        return ids[len(lead_ids) :], offsets[len(lead_ids) :] - len(lead)

    @abstractmethod
    def decode(self, ids: np.ndarray) -> str:
        """An id that the tokenizer lacks has no text, and bytes that make no whole character become U+FFFD."""

    def decode_answer(self, ids: Sequence[int], after: Sequence[int] = (), special_tokens: bool = False) -> str:
        """Returns the text of generated ids. By default it is that of transformers with `skip_special_tokens=True`.

        Some tokenizers drop the space at the start of a text. It is kept if `after` gives the ids of the prompt.
        """
        kept = [each for each in ids if special_tokens or each not in self.spelled_out]
        lead = list(after[-_LEAD_TOKENS:])
        before = self.decode(np.array(lead, int))
        joined = self.decode(np.array(lead + kept, int))
        return joined[len(before) :] if joined.startswith(before) else self.decode(np.array(kept, int))

    @abstractmethod
    def _save_files(self, folder: Path) -> dict[str, Any]:
        """Writes the tokenizer's files, and returns the content for `tokenizer_config.json`."""

    @property
    def behaviour(self) -> Any:
        """Everything about the tokenizer that decides a document's tokens. It is part of the data cache's key."""
        # Stored caches are found by a hash of these very words.
        vocabulary = f"tokenizer.json with digest {self.digest}" if self.digest else "bytes"
        return vocabulary, self.chat_templates, self.special_tokens

    def save(self, folder: Path, max_length: int) -> None:
        """Writes the tokenizer as files that transformers 4 and 5 both load."""
        settings = self._save_files(folder) | {"model_max_length": max_length}
        if self.chat_templates != _chat_templates(folder, settings):
            settings.pop("chat_template", None)
            shutil.rmtree(folder / _MORE_TEMPLATES, ignore_errors=True)
            (folder / _TEMPLATE).write_text(self.chat_templates["default"], encoding="utf-8")
        write_json(folder / "tokenizer_config.json", settings)

    def use_chat_template(self, file: str) -> None:
        self.chat_templates = {"default": read_text(user_path(file))}


class Bytes(Tokenizer):
    size = 256

    def __init__(self, name: str = "bytes", chat_templates: dict[str, str] | None = None) -> None:
        self.name = name
        self.chat_templates = chat_templates or {}
        self.special_tokens = {}

    @property
    def tokens(self) -> dict[int, str]:
        return {byte: f"<0x{byte:02X}>" for byte in range(self.size)}

    def encode(self, texts: Sequence[str], special_tokens: bool = True, parse: bool = False) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def encode_with_offsets(self, texts: Sequence[str], parse: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        def offsets(ids: np.ndarray) -> np.ndarray:
            return np.cumsum(ids >> 6 != 0b10)[:, None] + [-1, 0]  # a UTF-8 continuation byte starts with 0b10

        return [(ids.astype(np.int32), offsets(ids)) for ids in self.encode(texts)]

    def decode(self, ids: np.ndarray) -> str:
        return bytes(each for each in ids.tolist() if each < self.size).decode(errors="replace")

    def _save_files(self, folder: Path) -> dict[str, Any]:
        _bytes_for_transformers().save(str(folder / "tokenizer.json"))
        return {"tokenizer_class": _CLASS_IN_BOTH_VERSIONS, "model_input_names": ["input_ids", "attention_mask"]}


def _bytes_for_transformers() -> tokenizers.Tokenizer:
    """Returns a BPE tokenizer that acts like `Bytes`. It knows no characters, so each falls back on its bytes."""
    vocabulary = {token: byte for byte, token in Bytes().tokens.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return tokenizer


class Pretrained(Tokenizer):
    def __init__(self, repository: Repository) -> None:
        self.name = f"the tokenizer of {repository.name}"
        self._folder = repository.folder
        settings = _settings(self._folder)
        self._json = as_transformers_reads(read_text(self._folder / "tokenizer.json"), settings)
        self.digest = hashlib.sha256(self._json.encode()).hexdigest()[:16]
        self._literal = self._load(parse=False)
        self.size = self._literal.get_vocab_size()
        added = self._literal.get_added_tokens_decoder().items()
        self.added_tokens = {index: token.content for index, token in added if token.content.strip()}
        self.spelled_out = {index: token.content for index, token in added if token.special and token.content.strip()}

        self.chat_templates = _chat_templates(self._folder, settings)
        self.special_tokens = _special_tokens(self._folder, settings)
        if "eos_token" in self.special_tokens:
            self.end_of_text = self._literal.token_to_id(self.special_tokens["eos_token"])
        framed = self._literal.encode("a")
        if inner := [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]:
            self.opening, self.closing = framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]

    def _load(self, parse: bool) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._json)
        except Exception as error:  # the library raises no narrower type
            path = self._folder / "tokenizer.json"
            raise InputError(f"{str(path)!r} is truncated or no tokenizer ({error}); fetch it again.") from None
        # A file saved after fine-tuning may have these on.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = not parse
        return tokenizer

    @property
    def tokens(self) -> dict[int, str]:
        return {index: token for token, index in self._literal.get_vocab().items()}

    @cached_property
    def _parsing(self) -> tokenizers.Tokenizer:
        return self._load(parse=True)

    def encode(self, texts: Sequence[str], special_tokens: bool = True, parse: bool = False) -> list[np.ndarray]:
        tokenizer = self._parsing if parse else self._literal
        if not special_tokens and max(map(len, texts), default=0) < SLICE_CHARACTERS:  # short texts need no slicing
            encodings = tokenizer.encode_batch_fast(list(map(_valid, texts)), add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        waiting: list[tuple[int, str, int]] = []

        def encode_waiting() -> None:
            encodings = tokenizer.encode_batch_fast([text for _, text, _ in waiting], add_special_tokens=False)
            for (index, _, skip), encoding in zip(waiting, encodings, strict=True):
                parts[index].append(np.array(encoding.ids, np.int32)[skip:])
            waiting.clear()

        size = 0
        for index, text in enumerate(map(_valid, texts)):
            for start, end, skip in text_slices(text, partial(_encode_in_turn, tokenizer)):
                waiting.append((index, text[start:end], skip))
                if (size := size + end - start) > _CHARACTERS_PER_CALL:
                    encode_waiting()
                    size = 0
        encode_waiting()
        if special_tokens:
            parts = [[np.array(self.opening, np.int32), *ids, np.array(self.closing, np.int32)] for ids in parts]
        return [ids[0] if len(ids) == 1 else np.concatenate(ids) for ids in parts]

    def encode_with_offsets(self, texts: Sequence[str], parse: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        if not texts:
            return []
        tokenizer = self._parsing if parse else self._literal
        slices = [list(text_slices(text, partial(_encode_in_turn, tokenizer))) for text in texts]
        pieces = [text[start:end] for text, cuts in zip(texts, slices, strict=True) for start, end, _ in cuts]
        encodings = iter(tokenizer.encode_batch(pieces, add_special_tokens=False))

        def joined(cuts: list[TextSlice]) -> tuple[np.ndarray, np.ndarray]:
            ids, offsets = [], []
            for (start, _, skip), encoding in zip(cuts, encodings, strict=False):
                ids.append(np.array(encoding.ids, np.int32)[skip:])
                offsets.append(np.array(encoding.offsets, int).reshape(-1, 2)[skip:] + start)
            return np.concatenate(ids), np.concatenate(offsets)

        return list(map(joined, slices))

    def keeps_boundary(self, before: str, after: str) -> bool:
        before = before[-_NEAR_A_BOUNDARY:]
        alone, joined = _encode_in_turn(self._parsing, [_valid(before), _valid(before + after[:_NEAR_A_BOUNDARY])])
        return joined[: len(alone)] == alone

    def decode(self, ids: np.ndarray) -> str:
        return self._literal.decode(ids.tolist(), skip_special_tokens=False)

    def is_bytes(self) -> bool:
        return self.size == 256 and self._literal.to_str() == _bytes_for_transformers().to_str()

    def _save_files(self, folder: Path) -> dict[str, Any]:
        for path in (path for pattern in TOKENIZER_FILES for path in self._folder.glob(pattern)):
            copy = folder / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        (folder / "tokenizer.json").write_text(self._json, encoding="utf-8")
        settings = _settings(self._folder)
        # transformers 5 writes a class name and a list that transformers 4 cannot read.
        if settings.pop("auto_map", None) or settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = _CLASS_IN_BOTH_VERSIONS
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        return settings


def _valid(text: str) -> str:
    """Replaces lone surrogates, which the `tokenizers` library refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _encode_in_turn(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def _settings(folder: Path, name: str = "tokenizer_config.json") -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    return _tokens_by_role(_settings(folder, "special_tokens_map.json")) | _tokens_by_role(settings)


def _tokens_by_role(settings: dict[str, Any]) -> dict[str, str]:
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in spelled.items() if key.endswith("_token") and isinstance(value, str)}


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Returns the templates by name. As in transformers, template files take precedence over the settings."""
    files = {path.stem: path for path in sorted(folder.glob(f"{_MORE_TEMPLATES}/*.jinja"))}
    if files := files | ({"default": folder / _TEMPLATE} if (folder / _TEMPLATE).is_file() else {}):
        return {name: read_text(path) for name, path in files.items()}
    match settings.get("chat_template"):
        case str(template):
            return {"default": template}
        case list(named) if all(isinstance(each, dict) and each.keys() >= {"name", "template"} for each in named):
            return {each["name"]: each["template"] for each in named}
    return {}


def tokenizer_in(repository: Repository) -> Tokenizer | None:
    repository.fetch(TOKENIZER_ESSENTIALS)
    if (repository.folder / "tokenizer.json").is_file():
        tokenizer = Pretrained(repository)
        return Bytes(chat_templates=tokenizer.chat_templates) if tokenizer.is_bytes() else tokenizer
    found = [name for name in TOKENIZER_FILES if (repository.folder / name).is_file()]
    if repository.base and found in ([], [_TEMPLATE]):
        tokenizer_of_base = tokenizer_in(repository.base)
        if not found:
            return tokenizer_of_base
        if tokenizer_of_base:
            tokenizer_of_base.use_chat_template(str(repository.folder / _TEMPLATE))
            return tokenizer_of_base
    if found:
        raise InputError(
            f"{repository.name!r} has {found[0]} but no tokenizer.json, the only form that is read; load its tokenizer "
            "with transformers' AutoTokenizer and call save_pretrained, which writes one."
        )
    return None


def open_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a hub id, or a folder on a disk or in a bucket."""
    tokenizer = Bytes() if name == "bytes" else tokenizer_in(open_repository(name))
    if tokenizer is None:
        raise InputError(f"{name!r} has no tokenizer.json; give `bytes`, or a hub id or a folder with a tokenizer.")
    return tokenizer


def as_transformers_reads(text: str, settings: dict[str, Any]) -> str:
    """Returns the text of a `tokenizer.json` with the changes that transformers 5 makes to it.

    `settings` is the content of `tokenizer_config.json`. A broken file is returned as it is, so that the library
    reports it.
    """
    try:
        content = json.loads(text)
        changes = _pipeline(content, settings) | _added_tokens(content, settings)
    except (ValueError, KeyError, TypeError, AttributeError):
        return text
    return json.dumps(content | changes, ensure_ascii=False) if changes else text


def _pipeline(content: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    match str(settings.get("tokenizer_class")).removesuffix("Fast"), content:
        # This is SmolLM2's. Without its `Digits` step, the last space before a number is a token of its own.
        case "GPT2Tokenizer", {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"} as last]}}:
            return {"pre_tokenizer": last}
        # This is Llama 2's, which as written puts a space after every special token.
        case "LlamaTokenizer", {"normalizer": {"normalizers": [{"type": "Prepend"}, {"type": "Replace"}]}}:
            scheme = "always" if settings.get("legacy") else "first"
            if settings.get("add_prefix_space") is False:
                scheme = "never"
            metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return {"normalizer": None, "pre_tokenizer": metaspace}
    return {}


def _added_tokens(content: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    known = {token["content"] for token in content["added_tokens"]}
    new = [token for token in _listed_tokens(settings) if token["content"] not in known]
    return {"added_tokens": content["added_tokens"] + new} if new else {}


def _listed_tokens(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the added tokens of `tokenizer_config.json`, in the form of those of `tokenizer.json`."""
    listed = sorted((int(number), token) for number, token in settings.get("added_tokens_decoder", {}).items())
    return [_ADDED_TOKEN | token | {"id": number} for number, token in listed]


class TextSlice(NamedTuple):
    """A range of a text's characters, whose first `skip` tokens are discarded.

    A slice overlaps the previous one, so whatever a tokenizer does at the start of a text affects only discarded
    tokens.
    """

    start: int
    end: int
    skip: int


def text_slices(text: str, encode: Encode) -> Iterator[TextSlice]:
    start = skip = 0
    for near in range(SLICE_CHARACTERS, len(text) - SLICE_CHARACTERS // 2, SLICE_CHARACTERS):
        word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + SLICE_CHARACTERS // 4))
        for cut in itertools.chain(itertools.islice(word_ends, _TRIES), range(near, near + _TRIES)):
            if count := _tokens_before_a_clean_cut(text, cut, encode):
                yield TextSlice(start, cut, skip)
                start, skip = cut - _OVERLAP, count
                break
    yield TextSlice(start, len(text), skip)


def _tokens_before_a_clean_cut(text: str, cut: int, encode: Encode) -> int | None:
    """Returns the number of tokens in the overlap before the cut, or None if the cut is not clean.

    A cut is clean if a token ends there, and the tokens after it do not depend on where the tokenizer started. That
    fails inside a long run of digits or of one letter, which a tokenizer groups from the run's start.
    """
    starts = cut - _OVERLAP, cut - _OVERLAP - 1
    before, whole, other_before, other_whole = encode([text[a:b] for a in starts for b in (cut, cut + _OVERLAP)])
    after = whole[len(before) :]
    return len(before) if whole == before + after and other_whole == other_before + after else None
