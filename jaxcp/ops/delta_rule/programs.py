"""The four Mosaic programs of the delta rule. The package's docstring has the formulas.

`advance` passes the states along the chunks and makes the outputs, and `retreat` is its reverse. Both hold their
columns of the state in float32 registers. `invert` and `gradients` have a thread block for each chunk and head.

The products take bfloat16 and sum in float32. q and k enter them as they are, and the factors that bring those to unit
length are applied in float32.

Where tokens repeat, the terms of a product with the inverse nearly cancel, while their rounding errors are equal and
add up. So both sides of that product are `Split`, and so is the matrix that leads into it in the backward pass.

An update is beta times a *residual*, `v - S.T @ k`. The programs keep the residuals, and the N of `I + beta * N` in
place of the inverse. Beta's gradient is then one product of rows, and not a sum of terms that cancel.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout
from jaxcp.kernels.mosaic.basics import MATRIX, Ref, shared_matrices
from jaxcp.kernels.mosaic.products import Product, Wgmma
from jaxcp.ops.delta_rule.contract import CHUNK
from jaxcp.ops.delta_rule.tiles import (
    COLUMNS,
    Arrays,
    Gates,
    Inbox,
    Outbox,
    Place,
    Split,
    across,
    as_operand,
    indices,
    scaled,
    side_by_side,
    where,
    widened,
    with_tiles,
)

_STAGES = 3  # how many chunks a pass holds in shared memory
_products = Wgmma()


def invert(inputs: Arrays, results: Arrays, row: Array, head: Array, chunk: Array) -> None:
    """Inverts the diagonal's blocks of 2 tokens, and doubles their size until one is left.

    Keys of unit length keep every number here near 1 or below, so these products take float16 for its three more bits.
    """
    place = Place(row, head, heads=inputs.vectors.shape[2])
    scratch = place.buffers(results) | {name: _square(jnp.float16) for name in ("blocks", "corners")}

    @with_tiles(place, inputs, 1, scratch)
    def _(inbox: Inbox, scratch: dict[str, Ref]) -> None:
        inbox.fetch(0, chunk)
        tiles = inbox.arrived(0)
        gates = Gates.load(tiles.vectors)
        (k_dot_k,) = _products(Product.of_rows(tiles.k, tiles.k))
        overlaps = scaled(-gates.rows.key_factor, k_dot_k * gates.decay() * across(gates.columns.key_factor))

        # Two tokens first share a block of twice the size of the highest bit in which their indices differ.
        differing = lax.bitwise_xor(*indices())
        identity = (differing == 0).astype(jnp.float32)
        n = where(differing == 1, overlaps)
        for size in (2, 4, 8, 16, 32):
            links = where((differing >= size) & (differing < 2 * size), overlaps).astype(jnp.float16)
            earlier = as_operand(scratch["blocks"], identity + scaled(gates.rows.beta, n))
            (corners,) = _products(Product(links, earlier))
            later = (identity + n * across(gates.columns.beta)).astype(jnp.float16)
            (n,) = _products(Product(later, as_operand(scratch["corners"], corners), n))
        Outbox(place, results, scratch).send("inverse", chunk, *Split.of(n))


def advance(inputs: Arrays, results: Arrays, row: Array, head: Array, part: Array) -> None:
    """Without q it gives only the last state. The columns of the state beyond those of v get values of zero."""
    place = Place(row, head, inputs.vectors.shape[2], part)
    scratch = {"operands": _two_squares(), "residuals": _square(), "out": _square()}
    scratch["states"] = shared_matrices((inputs.k.shape[-1], COLUMNS), jnp.bfloat16)
    has_values = (part < inputs.v.shape[-1] // COLUMNS).astype(jnp.float32)

    def step(chunk: Array, tiles: Arrays, outbox: Outbox, state: Array) -> Array:
        gates = Gates.load(tiles.vectors)
        operands = outbox.buffers["operands"]  # each is read before the next is stored
        start = outbox.send("states", chunk, state)
        (recalled,) = _products(Product(tiles.k, start))
        recalled = scaled(gates.since_start * gates.rows.key_factor, recalled)
        residuals = _solved(Split.in_tile(tiles.inverse), gates, has_values * widened(tiles.v) - recalled, operands)
        written = as_operand(Split.in_tile(operands).high, scaled(gates.until_end * gates.rows.write, residuals))
        next_state = Product(_transposed(tiles.k), written, jnp.exp(gates.log_whole) * state)
        if tiles.q is None:
            return _products(next_state)[0]

        residuals = outbox.send("residuals", chunk, residuals)
        state, q_dot_k, read = _products(next_state, Product.of_rows(tiles.q, tiles.k), Product(tiles.q, start))
        mix = (q_dot_k * _weights(gates)).astype(jnp.bfloat16)
        (out,) = _products(Product(mix, residuals, scaled(gates.since_start, read)))
        outbox.send("out", chunk, scaled(gates.rows.read, out))
        return state

    _pass(place, inputs, results, scratch, step, is_reversed=False)


def retreat(inputs: Arrays, results: Arrays, row: Array, head: Array, part: Array) -> None:
    """Takes the gradient of the last state back to the first, and solves each chunk's transposed system on the way."""
    place = Place(row, head, inputs.vectors.shape[2], part)
    scratch = {"operands": _two_squares(), "derrors": _square()}
    scratch["dstates"] = shared_matrices((inputs.k.shape[-1], COLUMNS), jnp.bfloat16)

    def step(chunk: Array, tiles: Arrays, outbox: Outbox, dstate: Array) -> Array:
        gates = Gates.load(tiles.vectors)
        operands = outbox.buffers["operands"]
        dend = outbox.send("dstates", chunk, dstate)
        dwritten, k_dot_q = _products(Product(tiles.k, dend), Product.of_rows(tiles.k, tiles.q))
        mix = Split.of(k_dot_q * gates.decay(is_transposed=True) * across(gates.columns.read))
        correction = Product(mix.low, tiles.out)
        (dupdates,) = _products(Product(mix.high, tiles.out, scaled(gates.until_end, dwritten), rest=correction))

        transposed = Split._make(map(_transposed, Split.in_tile(tiles.inverse)))
        derrors = _solved(transposed, gates, scaled(gates.rows.key_factor, dupdates), operands)
        outbox.send("derrors", chunk, derrors)

        dread = scaled(gates.since_start * gates.rows.read, widened(tiles.out))
        drecalled = scaled(-gates.since_start * gates.rows.write, derrors)
        dread, drecalled = side_by_side(as_operand(operands, dread, drecalled), 2)
        by_keys = Product(_transposed(tiles.k), drecalled)
        return _products(Product(_transposed(tiles.q), dread, jnp.exp(gates.log_whole) * dstate, rest=by_keys))[0]

    _pass(place, inputs, results, scratch, step, is_reversed=True)


def _solved(n: Split, gates: Gates, matrix: Array, buffer: Ref) -> Array:
    """Returns `matrix + n @ (beta * matrix)`. The product of the two low parts is too small to count."""
    operand = Split.in_tile(as_operand(buffer, *Split.of(scaled(gates.rows.beta, matrix))))
    corrections = Product(n.high, operand.low, rest=Product(n.low, operand.high))
    return _products(Product(n.high, operand.high, matrix, rest=corrections))[0]


def _pass(
    place: Place,
    inputs: Arrays,
    results: Arrays,
    scratch: dict[str, Ref],
    step: Callable[[Array, Arrays, Outbox, Array], Array],
    is_reversed: bool,
) -> None:
    """Takes a state through `step` for each chunk, while the tiles of the next chunks arrive."""
    chunks = inputs.vectors.shape[1]

    def chunk_of(turn: Array | int) -> Array | int:
        return chunks - 1 - turn if is_reversed else turn

    @with_tiles(place, inputs, _STAGES, scratch)
    def _(inbox: Inbox, scratch: dict[str, Ref]) -> None:
        def take_turn(turn: Array, state: Array) -> Array:
            stage = lax.rem(turn, jnp.int32(_STAGES))
            state = step(jnp.int32(chunk_of(turn)), inbox.arrived(stage), Outbox(place, results, scratch), state)
            plgpu.commit_smem()  # the copy must not overtake the loads from this stage
            pl.when(turn + _STAGES < chunks)(lambda: inbox.fetch(stage, chunk_of(turn + _STAGES)))
            return state

        for turn in range(min(_STAGES, chunks)):
            inbox.fetch(turn, chunk_of(turn))
        # Under `check_vma`, JAX marks a loaded value as varying and a computed one as not, and a carry keeps its mark.
        first = jnp.float32(1) * load_in_layout(place.boundary(inputs.boundary), MATRIX)
        place.boundary(results.boundary)[...] = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), take_turn, first)


class GateGradients(NamedTuple):
    """Beta's gradient, and the gradients of the logarithms of a chunk's decays, summed for each token.

    No decay from a token to itself is among them. Its large terms would cancel, and drown those of strong decays. Each
    term is stored by itself, or the compiler would put off the whole sum, and spill the early terms' inputs.
    """

    beta: Ref
    since_start: Ref  # of the decay since the chunk's start, where the query reads the state
    recalled: Ref  # of that decay where the key reads the state
    to_token: Ref  # of the decays from earlier tokens to this one
    from_token: Ref  # of those from this token to later ones
    until_end: Ref
    whole: Ref  # their sum is that of the decay across the chunk


GATE_GRADIENTS = len(GateGradients._fields)


def gradients(inputs: Arrays, results: Arrays, row: Array, head: Array, chunk: Array) -> None:
    """Computes one head's dv, its terms of dq and dk, and its `GateGradients`."""
    place = Place(row, head, heads=inputs.vectors.shape[2])
    scratch = place.buffers(results._replace(vectors=None)) | {name: _square() for name in ("dq_dot_k", "dk_dot_k")}
    found = GateGradients._make(results.vectors.at[row, chunk, head, index] for index in range(GATE_GRADIENTS))

    @with_tiles(place, inputs, 1, scratch)
    def _(inbox: Inbox, scratch: dict[str, Ref]) -> None:
        inbox.fetch(0, chunk)
        tiles = inbox.arrived(0)
        outbox = Outbox(place, results._replace(vectors=None), scratch)
        squares = scratch["dq_dot_k"], scratch["dk_dot_k"]
        _square_gradients(tiles, found, *squares)

        tiles = inbox.again(use=0)
        products = (_row_products(tiles.states.at[part], widened(tiles.dstates.at[part])) for part in _parts(tiles.k))
        found.whole[...] = jnp.exp(Gates.load(tiles.vectors).log_whole) * reduce(jnp.add, products)
        outbox.send("v", chunk, _value_gradient(tiles, found))
        outbox.send("q", chunk, *_query_gradient(tiles, found, squares[0]))
        outbox.send("k", chunk, *_key_gradient(inbox, found, *squares))


def _square_gradients(tiles: Arrays, found: GateGradients, dq_dot_k: Ref, dk_dot_k: Ref) -> None:
    """Stores the gradients of `Q @ K.T` and `K @ K.T`, and the gates' terms that come through those."""
    gates = Gates.load(tiles.vectors)
    is_earlier = lax.gt(*indices())

    dmix, q_dot_k = _products(Product.of_rows(tiles.out, tiles.residuals), Product.of_rows(tiles.q, tiles.k))
    by_queries = scaled(gates.rows.read, dmix * _weights(gates))
    dlog_decays = where(is_earlier, by_queries * q_dot_k)
    as_operand(dq_dot_k, by_queries)

    dlower, k_dot_k = _products(Product.of_rows(tiles.derrors, tiles.residuals), Product.of_rows(tiles.k, tiles.k))
    by_keys = scaled(-gates.rows.write, where(is_earlier, dlower * _weights(gates)))
    as_operand(dk_dot_k, by_keys)
    dlog_decays += by_keys * k_dot_k
    found.to_token[...] = dlog_decays.sum(1)
    found.from_token[...] = dlog_decays.sum(0)


def _value_gradient(tiles: Arrays, found: GateGradients) -> Array:
    derrors = widened(tiles.derrors)
    found.beta[...] = _row_products(tiles.residuals, derrors)
    return scaled(Gates.load(tiles.vectors).rows.beta, derrors)


def _query_gradient(tiles: Arrays, found: GateGradients, dq_dot_k: Ref) -> list[Array]:
    gates = Gates.load(tiles.vectors)
    (reading,) = _products(Product.of_rows(tiles.out, tiles.states))
    reading = scaled(gates.since_start * gates.rows.read, reading)
    found.since_start[...] = _row_products(tiles.q, reading)
    return _across_the_length(tiles.q, gates.rows.query_factor, _products(Product(dq_dot_k, tiles.k, reading)))


def _key_gradient(inbox: Inbox, found: GateGradients, dq_dot_k: Ref, dk_dot_k: Ref) -> list[Array]:
    """It makes some columns at a time, since two products of the whole width would spill registers."""
    tiles = inbox.again(use=1)
    gates = Gates.load(tiles.vectors)
    recalled = until_end = jnp.zeros_like(gates.rows.beta)
    dk = []
    for index, part in enumerate(_parts(tiles.k)):
        tiles = inbox.again(use=1 + index)
        k = tiles.k.at[:, part]
        recalling, writing = _products(
            Product.of_rows(tiles.derrors, tiles.states.at[part]),
            Product.of_rows(tiles.residuals, tiles.dstates.at[part]),
        )
        recalling = scaled(-gates.since_start * gates.rows.write, recalling)
        writing = scaled(gates.until_end * gates.rows.write, writing)
        recalled += _row_products(k, recalling)
        until_end += _row_products(k, writing)

        total = recalling + writing
        for square, tile in [(_transposed(dq_dot_k), tiles.q.at[:, part]), (dk_dot_k, k), (_transposed(dk_dot_k), k)]:
            (total,) = _products(Product(square, tile, total))
        dk.append(total)
    found.recalled[...] = recalled
    found.until_end[...] = until_end
    return _across_the_length(tiles.k, gates.rows.key_factor, dk)


def _parts(k: Ref) -> list[Any]:
    """Cuts the keys' dim into slices of `COLUMNS`."""
    return [pl.ds(start, COLUMNS) for start in range(0, k.shape[1], COLUMNS)]


def _weights(gates: Gates) -> Array:
    """Returns how much of each column's key and residual the state holds at each row's token."""
    return gates.decay() * across(gates.columns.write)


def _row_products(tile: Ref, matrix: Array) -> Array:
    return (widened(tile) * matrix).sum(1)


def _across_the_length(tile: Ref, factors: Array, gradient: list[Array]) -> list[Array]:
    """Removes from each row's gradient what would change only the row's length. The list holds groups of columns."""
    pairs = list(zip(side_by_side(tile, len(gradient)), gradient, strict=True))
    along = factors * factors * reduce(jnp.add, (_row_products(x, dx) for x, dx in pairs))
    return [dx - scaled(along, widened(x)) for x, dx in pairs]


def _transposed(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def _square(dtype: type = jnp.bfloat16) -> Ref:
    return shared_matrices((CHUNK, CHUNK), dtype)


def _two_squares() -> Ref:
    return shared_matrices((CHUNK, 2 * CHUNK), jnp.bfloat16)
