"""`metrics.jsonl`: one line for each step."""

import json
from pathlib import Path
from typing import NamedTuple

from jaxcp._errors import RunError


class StepMetrics(NamedTuple):
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    tokens_per_second: float
    seconds: float
    data_wait_seconds: float
    held_out_loss: float | None = None
    held_out_tokens: int | None = None


class MetricsFile:
    def __init__(self, path: Path, steps_done: int) -> None:
        """Drops the lines past `steps_done`, since those steps are about to run again."""
        self._path = path
        if not steps_done and path.stat().st_size:
            earlier = path.with_name(f"metrics.{path.stat().st_mtime_ns}.jsonl")
            print(f"starting over, with no checkpoint; the earlier metrics are now {path.rename(earlier)}")
        with path.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not _is_whole_and_done(line, steps_done):
                    break
                kept += len(line)
            file.truncate(kept)

    def append(self, metrics: StepMetrics) -> None:
        fields = {name: value for name, value in metrics._asdict().items() if value is not None}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(fields, allow_nan=False) + "\n")
        except OSError as error:
            raise RunError(
                f"writing {self._path} failed ({error.strerror}). Make room or restore access, and run again to resume."
            ) from error


def _is_whole_and_done(line: bytes, steps_done: int) -> bool:
    if not line.endswith(b"\n"):  # cut short by a kill
        return False
    try:
        return json.loads(line)["step"] <= steps_done
    except (ValueError, KeyError, TypeError):
        return True  # not ours to delete
