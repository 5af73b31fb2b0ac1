"""The `data` section of a run's config."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from jaxcp._schema import Section


def _as_list(files: Any) -> Any:
    return [files] if isinstance(files, str) else files


class DataConfig(Section):
    files: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = None
    tokenizer: str | None = Field(None, min_length=1)
    seq_len: int = Field(1024, ge=2, le=2**30)
    batch_size: int = Field(1, ge=1, le=2**20)
