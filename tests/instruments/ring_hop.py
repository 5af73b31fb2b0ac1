"""Reads, from a ring compiled for H100s, the memory that one hop writes outside the kernels."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxcp import ring_attention
from jaxcp.tools.absent import compile_for
from tests.instruments.absent import absent_mesh

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(")
_KERNEL = re.compile(r'custom_call_target="[^"]*(mosaic_gpu|triton)')
_LOOP = re.compile(r"body=(%[\w.-]+)")
_EXCHANGE = re.compile(r" collective-permute(?:-start)?\(")
_WRITES_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency"}


class Write(NamedTuple):
    hop: str  # "forward" or "backward"
    operation: str
    shape: str
    mib: float  # for each hop


def compiled_ring(implementation: str = "auto") -> str:
    mesh = absent_mesh("h100", 8)
    attend = partial(ring_attention, mesh=mesh, is_causal=True, implementation=implementation)

    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, target: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(out - target)

    split = jax.NamedSharding(mesh, jax.P(None, "sequence"))
    shapes = (jax.ShapeDtypeStruct((1, 131_072, heads, 128), "bfloat16", sharding=split) for heads in (32, 8, 8, 32))
    return compile_for(mesh, both_passes, *shapes).as_text()


def writes_in(hlo: str) -> list[Write]:
    """Reads a compiled program that has one forward and one backward loop of collective permutes."""
    computations = {text.split()[0]: text for text in hlo.split("\n\n") if text.startswith("%")}
    loops = [body for body in _LOOP.findall(hlo) if " collective-permute" in computations[body]]
    loops = [body for body in loops if not set(_LOOP.findall(computations[body])) & set(loops)]  # the innermost
    hops = ["backward" if "transpose(jvp" in computations[body] else "forward" for body in loops]
    if sorted(hops) != ["backward", "forward"]:
        raise ValueError(f"the program's ring loops are {hops}, but must be one forward and one backward loop.")
    return [
        Write(hop, operation, shape, _bytes(shape) / 2**20 / len(_EXCHANGE.findall(computations[body])))
        for hop, body in zip(hops, loops, strict=True)
        for operation, shape in _outputs(body, computations)
    ]


def _outputs(computation: str, computations: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name and shape of each output. All branches of a conditional count, and an inner loop counts once."""
    for line in computations[computation].splitlines():
        if not (found := _INSTRUCTION.match(line)):
            continue
        name, shape, opcode = found.groups()
        called = [each for each in re.findall(r"%[\w.-]+", line[found.end() :]) if each in computations]
        # XLA wraps a kernel that reads a slice in a fusion, where the slice is only an offset.
        is_kernel = any(_KERNEL.search(text) for text in [line, *(computations[each] for each in called)])
        if opcode in ("call", "conditional", "while"):
            for each in called:
                yield from _outputs(each, computations)
        elif not (is_kernel or opcode in _WRITES_NOTHING or re.search("^collective-permute|-start$", opcode)):
            yield name, re.sub(r"\{.*?\}|/\*.*?\*/", "", shape)


def _bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8 for bits, sizes in arrays)
