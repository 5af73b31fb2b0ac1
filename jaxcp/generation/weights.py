"""The copy of a model's weights that decoding reads.

A step reads every weight for a few tokens, so it must neither gather, convert nor slice any. The copy is therefore in
the activations' type, has separate arrays for each layer, and stays split while it is used: the devices of the sequence
axes each multiply by some of a kernel's columns, run some of the experts, and hold some of the vocabulary.

Adapters are not merged, because in bfloat16 a small update would be rounded away.
"""

from functools import lru_cache, partial

import jax
from flax import nnx
from jax import Array, NamedSharding, P, lax

from jaxcp.generation.layout import GenerationLayout
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers.basic import Linear, ParamSpec
from jaxcp.parallel.sharding import MeshAxes, weight_spec


def _unrolled(layout: GenerationLayout, weights: Weights) -> Decoder:
    model = layout.model.with_weights(weights)
    model.layers.unroll()
    return model


@lru_cache(maxsize=16)
def decoding_model(layout: GenerationLayout) -> Decoder:
    """Returns the unrolled model, whose weights are shapes with their types and shardings in decoding."""
    return placed_for_decoding(layout, jax.eval_shape(partial(_unrolled, layout), layout.model.weights()))


def placed_for_decoding(layout: GenerationLayout, model: Decoder) -> Decoder:
    """Gives the shapes of the model's weights their types and shardings in decoding. Its layers may be stacked."""
    shapes = jax.tree.map(partial(_placed, layout), model.weights(), model.param_specs())
    model = model.with_weights(shapes)
    for _, linear in nnx.iter_modules(model):
        # Those that take FP8 are the large layers whose kernel is only ever multiplied by.
        if isinstance(linear, Linear) and linear.takes_fp8 and layout.devices > 1:
            kernel = linear.kernel.get_value()
            if kernel.sharding.shard_shape(kernel.shape)[-1] % layout.devices == 0:
                linear.kernel.set_value(_split_further(kernel, -1, layout))
                linear.column_axes = layout.axes.sequence
    return model


def _placed(layout: GenerationLayout, x: jax.ShapeDtypeStruct, spec: ParamSpec) -> jax.ShapeDtypeStruct:
    """A vocabulary is split over the tensor and the sequence axes, or else over neither."""
    first = spec.axes.count("layers")
    is_whole = "vocab" in spec.axes and x.shape[first] % (layout.tensor * layout.devices)
    axes = MeshAxes(data=(), pipeline=(), fsdp=(), tensor=() if is_whole else layout.axes.tensor, sequence=())
    sharding = NamedSharding(layout.mesh, weight_spec(spec, x.shape, layout.mesh, axes=axes))
    x = jax.ShapeDtypeStruct(x.shape, "float32" if spec.needs_float32 else layout.dtype, sharding=sharding)
    is_split = spec.axes[first] in ("vocab", "experts") and not is_whole and x.shape[first] % layout.devices == 0
    return _split_further(x, first, layout) if is_split else x


def _split_further(x: jax.ShapeDtypeStruct, dim: int, layout: GenerationLayout) -> jax.ShapeDtypeStruct:
    entries = list(x.sharding.spec)
    entries[dim] = (*jax.tree.leaves(entries[dim]), *layout.axes.sequence)
    return x.update(sharding=NamedSharding(layout.mesh, P(*entries)))


def _halfway(layout: GenerationLayout, x: jax.ShapeDtypeStruct, spec: ParamSpec) -> NamedSharding:
    """Returns a weight's sharding in decoding, but with the FSDP axes still where they are in storage.

    If XLA must gather over those and move the sequence axes in one step, it makes the whole weight on each device.
    """
    if not set(layout.axes.sequence) & set(jax.tree.leaves(list(x.sharding.spec))):
        return x.sharding
    stored = weight_spec(spec, x.shape, layout.mesh, axes=layout.axes, expert=layout.parallelism.execution.expert)
    kept = ([axis for axis in jax.tree.leaves(entry) if axis in layout.axes.fsdp] for entry in stored)
    entries = ((*jax.tree.leaves(entry), *fsdp) for entry, fsdp in zip(x.sharding.spec, kept, strict=True))
    return NamedSharding(layout.mesh, P(*entries))


@partial(jax.jit, static_argnums=0)
def decoding_weights(layout: GenerationLayout, weights: Weights) -> Weights:
    """Turns the stored weights into those of `decoding_model`."""
    model = decoding_model(layout)

    def converted(x: Array, shape: jax.ShapeDtypeStruct, spec: ParamSpec) -> Array:
        x = x / layout.tensor if spec.in_partial_sum else x
        x = lax.with_sharding_constraint(x.astype(shape.dtype), _halfway(layout, shape, spec))
        return lax.with_sharding_constraint(x, shape.sharding)

    return jax.tree.map(converted, _unrolled(layout, weights).weights(), model.weights(), model.param_specs())
