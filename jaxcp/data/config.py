"""The `data` section of a run's config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxcp._schema import Section

BYTE_VOCAB = 256


def _as_list(files: Any) -> Any:
    return [files] if isinstance(files, str) else files


class DataConfig(Section):
    files: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = None
    tokenizer: Literal["bytes"] = "bytes"
    seq_len: int = Field(1024, ge=2, le=2**30)
    batch_size: int = Field(1, ge=1, le=2**20)
