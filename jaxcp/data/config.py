"""The `data` section of a run's config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, field_validator, model_validator

from jaxcp._schema import Section, typed


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


Paths = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
PackingMethod = Literal["best_fit", "concatenate"]
LongDocuments = Literal["auto", "split", "truncate", "drop"]
Choice = bool | Literal["auto"]

STANDARD_LIBRARY = "python-stdlib"  # as the only entry of `files`, it stands for the source of Python's library
_INHERITED = "ignore_columns", "parse_special_tokens", "apply_chat_template"


class Reading(Section):
    """Names a set of files, and says how their records are read."""

    files: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = None  # None is Python's standard library
    column: str | None = Field(None, min_length=1)
    prompt_column: str | None = Field(None, min_length=1)
    ignore_columns: Annotated[tuple[str, ...], BeforeValidator(lambda value: _as_list(value or ()))] = ()
    parse_special_tokens: Choice = "auto"
    apply_chat_template: Choice = "auto"

    def under(self, data: "Reading") -> Self:
        """Returns this reading, with the choices of the `data` section where it makes none of its own."""
        unset = [key for key in _INHERITED if getattr(self, key) == Reading.model_fields[key].default]
        return self.model_copy(update={key: getattr(data, key) for key in unset})


class Weighted(Reading):
    files: Paths
    weight: float = Field(ge=1e-9, le=1e18)


class HeldOut(Reading):
    share: float | None = Field(None, gt=0, lt=1)
    every: PositiveInt = 100
    rows: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.files is None) == (self.share is None):
            raise ValueError("data.held_out needs either files of its own, or a share of the training files; set one.")
        if self.share and any(getattr(self, key) != field.default for key, field in Reading.model_fields.items()):
            raise ValueError("data.held_out.share is read as the training files are; remove its other ways of reading.")
        return self


class DataConfig(Reading):
    sources: Annotated[tuple[Weighted, ...], BeforeValidator(lambda value: _as_list(value or ()))] = ()
    held_out: HeldOut | None = None
    tokenizer: str | None = Field(None, min_length=1)
    chat_template: str | None = Field(None, min_length=1)
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(lambda value: typed(value or {}))] = {}  # noqa: RUF012
    cache_dir: str | None = Field(None, min_length=1)
    seq_len: int = Field(1024, ge=2, le=2**30)
    batch_size: int = Field(1, ge=1, le=2**20)
    packing: PackingMethod = "best_fit"
    long_documents: LongDocuments = "auto"
    document_mask: bool = True
    share_prefixes: Choice = "auto"

    @model_validator(mode="before")
    @classmethod
    def _leave_auto_unset(cls, values: Any) -> Any:
        """A run that samples its own rows chooses their number, if none is set."""
        if isinstance(values, dict) and values.get("batch_size") == "auto":
            return {key: value for key, value in values.items() if key != "batch_size"}
        return values

    @field_validator("held_out", mode="before")
    @classmethod
    def _take_paths_alone(cls, value: Any) -> Any:
        return {"files": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _refuse_two_spellings(self) -> Self:
        for key in ("files", "column", "prompt_column"):
            if self.sources and getattr(self, key) is not None:
                raise ValueError(f"data.{key} has no effect beside data.sources; move it into one of those.")
        if self.share_prefixes is True and not self.document_mask:
            raise ValueError("data.share_prefixes=true needs separate documents; set data.document_mask=true.")
        return self

    @property
    def training(self) -> dict[str, Reading]:
        """The sources that are trained on, each under the config key that names its files."""
        sources = {f"data.sources.{index}.files": each.under(self) for index, each in enumerate(self.sources)}
        return {**sources} or {"data.files": self}

    @property
    def shares(self) -> list[float]:
        """The fraction of the rows that each source in `training` supplies."""
        weights = [source.weight for source in self.sources] or [1]
        return [weight / sum(weights) for weight in weights]
