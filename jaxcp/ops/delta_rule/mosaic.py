"""The delta rule's kernel for Hopper, in the Mosaic GPU lowering of Pallas. This module launches its `programs`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._arrays import vary_together
from jaxcp._compat import mosaic_call
from jaxcp.kernels.cards import HOPPER, Device, nvidia_capability
from jaxcp.kernels.mosaic.basics import interpreter_if
from jaxcp.kernels.operation import Backend
from jaxcp.ops.delta_rule import programs
from jaxcp.ops.delta_rule.contract import CHUNK, DeltaCall, Forward, Tokens
from jaxcp.ops.delta_rule.tiles import COLUMNS, Arrays, Vectors

_DIMS = 64, 128  # with wider heads, a chunk's states do not fit the shared memory
_shape = jax.ShapeDtypeStruct


@dataclass(frozen=True)
class MosaicKernel:
    """It keeps each chunk's first state and each token's residual for the backward pass, in bfloat16."""

    name: ClassVar[str] = "mosaic"
    interpret: bool = False

    def padded_length(self, length: int) -> int:
        return length + -length % CHUNK

    @partial(jax.jit, static_argnums=0)
    def inverse(self, tokens: Tokens) -> Array:
        inputs = Arrays(k=tokens.k, vectors=_vectors(tokens))
        results = Arrays(inverse=_by_chunk(tokens, CHUNK, 2 * CHUNK))
        return self._launch(programs.invert, _for_each_chunk(tokens), inputs, results).inverse

    @partial(jax.jit, static_argnums=0)
    def transition(self, tokens: Tokens, inverse: Array) -> Array:
        first = tokens.empty_transition()
        inputs = Arrays(k=tokens.k, v=tokens.v, inverse=inverse, vectors=_vectors(tokens), boundary=first)
        return self._pass(programs.advance, inputs, Arrays()).boundary

    @partial(jax.jit, static_argnums=(0, 4))
    def forward(self, tokens: Tokens, inverse: Array, first: Array, keeps: bool) -> Forward:
        inputs = Arrays(q=tokens.q, k=tokens.k, v=tokens.v, inverse=inverse, vectors=_vectors(tokens), boundary=first)
        results = Arrays(out=_like(tokens.v))
        if keeps:
            results = results._replace(states=_by_chunk(tokens, *first.shape[2:]), residuals=_like(tokens.v))
        found = self._pass(programs.advance, inputs, results)
        return Forward(found.out, found.boundary, (found.states, found.residuals) if keeps else ())

    @partial(jax.jit, static_argnums=0)
    def first_gradient(self, tokens: Tokens, inverse: Array, dout: Array, dlast: Array) -> Array:
        inputs = Arrays(q=tokens.q, k=tokens.k, out=dout, inverse=inverse, vectors=_vectors(tokens), boundary=dlast)
        return self._pass(programs.retreat, inputs, Arrays()).boundary

    @partial(jax.jit, static_argnums=0)
    def backward(self, tokens: Tokens, inverse: Array, kept: tuple[Array, ...], dout: Array, dlast: Array) -> Tokens:
        states, residuals = kept
        shared = Arrays(q=tokens.q, k=tokens.k, out=dout, vectors=_vectors(tokens))
        results = Arrays(dstates=_like(states), derrors=_like(residuals))
        passed = self._pass(programs.retreat, shared._replace(inverse=inverse, boundary=dlast), results)

        inputs = shared._replace(states=states, residuals=residuals, dstates=passed.dstates, derrors=passed.derrors)
        per_head = _shape((*tokens.v.shape[:3], tokens.k.shape[-1]), tokens.k.dtype)
        dgates = _by_chunk(tokens, programs.GATE_GRADIENTS, CHUNK, dtype="float32")
        results = Arrays(q=per_head, k=per_head, v=_like(tokens.v), vectors=dgates)
        found = self._launch(programs.gradients, _for_each_chunk(tokens), inputs, results)

        dq, dk = (_sum_of_groups(x, tokens.k.shape[2]) for x in (found.q, found.k))
        dbeta, dlog_decay = _gate_gradients(found.vectors, tokens.beta)
        return replace(tokens, q=dq, k=dk, v=found.v, log_decay=dlog_decay, beta=dbeta)

    def _pass(self, program: Callable[..., None], inputs: Arrays, results: Arrays) -> Arrays:
        """Each thread block takes some columns of one head's state through all the chunks."""
        rows, heads, _, columns = inputs.boundary.shape
        results = results._replace(boundary=_like(inputs.boundary))
        return self._launch(program, (rows, columns // COLUMNS, heads), inputs, results)

    def _launch(self, program: Callable[..., None], grid: tuple[int, ...], inputs: Arrays, results: Arrays) -> Arrays:
        """The heads vary fastest, so that those of a group find their q and k in the L2 cache.

        They share an axis with the parts, because only a grid's last axis may be longer than 65,535.
        """
        rows, parts, heads = grid

        def body(inputs: Arrays, results: Arrays) -> None:
            block = lax.axis_index("block")
            head = lax.rem(block, jnp.int32(heads))
            program(inputs, results, lax.axis_index("row"), head, lax.div(block, jnp.int32(heads)))

        found = mosaic_call(
            body,
            inputs,
            results,
            mesh=plgpu.Mesh(
                grid=(rows, parts * heads),
                grid_names=("row", "block"),
                kernel_name=f"jaxcp_delta_{program.__name__}",
            ),
            compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=interpreter_if(self.interpret),
        )
        return vary_together((found, inputs.k))[0]


def _obstacle(device: Device, call: DeltaCall) -> str | None:
    if nvidia_capability(device) != HOPPER:
        return f"needs a Hopper GPU, such as an H100, not {device.device_kind}"
    if call.dtype != "bfloat16":
        return f"needs bfloat16, not {call.dtype}"
    if call.dim not in _DIMS or call.value_dim not in _DIMS:
        return f"needs head dims of 64 or 128, not {call.dim} and {call.value_dim}"
    return None if call.normalize else "needs normalize=True"


BACKENDS = {"mosaic": Backend(_obstacle, make=lambda *_: MosaicKernel())}


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return _shape(x.shape, x.dtype)


def _by_chunk(tokens: Tokens, *shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    rows, length, heads, _ = tokens.v.shape
    return _shape((rows, length // CHUNK, heads, *shape), dtype)


def _for_each_chunk(tokens: Tokens) -> tuple[int, ...]:
    return _by_chunk(tokens).shape


def _vectors(tokens: Tokens) -> Array:
    """Returns the `Vectors` as `[rows, chunks, heads, vectors, tokens]`."""
    group = tokens.v.shape[2] // tokens.k.shape[2]
    query_factor, key_factor = (_in_chunks(tokens.factor(x).repeat(group, axis=2)) for x in (tokens.q, tokens.k))
    beta = _in_chunks(tokens.beta)
    vectors = Vectors(
        log_since=_sums(_in_chunks(tokens.log_decay), jnp.tri(CHUNK, dtype=bool)),
        beta=beta,
        key_factor=key_factor,
        query_factor=query_factor,
        read=tokens.scale * query_factor,
        write=beta * key_factor,
    )
    return jnp.stack(vectors, axis=3)


def _in_chunks(x: Array) -> Array:
    """Turns `[rows, seq, heads]` into `[rows, chunks, heads, tokens]`."""
    return x.reshape(len(x), -1, CHUNK, x.shape[2]).mT


def _sums(x: Array, included: Array) -> Array:
    """Gives each token of a chunk the sum over those that its row of `included` marks."""
    return jnp.where(included, x[..., None, :], 0).sum(-1)


def _gate_gradients(terms: Array, beta: Array) -> tuple[Array, Array]:
    """Returns the gradients of beta and of the log decay. A token's log decay is part of every decay that spans it."""
    found = programs.GateGradients(*jnp.unstack(terms, axis=3))
    ending_here = found.since_start + found.recalled + found.to_token
    from_here_on = jnp.tri(CHUNK, dtype=bool).T
    dlog_decay = _sums(ending_here - found.from_token, from_here_on) + _sums(found.until_end, ~from_here_on)
    dlog_decay += found.whole.sum(-1, keepdims=True)
    return found.beta.mT.reshape(beta.shape), dlog_decay.mT.reshape(beta.shape)


def _sum_of_groups(x: Array, key_heads: int) -> Array:
    """As a sum of slices, XLA fuses it into whatever reads it."""
    members = jnp.unstack(x.reshape(*x.shape[:2], key_heads, -1, x.shape[-1]), axis=3)
    return reduce(jnp.add, (member.astype(jnp.float32) for member in members)).astype(x.dtype)
