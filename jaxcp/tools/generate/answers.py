"""Writes answers to standard output or to a file, and finds how far an earlier job has come in that file."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxcp._errors import InputError, RunError
from jaxcp.data.fields import Fields, decoded
from jaxcp.generation import Answer
from jaxcp.storage.files import make_writable, user_path

ANSWER_FIELDS = frozenset(
    ("sample_index", "generated_with", "generated_text", "is_truncated", "generated_ids", "generated_log_probs")
)

# A terminal acts on the control codes, and on the marks that turn the direction of text. Some readers of JSON Lines
# break a line at U+2028 and U+2029, and UTF-8 has no form for half a surrogate pair.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sample_fields(sample: int, samples: int) -> Fields:
    return {"sample_index": sample} if samples > 1 else {}


def answer_fields(answer: Answer, text: str, with_log_probs: bool) -> Fields:
    fields: Fields = {"generated_text": text, "is_truncated": answer.is_truncated}
    if with_log_probs:
        fields |= {"generated_ids": answer.tokens, "generated_log_probs": answer.log_probs}
    return fields


def _escaped(text: str) -> str:
    """The escapes are JSON's, so a line of JSON keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _as_lines(records: Iterable[Fields]) -> str:
    return "".join(_escaped(json.dumps(record, ensure_ascii=False)) + "\n" for record in records)


class StandardOutput:
    """A pipe or a file gets UTF-8, and a plain answer with nothing added."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def count_finished(self, asked: Iterator[Fields]) -> int:
        return 0

    def write(self, records: Sequence[Fields]) -> None:
        text = _as_lines(records) if self._as_json else records[0]["generated_text"]
        encoding = "utf-8"
        if sys.stdout.isatty():
            text = _escaped(text).removesuffix("\n") + "\n"
            encoding = sys.stdout.encoding
        try:
            sys.stdout.buffer.write(text.encode(encoding, "backslashreplace"))
            sys.stdout.buffer.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again as it exits
            raise RunError(f"writing to standard output failed ({error.strerror}).") from None


class AnswerFile:
    """A file of JSON Lines. It is left as it is until there are answers to write."""

    def __init__(self, name: str, overwrite: bool, resume: bool, inputs: Iterable[Path]) -> None:
        self._path = user_path(name)
        self._kept_bytes: int | None = None  # of a file that is there already
        self._resumes = False
        if not name or name.endswith("/") or os.path.isdir(self._path):  # noqa: PTH112
            raise InputError(f"--output={name!r} must name a file; try answers.jsonl.")
        if os.path.exists(self._path):  # noqa: PTH110  (pathlib's raises on a name that is too long)
            if any(map(self._path.samefile, inputs)):
                raise InputError(f"--output={name!r} is also read as input; choose another.")
            if not (overwrite or resume):
                raise InputError(
                    f"{name!r} exists; choose another --output, or pass --resume to go on after its answers, or "
                    "--overwrite to replace it."
                )
            if not (self._path.is_file() and os.access(self._path, os.R_OK | os.W_OK)):
                raise InputError(f"{name!r} is not a file that can be written; choose another --output.")
            self._kept_bytes = 0
            self._resumes = resume
        make_writable(self._path)

    def count_finished(self, asked: Iterator[Fields]) -> int:
        """Counts the answers that `--resume` keeps. `asked` gives the fields that each line must repeat.

        A last line with no line break was cut off by a kill, and is written again.
        """
        if not self._resumes:
            return 0
        count = size = 0
        with self._path.open("rb") as file:
            for line in file:
                expected = next(asked, None)
                if expected is None or not _starts_an_answer(line, expected):
                    raise InputError(
                        f"{str(self._path)!r}, line {count + 1}: not the answer that this job would write there; give "
                        "--resume the model, records and options of the first job, or choose another --output."
                    )
                if line.endswith(b"\n"):
                    count += 1
                    size += len(line)
        self._kept_bytes = size
        return count

    def write(self, records: Sequence[Fields]) -> None:
        content = _as_lines(records).encode()
        try:
            with self._path.open("xb" if self._kept_bytes is None else "ab") as file:
                file.truncate(self._kept_bytes or 0)
                file.write(content)
        except OSError as error:
            raise RunError(
                f"writing {str(self._path)!r} failed ({error.strerror}). Its earlier answers stand; make room or "
                "restore access, and run again with --resume."
            ) from None
        self._kept_bytes = (self._kept_bytes or 0) + len(content)


def _starts_an_answer(line: bytes, asked: Fields) -> bool:
    """Returns whether the line is a whole answer with these fields, or the beginning of one."""
    start = _as_lines([asked | {"generated_text": ""}]).removesuffix('"}\n').encode()
    if not line.endswith(b"\n"):
        return line.startswith(start) or start.startswith(line)
    return line.startswith(start) and isinstance(decoded(line.decode(errors="replace")), dict)
