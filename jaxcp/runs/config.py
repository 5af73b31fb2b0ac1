"""The `checkpoint` section of a config, and the rule for a run's URL. Neither needs Orbax."""

import re

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxcp._schema import Section
from jaxcp.storage.files import is_url

HISTORY = "run_history.json"  # in a run's folder


class CheckpointConfig(Section):
    every: PositiveInt = 1000
    keep: PositiveInt = 2
    keep_best: NonNegativeInt = 1
    allow_changes: bool = False
    timeout_seconds: int = Field(4 * 3600, ge=1, le=7 * 24 * 3600)


def fault_of_run_url(text: str) -> str | None:
    """Says why Orbax cannot keep checkpoints under this path and what to do, or returns None if it can."""
    if not is_url(text):
        return None
    scheme, _, rest = text.rstrip("/").partition("://")
    if scheme != "gs":
        return (
            f"cannot hold a run, since Orbax reads and writes checkpoints only on a disk or at a gs:// URL, and not at "
            f"{scheme}://. Keep the run in one of those; `jaxcp export` can write to s3://."
        )
    # Orbax cuts a URL at the first two, and gcsfs expands the others when it deletes.
    if re.search(r"[?#*\[\]]|::|//|/\.\.?(/|$)", rest):
        return "cannot hold a run, since its URL has one of ? # * [ ] :: or an empty, . or .. part; choose another."
    return None
