"""Loads a Hugging Face model as a Flax module, from its files or from transformers, and saves or converts it back.

Weights are always copied between JAX and torch, and never shared.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp._arrays import is_known
from jaxcp._schema import validate
from jaxcp.hf.config import architecture_of, config_of, read_config
from jaxcp.hf.destination import new_export
from jaxcp.hf.export import Description, write_weights
from jaxcp.hf.repository import Repository, is_run, open_repository
from jaxcp.hf.tensors import import_torch, tensors_of
from jaxcp.hf.tokenizer import own_tokenizer
from jaxcp.hf.weights import HEAD, TensorMap, named_arrays, read_weights, stored_tensors, stored_type
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import ModelConfig, rescaled
from jaxcp.models.decoder import Weights
from jaxcp.parallel.language_model import LanguageModel
from jaxcp.parallel.sharding import SEQUENCE, placed

FLOAT_TYPES = ("float32", "bfloat16", "float16")
Read = Callable[[Weights], Weights]  # from the shapes of the weights to their values


def load(
    source: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    rope_scaling: Mapping[str, Any] | None = None,
    revision: str | None = None,
    axis: str | tuple[str, ...] = SEQUENCE,
) -> LanguageModel:
    """Loads a Hugging Face language model as an `nnx.Module`: `model(tokens, segment_ids=None, positions=None)`.

    `model.log_probs` and `model.hidden_states` take the same arguments, and never make the logits of a whole row.

    Args:
        source: A hub id, a folder, or a folder's `gs://` or `s3://` URL. No code of the model's own is run, and
            safetensors need no torch. It may also be the folder of a run, which gives its newest weights.
        mesh: Its `axis` splits the tokens and the larger weights. The default is the current mesh, if any.
        dtype: The type of activations. Weights and logits are float32.
        rope_scaling: A RoPE scaling with the keys of transformers, such as `{"rope_type": "yarn", "factor": 4}`. It
            replaces any that the model has.
        revision: A branch, tag or commit of a model on the hub. The default is `main`.
        axis: The mesh axis, or axes, that the sequence is split over.

    Raises:
        ValueError: The files cannot be fetched or read, or hold something that is not implemented.
    """
    files, architecture, read = _opened(source, revision)
    if rope_scaling is not None:
        keys = {"source": files.name, "rope_scaling": rope_scaling, "replace_rope_scaling": True}
        architecture = rescaled(architecture, validate(ModelConfig, keys))
    return _build(architecture, read, mesh, dtype, axis)


def _opened(source: str | os.PathLike[str], revision: str | None) -> tuple[Repository, Architecture, Read]:
    if revision is None and isinstance(source, str | os.PathLike) and is_run(name := os.fspath(source)):
        from jaxcp.runs.source import open_source  # only a run needs Orbax

        run = open_source(name)
        assert run.files
        return run.files, run.architecture, run.weights_by_way_of_the_host
    files = open_repository(source, revision)
    architecture = architecture_of(read_config(files), files.name)
    return files, architecture, lambda shapes: read_weights(architecture, stored_tensors(files), shapes, files.name)


def _build(
    architecture: Architecture, read: Read, mesh: Mesh | None, dtype: DTypeLike, axis: Any = SEQUENCE
) -> LanguageModel:
    """Checks the arguments before it reads the weights, which may take a download."""
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    architecture, dtype, mesh = architecture.changed(mtp_depth=0), float_type(dtype), _checked_mesh(mesh, axes)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        model = LanguageModel.blank(architecture, dtype, mesh=mesh, axis=axes)
        return model.with_weights(read(placed(model, mesh, sequence=axes) if mesh else model.weights()))


def save(
    model: LanguageModel,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    source: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model as a Hugging Face folder, which `load` and transformers read. It needs no torch.

    With several processes, all must call it, and process 0 writes.

    Args:
        model: What `load` or `from_torch` returned, with any weights.
        folder: A new or empty folder, or a `gs://` or `s3://` URL.
        dtype: The type of the stored weights.
        source: What `load` was given. The folder then gets that model's tokenizer and generation settings too.
        revision: The revision of that source.
        overwrite: Whether to replace a model that jaxcp wrote there before. No other files are ever replaced.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"save got a {type(model).__name__}, but takes what jaxcp.hf.load or from_torch returns.")
    if revision and source is None:
        raise ValueError(f"revision={revision!r} has no effect without source; pass that too.")
    dtype, architecture = float_type(dtype), model.architecture.changed(mtp_depth=0)
    weights = {key: x for key, x in model.weights().items() if key != "mtp"}
    weights = jax.tree.map(lambda x: np.asarray(x) if is_known(x) else process_allgather(x, tiled=True), weights)
    if jax.process_index():
        return
    files = None if source is None else _opened(source, revision)[0]
    description = Description.read(files) if files else Description(architecture, {}, {})
    with new_export(os.fspath(folder), overwrite, "overwrite=True") as new:
        description._replace(architecture=architecture).as_exported().write(
            new, own_tokenizer(files) if files else None, dtype
        )
        write_weights(new, architecture, weights, dtype)


def float_type(dtype: DTypeLike) -> str:
    with contextlib.suppress(TypeError):
        if (name := jnp.dtype(dtype).name) in FLOAT_TYPES:
            return name
    raise ValueError(f"dtype={dtype!r} is not supported; use one of {', '.join(FLOAT_TYPES)}.")


def _checked_mesh(mesh: Mesh | None, axes: tuple[Any, ...]) -> Mesh | None:
    if not axes or not all(isinstance(name, str) for name in axes) or len(set(axes)) < len(axes):
        raise TypeError(f"axis={axes!r} must name a mesh axis, or be a tuple of different names; try 'sequence'.")
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh={mesh!r} is not a mesh; make one with jax.make_mesh((devices,), ('sequence',)).")
    if mesh.size > 1 and (missing := [name for name in axes if name not in mesh.axis_names]):
        raise ValueError(
            f"the mesh {dict(mesh.shape)} has no axis {missing[0]!r} to split the tokens over; name one so, or pass "
            "its name to load as axis."
        )
    return None if mesh.empty else mesh


def from_torch(
    model: Any, config: Any = None, *, mesh: Mesh | None = None, dtype: DTypeLike = "float32"
) -> LanguageModel:
    """Returns what `load` would give for a transformers model, or for a state dict with its `config`.

    `config` is a transformers config, or a dict of its keys. By default it is the model's own.
    """
    is_state_dict = isinstance(model, Mapping)
    if not is_state_dict and not hasattr(model, "state_dict"):
        raise TypeError(f"from_torch got a {type(model).__name__}, but takes a transformers model or a state dict.")
    config = getattr(model, "config", None) if config is None else config
    if not isinstance(config, Mapping) and not hasattr(config, "to_json_string"):
        raise TypeError(f"config={config!r} does not describe the weights; pass the model's config, or a dict of it.")
    keys = dict(config) if isinstance(config, Mapping) else json.loads(config.to_json_string(use_diff=False))
    origin = "the state dict" if is_state_dict else type(model).__name__
    tensors = tensors_of(model if is_state_dict else model.state_dict(), origin)
    architecture = architecture_of(keys, origin)
    return _build(architecture, lambda shapes: read_weights(architecture, tensors, shapes, origin), mesh, dtype)


def to_torch(model: LanguageModel, *, dtype: DTypeLike = "float32", as_state_dict: bool = False) -> Any:
    """Returns a transformers model on the CPU in evaluation mode, or its state dict, with weights in `dtype`."""
    if not isinstance(model, LanguageModel):
        raise TypeError(f"to_torch got a {type(model).__name__}, but takes what jaxcp.hf.load or from_torch returns.")
    torch, architecture, dtype = import_torch("to_torch"), model.architecture.changed(mtp_depth=0), float_type(dtype)
    weights = {key: x for key, x in model.weights().items() if key != "mtp"}
    state_dict = {
        name: torch.from_numpy(array.copy()).to(getattr(torch, stored_type(name, dtype)))
        for name, array in named_arrays(architecture, weights, in_memory=True)
    }
    if as_state_dict:
        return {HEAD: state_dict[TensorMap(architecture).embedding]} | state_dict

    import transformers

    family = getattr(transformers, architecture.class_in_transformers)
    config = family.config_class.from_dict(config_of(architecture, {}, dtype))
    # Only the eager attention has a soft cap on a CPU.
    options = {"attn_implementation": "eager"} if architecture.attention_config("full_attention").soft_cap else {}
    return family.from_pretrained(None, config=config, state_dict=state_dict, dtype=getattr(torch, dtype), **options)
