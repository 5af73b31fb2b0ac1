"""Parameters with their logical axes, and the simplest modules: linear layers, embeddings, norms and the MLP.

Each weight names its axes by what they mean, and `parallel.sharding` maps those names to the mesh. So no model knows
the mesh, and no list of modules' names decides how a weight is split.

    "embed"     the axis of a matrix that tensor parallelism leaves whole, usually the model's width
    "features"  heads, or an MLP's intermediate size
    "vocab"     the rows of the token embedding and of the head
    "experts"   the experts of an MoE layer
    "layers"    the layers that a `LayerStack` has stacked
    "rank"      the inner axis of a LoRA adapter
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcp._shapes import Float
from jaxcp.models.context import Context, Hidden
from jaxcp.ops.activations import Activation, activated
from jaxcp.ops.grouped_matmul import Groups
from jaxcp.ops.linear import PRODUCT, project
from jaxcp.ops.linear_fp8 import project_in_fp8

Axes = tuple[str | None, ...]
AnyModule = TypeVar("AnyModule", bound=nnx.Module)

# The kernels of Megatron-LM's column-parallel and row-parallel layers (Shoeybi et al. 2019, arXiv 1909.08053), and a
# kernel that every device of a tensor group uses whole.
COLUMN: Axes = "embed", "features"
ROW: Axes = "features", "embed"
REPLICATED: Axes = "embed", None

# Like a fused kernel, a function with this decorator keeps only its inputs for the backward pass.
fused = partial(jax.checkpoint, prevent_cse=False)


@dataclass(frozen=True)
class ParamSpec:
    """What a layout needs to know about one weight. Every variable of a model has one, as its `spec`."""

    axes: Axes
    needs_float32: bool = True  # if not, it is rounded to the activations' type before use, and may be sent so
    # True for a row-parallel bias, which every device of a tensor group adds before their results are summed.
    in_partial_sum: bool = False

    @property
    def is_matrix(self) -> bool:
        return "embed" in self.axes or "rank" in self.axes

    def of_rank(self, rank: int) -> "ParamSpec":
        """A `LayerStack` puts an axis in front of those that the weight was made with."""
        return replace(self, axes=("layers",) * (rank - len(self.axes)) + self.axes)


def param(value: Array, *axes: str | None, **properties: bool) -> nnx.Param:
    return nnx.Param(value, spec=ParamSpec(axes, **properties))


class Buffer(nnx.Variable):
    """A value that is stored with the weights, but that gradients do not change."""

    @classmethod
    def of(cls, value: Array) -> "Buffer":
        return cls(value, spec=ParamSpec((None,) * value.ndim))

    def read(self) -> Array:
        return lax.stop_gradient(self[...])


class Init:
    """Makes fresh float32 weights. Each takes the next random key, so the order of the calls decides their values."""

    def __init__(self, key: Array, std: float) -> None:
        self.next_key = nnx.Rngs(params=key).params
        self._normal = nnx.initializers.normal(std)

    def normal(self, *shape: int) -> Array:
        return self._normal(self.next_key(), shape, jnp.float32)

    def linear(self, axes: Axes, *shape: int, bias: bool = False, takes_fp8: bool = True) -> "Linear":
        """`shape` is `(inputs, outputs)`, or `(experts, inputs, outputs)`. Routed experts never take FP8."""
        return Linear(self.normal(*shape), axes, bias, takes_fp8 and len(shape) == 2)


class Linear(nnx.Module):
    """`x @ kernel + bias`, plus a low-rank term if it has a LoRA adapter. The products are in the type of `x`.

    If it `takes_fp8`, then `with_fp8` gives the kernel's products operands of 8 bits. Those of an adapter keep theirs.
    """

    lora_scale: float | None = None
    lora_scales: Buffer | None = None  # a further factor for each rank, where stacked layers differ in scale or rank
    lora_lender: str | None = None  # the layer beside this one whose `lora_a` it uses, if it has none of its own
    is_in_fp8: bool = False
    column_axes: tuple[str, ...] = ()  # in decoding, the mesh axes over which the kernel's columns stay split

    def __init__(
        self, kernel: Float[Array, "*experts inputs outputs"], axes: Axes, has_bias: bool, takes_fp8: bool
    ) -> None:
        self.takes_fp8 = takes_fp8
        experts = ("experts",) * (kernel.ndim - 2)
        outputs = "features" if axes == COLUMN else None
        self.kernel = param(kernel, *experts, *axes, needs_float32=False)
        zeros = jnp.zeros_like(kernel[..., 0, :])
        self.bias = param(zeros, *experts, outputs, in_partial_sum=axes == ROW) if has_bias else None

    def __call__(
        self, x: Float[Array, "*tokens inputs"], groups: Groups | None = None, bias_factor: Array | None = None
    ) -> Float[Array, "*tokens outputs"]:
        """With `groups`, the layer holds the weights of all experts, and each row of `x` takes those of its own."""

        def times(x: Array, matrix: Array) -> Array:
            return checkpoint_name((groups.matmul if groups else project)(x, matrix.astype(x.dtype)), PRODUCT)

        kernel = self.kernel[...]
        y = project_in_fp8(x, kernel.astype(x.dtype)) if self.is_in_fp8 else times(x, kernel)
        if self.column_axes:
            y = lax.all_gather(y, self.column_axes, axis=y.ndim - 1, tiled=True)
        if self.lora_scale:
            inner = times(x, self.lora_a[...]) * self.lora_scale
            if self.lora_scales is not None:
                scales = self.lora_scales.read()
                inner *= (groups.rows_of(scales) if groups else scales).astype(x.dtype)
            y += times(inner, self.lora_b[...])
            y = checkpoint_name(y, PRODUCT)  # a policy then keeps the sum, and not both of its terms
        if self.bias is None:
            return y
        bias = groups.rows_of(self.bias[...]) if groups else self.bias[...]
        return y + (bias if bias_factor is None else bias * bias_factor).astype(x.dtype)

    def matrix(self) -> Array:
        """Returns the kernel with its adapter merged into it."""
        kernel = self.kernel[...]
        if not self.lora_scale:
            return kernel
        a = self.lora_a[...] if self.lora_scales is None else self.lora_a[...] * self.lora_scales.read()
        return kernel + self.lora_scale * (a @ self.lora_b[...])

    def add_adapter(self, key: Array, rank: int, scale: float) -> None:
        """`lora_a` is drawn as in PEFT, which takes PyTorch's rule for a linear layer."""
        *stacked, inputs, outputs = self.kernel.shape
        *experts, in_axis, out_axis = self.kernel.spec.axes
        a = jax.random.uniform(key, (*stacked, inputs, rank), jnp.float32, -(inputs**-0.5), inputs**-0.5)
        self.lora_a = param(a, *experts, in_axis, "rank")
        self.lora_b = param(jnp.zeros((*stacked, rank, outputs), jnp.float32), *experts, "rank", out_axis)
        self.lora_scale = scale

    def add_continued_adapter(self, key: Array, rank: int, lender: str | None) -> None:
        """Makes room for an adapter whose scales are read with its weights."""
        self.add_adapter(key, rank, 1.0)
        experts = self.kernel.spec.axes[:-2]
        scales = jnp.ones(self.lora_b.shape[:-1], jnp.float32)
        self.lora_scales = nnx.data(Buffer(scales, spec=ParamSpec((*experts, None))))
        self.lora_lender = lender
        if lender:
            del self.lora_a


def with_fp8(module: AnyModule) -> AnyModule:
    """Returns a copy of the module whose linear layers compute in FP8, where they take it."""
    module = nnx.clone(module)
    for _, each in nnx.iter_modules(module):
        if isinstance(each, Linear):
            each.is_in_fp8 = each.takes_fp8
    return module


class Embedding(nnx.Module):
    """A table with a row for each token id or position. `Context.look_up` reads it."""

    def __init__(self, init: Init, rows: int, width: int, row_axis: str | None = "vocab") -> None:
        self.embedding = param(init.normal(rows, width), row_axis, "embed", needs_float32=row_axis != "vocab")


def look_up(table: Array, ids: Array, context: Context, rows: int, padding_id: int | None, dtype: Any) -> Array:
    """Returns rows that are rounded to `dtype`, as they would be if the table had been sent in that type.

    They are rounded after the look-up, so that the gradients of a frequent token add up in the table's float32. As in
    PyTorch, the row of `padding_id` gets no gradient from it.
    """
    found = context.look_up(table, ids, rows).astype(dtype).astype(jnp.float32)
    if padding_id is None:
        return found
    return jnp.where(ids[..., None] == padding_id % rows, lax.stop_gradient(found), found)


@partial(fused, static_argnums=1)
def rms_normalised(x: Array, epsilon: float) -> Array:
    """RMSNorm with no weight."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)


class Norm(nnx.Module):
    """RMSNorm: `x / rms(x) * (offset + scale)`, in float32. LayerNorm also centres `x` first, and adds a shift."""

    def __init__(self, width: int, epsilon: float, offset: int = 0, is_layer_norm: bool = False) -> None:
        self.epsilon = epsilon
        self.offset = offset
        self.scale = param(jnp.full(width, 1 - offset, jnp.float32), None)
        self.shift = param(jnp.zeros(width, jnp.float32), None) if is_layer_norm else None

    def __call__(self, x: Array) -> Array:
        @fused
        def normalise(x: Array, scale: Array, shift: Array | None) -> Array:
            wide = x.astype(jnp.float32)
            wide = wide if shift is None else wide - wide.mean(-1, keepdims=True)
            scaled = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon) * scale
            return (scaled if shift is None else scaled + shift).astype(x.dtype)

        return normalise(x, self.offset + self.scale[...], None if self.shift is None else self.shift[...])


class Mlp(nnx.Module):
    """`down(activation(gate(x)) * up(x))` (Shazeer 2020, arXiv 2002.05202), or `down(activation(up(x)))` with no gate.

    With `experts`, it holds the weights of that many MLPs, stacked along a first axis.
    """

    def __init__(
        self,
        init: Init,
        width: int,
        size: int,
        activation: Activation,
        *experts: int,
        gate: bool = True,
        bias: bool = False,
    ) -> None:
        self.activation = activation
        self.gate_proj = init.linear(COLUMN, *experts, width, size, bias=bias) if gate else None
        self.up_proj = init.linear(COLUMN, *experts, width, size, bias=bias)
        self.down_proj = init.linear(ROW, *experts, size, width, bias=bias)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Any]:
        """The second result is None, where an MoE block returns its router's statistics."""
        return context.in_tiles(self.apply, x), None

    def apply(self, x: Hidden) -> Hidden:
        activate = partial(activated, self.activation, after_fp8=self.up_proj.is_in_fp8)
        if self.gate_proj is None:
            return self.down_proj(activate(self.up_proj(x)))
        return self.down_proj(activate(self.gate_proj(x), self.up_proj(x)))
