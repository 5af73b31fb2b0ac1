"""Opens a model in Hugging Face's files. Those are a whole model's, or those of a PEFT adapter that names its base."""

import os
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from jaxcp._errors import InputError
from jaxcp.hf.adapters.continuing import continued_lora, read_adapters
from jaxcp.hf.adapters.merging import merged_tensors, with_whole_tensors
from jaxcp.hf.adapters.reading import Adapter
from jaxcp.hf.adapters.settings import MERGE_IN_PEFT, AdapterSettings, read_settings
from jaxcp.hf.config import HfConfig, architecture_of, read_config, read_generation_config
from jaxcp.hf.export import BASE_FOLDER, Description
from jaxcp.hf.repository import ADAPTER_CONFIG, Repository, open_repository, open_subfolder
from jaxcp.hf.tensors import Tensor, has_weights
from jaxcp.hf.weights import read_weights, stored_tensors, under_plain_names
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.lora import ContinuedLora, is_of_adapter, overlaid, select, without_adapters
from jaxcp.storage.files import Location, is_url, user_path

_BASE_KEY = f"base_model_name_or_path in {ADAPTER_CONFIG}"


@dataclass(frozen=True)
class StoredModel:
    """A model whose weights are not read yet."""

    files: Repository
    config: HfConfig  # for an adapter, that of its base
    architecture: Architecture
    adapter: Adapter | None = None
    base: "StoredModel | None" = None

    def description(self) -> Description:
        return Description(self.architecture, self.config, read_generation_config(self.files))

    def tensors(self) -> dict[str, Tensor]:
        """Opens the model's tensors, with any adapter merged into them."""
        if self.adapter and self.base:
            return merged_tensors(self.adapter, self.base.tensors())
        return under_plain_names(stored_tensors(self.files), self.architecture, self.files.name)

    def lora(self) -> ContinuedLora | None:
        """Describes the adapter for a model that keeps it apart from the base."""
        return continued_lora(self.adapter) if self.adapter else None

    def read_weights(self, shapes: Weights) -> Weights:
        """The adapter is merged, unless `shapes` are those of a model with the adapters of `lora`."""
        if not (self.adapter and self.base and (adapters := select(shapes, is_of_adapter))):
            return read_weights(self.architecture, self.tensors(), shapes, self.files.name)
        tensors = with_whole_tensors(self.adapter, self.base.tensors())
        weights = read_weights(self.architecture, tensors, without_adapters(shapes), self.files.name)
        return overlaid(weights, read_adapters(self.adapter, adapters))


def open_stored(source: str | os.PathLike[str] | Location, revision: str | None = None) -> StoredModel:
    return _opened(open_repository(source, revision), ())


def _opened(files: Repository, adapters_above: tuple[Repository, ...]) -> StoredModel:
    if not files.fetch([ADAPTER_CONFIG]):
        config = read_config(files)
        return StoredModel(files, config, architecture_of(config, files.name))
    if files.fetch(["config.json"]) and has_weights(files):
        raise InputError(
            f"{files.name!r} holds an adapter beside its model, which transformers applies to these weights and PEFT "
            f"to the base that it names; move one of them to a folder of its own, or {MERGE_IN_PEFT}."
        )
    if any(files.folder.samefile(above.folder) for above in adapters_above):
        raise InputError(f"the adapter {files.name!r} is its own base.")
    settings = read_settings(files)
    if not settings.base_model_name_or_path:
        raise InputError(f"the adapter {files.name!r} names no base model; set {_BASE_KEY} to its hub id or folder.")
    try:
        base = _opened(_base_of(files, settings), (*adapters_above, files))
    except InputError as error:
        raise InputError(
            f"the base of the adapter {files.name!r} cannot be opened: {error} To use another, change {_BASE_KEY}."
        ) from None
    adapter = Adapter(files, settings, base.architecture)
    under = replace(base.files, folder=base.files.folder.absolute())
    return StoredModel(replace(files, base=under), base.config, adapter.architecture, adapter, base)


def _base_of(adapter: Repository, settings: AdapterSettings) -> Repository:
    """PEFT reads a relative path from the working directory. Where none is there, it starts from the adapter's."""
    name = settings.base_model_name_or_path
    # An export names this folder by its full path, which is wrong once the adapter has been moved or uploaded.
    if PurePosixPath(name).name == BASE_FOLDER and (inside := open_subfolder(adapter, BASE_FOLDER)):
        return inside
    folders = () if is_url(name) else (user_path(name), adapter.folder / name)
    if folder := next(filter(os.path.isdir, folders), None):
        return open_repository(folder)
    return open_repository(name, None if is_url(name) else settings.revision)
