"""From text to token ids: UTF-8 bytes, or a Hugging Face tokenizer."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from jaxcp._errors import InputError
from jaxcp._files import read_json, read_text, write_json
from jaxcp.hf.repository import TOKENIZER_FILES, Repository, open_repository

_CLASS_IN_BOTH_VERSIONS = "PreTrainedTokenizerFast"


class Tokenizer(Protocol):
    name: str
    fingerprint: str
    end_of_text: int | None

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[np.ndarray]:
        """`special_tokens` adds those that the tokenizer puts around a text. One spelled out in it stays text."""

    def decode(self, ids: np.ndarray) -> str: ...

    def save(self, folder: Path, max_length: int) -> None:
        """As files that transformers 4 and 5 load."""


class Bytes:
    fingerprint = "bytes"
    end_of_text: int | None = None

    def __init__(self, name: str = "bytes") -> None:
        self.name = name

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: np.ndarray) -> str:
        return bytes(ids.tolist()).decode(errors="replace")

    def save(self, folder: Path, max_length: int) -> None:
        _bytes_for_transformers().save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": _CLASS_IN_BOTH_VERSIONS, "model_input_names": ["input_ids", "attention_mask"]}
        write_json(folder / "tokenizer_config.json", settings | {"model_max_length": max_length})


def _bytes_for_transformers() -> tokenizers.Tokenizer:
    """It knows no character, so each falls back on its bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return tokenizer


class Pretrained:
    def __init__(self, repository: Repository) -> None:
        self.name, self._folder = f"the tokenizer of {repository.name}", repository.folder
        path = self._folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{str(path)!r} is truncated or no tokenizer ({error}); fetch it again.") from None
        self.fingerprint = f"tokenizer.json with digest {hashlib.sha256(text.encode()).hexdigest()[:16]}"
        # A file saved after fine-tuning may have these on.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True

        end = self._settings("tokenizer_config.json").get("eos_token")
        end = end or self._settings("special_tokens_map.json").get("eos_token")
        end = end.get("content") if isinstance(end, dict) else end
        self.end_of_text = self._tokenizer.token_to_id(end) if isinstance(end, str) else None

    def _settings(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[np.ndarray]:
        valid = [text.encode(errors="replace").decode() for text in texts]  # the library refuses lone surrogates
        encodings = self._tokenizer.encode_batch_fast(valid, add_special_tokens=special_tokens)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def is_bytes(self) -> bool:
        return (
            self._tokenizer.get_vocab_size() == 256 and self._tokenizer.to_str() == _bytes_for_transformers().to_str()
        )

    def save(self, folder: Path, max_length: int) -> None:
        for path in (path for pattern in TOKENIZER_FILES for path in self._folder.glob(pattern)):
            copy = folder / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        settings = self._settings("tokenizer_config.json") | {"model_max_length": max_length}
        # Version 5 writes a class and a list that version 4 cannot read.
        if settings.pop("auto_map", None) or settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = _CLASS_IN_BOTH_VERSIONS
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_json(folder / "tokenizer_config.json", settings)


def own_tokenizer(repository: Repository) -> Tokenizer | None:
    if (repository.folder / "tokenizer.json").is_file():
        tokenizer = Pretrained(repository)
        return Bytes() if tokenizer.is_bytes() else tokenizer
    if found := [name for name in TOKENIZER_FILES if (repository.folder / name).is_file()]:
        raise InputError(
            f"{repository.name!r} has {found[0]} but no tokenizer.json, the only form that is read; load its tokenizer "
            "with transformers' AutoTokenizer and call save_pretrained, which writes one."
        )
    return None


def open_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a hub id or a folder."""
    tokenizer = Bytes() if name == "bytes" else own_tokenizer(open_repository(name))
    if tokenizer is None:
        raise InputError(f"{name!r} has no tokenizer.json; give `bytes`, or a hub id or a folder with a tokenizer.")
    return tokenizer
