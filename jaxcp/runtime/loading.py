"""Loads a Hugging Face model as a Flax module, from its files or from transformers, and saves or converts it back.

Weights are always copied between JAX and torch, and never shared.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp._arrays import is_known
from jaxcp._schema import validate
from jaxcp.hf.adapters.settings import MERGE_IN_PEFT
from jaxcp.hf.config import HfConfig, architecture_of, config_of, read_generation_config
from jaxcp.hf.export import Description, new_export, write_weights
from jaxcp.hf.repository import Repository, is_run, refuse_revision
from jaxcp.hf.stops import StopTokens, stop_tokens_of
from jaxcp.hf.stored import open_stored
from jaxcp.hf.tensors import import_torch, tensors_of
from jaxcp.hf.tokenizer import tokenizer_in
from jaxcp.hf.weights import HEAD, TensorMap, named_arrays, read_weights, stored_type
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import ModelConfig, StepChoice, rescaled
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import Execution
from jaxcp.models.lora import LoraConfig, lazily_merged, select, without_adapters
from jaxcp.ops.linear_fp8 import check_has_fp8
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import SEQUENCE
from jaxcp.runtime.model import LanguageModel, check_has_weights

FLOAT_TYPES = ("float32", "bfloat16", "float16")


class _Stored(NamedTuple):
    """A model whose weights are not read yet."""

    architecture: Architecture
    read: Callable[[Weights], Weights]  # from the shapes of the weights to their values
    stop_tokens: StopTokens
    config: HfConfig
    files: Repository | None = None
    lora: LoraConfig | None = None  # the adapters that `read` gives too, if any


def load(
    source: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    rope_scaling: Mapping[str, Any] | None = None,
    revision: str | None = None,
    axis: str | tuple[str, ...] = SEQUENCE,
    *,
    step: StepChoice = None,
    tensor_axis: str | None = None,
    lora: dict[str, Any] | None = None,
    merge_adapters: bool = True,
    **execution: Any,
) -> LanguageModel:
    """Loads a Hugging Face language model as an `nnx.Module`: `model(tokens, segment_ids=None, positions=None)`.

    `model.log_probs` and `model.hidden_states` take the same arguments, and never make the logits of a whole row.

    Args:
        source: A hub id, a folder, or a folder's `gs://` or `s3://` URL. No code of the model's own is run, and
            safetensors need no torch. It may also be the folder of a run, or a PEFT adapter, whose base model is
            then loaded too.
        mesh: Its `axis` splits the tokens and the larger weights, and its other axes split the rows. One named `fsdp`
            splits the weights too. The default is the current mesh, if any.
        dtype: The type of activations. Weights and logits are float32.
        rope_scaling: A RoPE scaling with the keys of transformers, such as `{"rope_type": "yarn", "factor": 4}`. It
            replaces any that the model has.
        revision: A branch, tag or commit of a model on the hub. The default is `main`.
        axis: The mesh axis, or axes, that the sequence is split over.
        step: A run's checkpoint, as its number or as `"best"` for the lowest held-out loss. The default is the newest.
        tensor_axis: The mesh axis for tensor parallelism. The default is one named `tensor`, `model`, `heads` or `tp`,
            if its size divides the model's.
        lora: The keys of a config's `lora` section, such as `{"rank": 8}`. The model gets new adapters, as a run with
            seed 0 does, and its other weights are frozen.
        merge_adapters: Whether the adapters of a LoRA run or of PEFT are added to the weights. If not, they can be
            trained on.
        **execution: The trainer's options, by their names in a config: `implementation`, `quantize`,
            `quantize_linear`, `remat`, `mlp_tile`, `head_tile`, `prefetch_weights`, `gradient_dtype`, `strategy`,
            `ulysses_size` and `expert`.

    Raises:
        ValueError: The files cannot be fetched or read, or hold something that is not implemented.
    """
    parallelism = _checked_parallelism(mesh, axis, tensor_axis, execution)
    if lora is not None and not merge_adapters:
        raise ValueError("lora makes new adapters, and merge_adapters=False keeps stored ones; pass only one.")
    if step is not None:
        step = validate(ModelConfig, {"source": str(source), "step": step}).step
    stored = _opened(source, revision, merge_adapters, step)
    if not (merge_adapters or stored.lora):
        raise ValueError(
            f"merge_adapters=False has no effect, since {str(source)!r} is no LoRA run or adapter; leave it out."
        )
    if rope_scaling is not None:
        keys = {"source": str(source), "rope_scaling": rope_scaling, "replace_rope_scaling": True}
        stored = stored._replace(architecture=rescaled(stored.architecture, validate(ModelConfig, keys)))
    return _build(stored, dtype, parallelism, lora)


def _opened(
    source: str | os.PathLike[str], revision: str | None, merge_adapters: bool = True, step: StepChoice = None
) -> _Stored:
    if step or (revision is None and isinstance(source, str | os.PathLike) and is_run(os.fspath(source))):
        from jaxcp.runs.source import open_run  # only a run needs Orbax

        refuse_revision(os.fspath(source), revision)
        run = open_run(os.fspath(source), step, merge_adapters)
        assert run.files
        config = run.description.config
        stop_tokens = StopTokens.of(run.files, config, run.architecture.vocab_size)
        return _Stored(run.architecture, run.weights_by_way_of_the_host, stop_tokens, config, run.files, run.lora)
    stored = open_stored(source, revision)
    stop_tokens = StopTokens.of(stored.files, stored.config, stored.architecture.vocab_size)
    lora = None if merge_adapters else stored.lora()
    return _Stored(stored.architecture, stored.read_weights, stop_tokens, stored.config, stored.files, lora)


def _build(stored: _Stored, dtype: DTypeLike, parallelism: Parallelism, lora: dict[str, Any] | None) -> LanguageModel:
    """Checks the arguments before it reads the weights, which may take a download."""
    architecture = stored.architecture.changed(mtp_depth=0)
    dtype = float_type(dtype)
    if not isinstance(lora, dict | None):
        raise TypeError(f"lora={lora!r} must hold the keys of a config's lora section; try {{'rank': 8}}.")
    new_adapters = None if lora is None else validate(LoraConfig, lora, "lora: ")
    mesh = parallelism.mesh
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        model = LanguageModel.blank(architecture, dtype, lora=new_adapters or stored.lora, parallelism=parallelism)
        model.stops = stored.stop_tokens
        shapes = model.weights()
        if mesh:
            layout = parallelism.layout(mesh, architecture, dtype, architecture.max_position_embeddings)
            shapes = ShardedModel(model, layout).all_shapes
        if not new_adapters:
            return model.with_weights(stored.read(shapes))
        weights = stored.read(without_adapters(shapes))
        return model.with_weights(model.completed(weights, shapes, seed=0))


def _checked_parallelism(mesh: Any, axis: Any, tensor_axis: Any, execution: dict[str, Any]) -> Parallelism:
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or not all(isinstance(name, str) for name in axes) or len(set(axes)) < len(axes):
        raise TypeError(f"axis={axis!r} must name a mesh axis, or be a tuple of different names; try 'sequence'.")
    if not isinstance(tensor_axis, str | None) or tensor_axis in axes:
        raise TypeError(f"tensor_axis={tensor_axis!r} must name one mesh axis that axis={axis!r} does not.")
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh={mesh!r} is not a mesh; make one with jax.make_mesh((devices,), ('sequence',)).")
    options = validate(Execution, execution)
    if options.quantize_linear:
        check_has_fp8(jax.devices()[0] if mesh.empty else mesh.devices.flat[0], "quantize_linear")
    return Parallelism(None if mesh.empty else mesh, axes, tensor_axis, options)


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

    Any adapters are added to the weights. With several processes, all must call it, and process 0 writes.

    Args:
        model: What `load` or `from_torch` returned, with any weights.
        folder: A new or empty folder, or a `gs://` or `s3://` URL.
        dtype: The type of the stored weights.
        source: What `load` was given. The folder then gets that model's tokenizer and generation settings too.
        revision: The revision of that source.
        overwrite: Whether to replace a model that jaxcp wrote there before. No other files are ever replaced.
    """
    if revision and source is None:
        raise ValueError(f"revision={revision!r} has no effect without source; pass that too.")
    dtype = float_type(dtype)
    architecture, weights = _plain_model(model, "save")
    if jax.process_index():
        return
    description = Description(architecture, {}, {})
    tokenizer = None
    if source is not None and (stored := _opened(source, revision)).files:
        description = Description(architecture, stored.config, read_generation_config(stored.files))
        tokenizer = tokenizer_in(stored.files)
    stop_tokens = model.stops.readable()
    with new_export(os.fspath(folder), overwrite, "overwrite=True") as new:
        description.as_exported().write(new, tokenizer, dtype, stop_tokens)
        write_weights(new, architecture, weights, dtype)


def _plain_model(model: LanguageModel, caller: str) -> tuple[Architecture, Weights]:
    """Leaves out any MTP modules, and brings the weights to the host. An adapter is merged when its weight is read."""
    if not isinstance(model, LanguageModel):
        raise TypeError(f"{caller} got a {type(model).__name__}, but takes what jaxcp.hf.load or from_torch returns.")
    check_has_weights(model)
    weights = select(model.weights(), lambda path: path[0] != "mtp")
    weights = jax.tree.map(lambda x: np.asarray(x) if is_known(x) else process_allgather(x, tiled=True), weights)
    return model.architecture.changed(mtp_depth=0), unflatten_dict(lazily_merged(weights, model.lora))


def float_type(dtype: DTypeLike) -> str:
    with contextlib.suppress(TypeError):
        if (name := jnp.dtype(dtype).name) in FLOAT_TYPES:
            return name
    raise ValueError(f"dtype={dtype!r} is not supported; use one of {', '.join(FLOAT_TYPES)}.")


def from_torch(
    model: Any,
    config: Any = None,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    axis: str | tuple[str, ...] = SEQUENCE,
    tensor_axis: str | None = None,
    lora: dict[str, Any] | None = None,
    **execution: Any,
) -> LanguageModel:
    """Returns what `load` would give for a transformers model, or for a state dict with its `config`.

    `config` is a transformers config, or a dict of its keys. By default it is the model's own. The other arguments
    are those of `load`.
    """
    parallelism = _checked_parallelism(mesh, axis, tensor_axis, execution)
    is_state_dict = isinstance(model, Mapping)
    if not is_state_dict and not hasattr(model, "state_dict"):
        raise TypeError(f"from_torch got a {type(model).__name__}, but takes a transformers model or a state dict.")
    config = getattr(model, "config", None) if config is None else config
    if not isinstance(config, Mapping) and not hasattr(config, "to_json_string"):
        raise TypeError(f"config={config!r} does not describe the weights; pass the model's config, or a dict of it.")
    keys = dict(config) if isinstance(config, Mapping) else json.loads(config.to_json_string(use_diff=False))
    origin = "the state dict" if is_state_dict else type(model).__name__
    tensors = tensors_of(model if is_state_dict else model.state_dict(), origin)
    if any(".lora_" in name for name in tensors):
        raise ValueError(
            f"{origin} holds a PEFT adapter; {MERGE_IN_PEFT}, or call save_pretrained and give `load` that folder."
        )
    architecture = architecture_of(keys, origin)
    generation = getattr(model, "generation_config", None)
    stop_tokens = StopTokens(stop_tokens_of(keys, generation.to_dict() if generation else {}, architecture.vocab_size))
    stored = _Stored(architecture, partial(read_weights, architecture, tensors, origin=origin), stop_tokens, keys)
    return _build(stored, dtype, parallelism, lora)


def to_torch(model: LanguageModel, *, dtype: DTypeLike = "float32", as_state_dict: bool = False) -> Any:
    """Returns a transformers model on the CPU in evaluation mode, or its state dict, with weights in `dtype`."""
    torch = import_torch("to_torch")
    architecture, weights = _plain_model(model, "to_torch")
    dtype = float_type(dtype)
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
    built = family.from_pretrained(None, config=config, state_dict=state_dict, dtype=getattr(torch, dtype), **options)
    if stop_tokens := model.stops.readable():
        built.generation_config.eos_token_id = list(stop_tokens)
    return built
