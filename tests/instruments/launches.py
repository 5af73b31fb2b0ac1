"""Lists what a program that XLA has compiled for a GPU launches, with the FLOPs and the bytes of each operation.

An operation's bytes are those of its operands and its results. An operand that it only slices or gathers from counts
with that part, and an array that it updates in place counts with the update. Caches are not modelled.

A loop's body counts once for each turn, but only once if the number of turns is data. A conditional counts with the
branch that moves the most bytes.
"""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Kind = Literal["product", "kernel", "other"]  # XLA's matrix products, kernels written by hand, and all the rest

_HEADING = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency", "after-all"}
_FREE |= {"partition-id", "replica-id"}
_SLICING = "slice", "dynamic-slice", "gather"
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


class Shape(NamedTuple):
    dtype: str  # as XLA spells it, such as "bf16"
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


class Launch(NamedTuple):
    """One operation of the program. Its FLOPs and bytes are those of one run."""

    name: str
    opcode: str
    kind: Kind
    runs: int
    bytes: int
    flops: int  # of a product, and otherwise 0
    operands: tuple[Shape, ...]  # of the product or the kernel itself, if a fusion wraps it
    results: tuple[Shape, ...]
    source: str  # the JAX operation that it came from, after the names of the functions around it
    is_in_open_loop: bool  # whether it is in a loop whose number of turns is data, so that `runs` may be too low

    @property
    def kernel_name(self) -> str:
        """For one of jaxcp's kernels, its name without the prefix, such as "forward"."""
        names = re.findall(r"jaxcp_(\w+)", self.source) if self.kind == "kernel" else []
        return names[-1] if names else ""


class _Instruction(NamedTuple):
    name: str
    opcode: str
    results: tuple[Shape, ...]
    operands: tuple[str, ...]
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def target(self) -> str:
        return self.attribute(r'custom_call_target="(.*?)"') if self.opcode == "custom-call" else ""

    @property
    def kind(self) -> Kind:
        if self.opcode == "dot" or self.target.startswith("__cublas"):
            return "product"
        return "kernel" if re.search("mosaic_gpu|triton|cudnn", self.target) else "other"


class _Computation(NamedTuple):
    instructions: dict[str, _Instruction]
    root: str

    def shapes_of(self, operand: str) -> tuple[Shape, ...]:
        """Some versions of XLA write an element of a tuple as `name#index`."""
        name, _, index = operand.partition("#")
        results = self.instructions[name].results
        return (results[int(index)],) if index else results

    def bytes_of(self, operand: str) -> int:
        return sum(shape.bytes for shape in self.shapes_of(operand))

    def operand_shapes(self, instruction: _Instruction) -> tuple[Shape, ...]:
        return tuple(shape for operand in instruction.operands for shape in self.shapes_of(operand))


def launches(program: str) -> list[Launch]:
    """Reads `compiled.as_text()`."""
    computations = _parse(program)

    def visit(computation: _Computation, runs: int, is_in_open_loop: bool) -> Iterator[Launch]:
        for each in computation.instructions.values():
            if each.opcode == "while":
                turns = each.attribute(r'"known_trip_count":\{"n":"(\d+)"')
                body = computations[each.attribute(r"body=%?([\w.-]+)")]
                yield from visit(body, runs * int(turns or 1), is_in_open_loop or not turns)
            elif each.opcode in ("call", "async"):
                yield from visit(computations[each.attribute(r"(?:to_apply|calls)=%?([\w.-]+)")], runs, is_in_open_loop)
            elif each.opcode == "conditional":
                branches = [list(visit(computations[name], runs, is_in_open_loop)) for name in _branches(each)]
                yield from max(branches, key=lambda branch: sum(launch.runs * launch.bytes for launch in branch))
            elif each.opcode not in _FREE and each.target != "AllocateBuffer":
                yield _launch(each, computation, computations, runs, is_in_open_loop)

    return list(visit(computations["ENTRY"], 1, False))


def _parse(program: str) -> dict[str, _Computation]:
    """An asynchronous pair, such as `copy-start` and `copy-done`, becomes one plain instruction and one free one."""
    computations = {}
    name = root = ""
    instructions: dict[str, _Instruction] = {}
    for line in program.splitlines():
        if heading := _HEADING.match(line):
            name = "ENTRY" if heading[1] else heading[2]
            instructions = {}
        elif name and line.startswith("}"):
            computations[name] = _Computation(instructions, root)
            name = ""
        elif name and (found := _INSTRUCTION.match(line)):
            operands = tuple(re.findall(r"%([\w.#-]+)", found[5]))
            each = _Instruction(found[2], found[4].removesuffix("-start"), _shapes(found[3]), operands, found[6])
            if each.opcode.endswith("-done"):
                if start := instructions.get(operands[0]):
                    instructions[start.name] = start._replace(results=each.results)
                each = each._replace(opcode="bitcast")
            instructions[each.name] = each
            root = each.name if found[1] else root
    return computations


def _shapes(text: str) -> tuple[Shape, ...]:
    return tuple(Shape(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in _ARRAY.findall(text))


def _branches(conditional: _Instruction) -> list[str]:
    listed = conditional.attribute(r"branch_computations=\{(.*?)\}")
    return re.findall(r"[\w.-]+", listed) or re.findall(r"_computation=%?([\w.-]+)", conditional.attributes)


def _launch(
    instruction: _Instruction,
    parent: _Computation,
    computations: dict[str, _Computation],
    runs: int,
    is_in_open_loop: bool,
) -> Launch:
    if instruction.opcode == "fusion":
        body = computations[instruction.attribute(r"calls=%?([\w.-]+)")]
    else:
        body = _alone(instruction, parent)
    special = [each for each in body.instructions.values() if each.kind != "other"]
    main = special[0] if special else instruction
    return Launch(
        name=instruction.name,
        opcode=main.opcode,
        kind=main.kind,
        runs=runs,
        bytes=_bytes_read(body) + _bytes_written(body, body.root),
        flops=sum(_flops(each, body) for each in special if each.kind == "product"),
        operands=(body if special else parent).operand_shapes(main),
        results=main.results,
        source=main.attribute(r'op_name="(.*?)"'),
        is_in_open_loop=is_in_open_loop,
    )


def _alone(instruction: _Instruction, parent: _Computation) -> _Computation:
    """Returns the body of a fusion that would hold only this instruction."""
    names = tuple(f"operand {index}" for index in range(len(instruction.operands)))
    instructions = {
        name: _Instruction(name, "parameter", parent.shapes_of(operand), (), "")
        for name, operand in zip(names, instruction.operands, strict=True)
    }
    return _Computation(instructions | {instruction.name: instruction._replace(operands=names)}, instruction.name)


def _flops(product: _Instruction, body: _Computation) -> int:
    """Each value of the result takes a multiplication and an addition for each contracted value."""
    contracted = product.attribute(r'lhs_contracting_dim(?:s=|ensions":)[\[{](.*?)[\]}]')
    (left,) = body.shapes_of(product.operands[0])
    return 2 * product.results[0].size * math.prod(left.dims[int(axis)] for axis in re.findall(r"\d+", contracted))


def _bytes_read(body: _Computation) -> int:
    def through_users(name: str) -> float:
        total = 0.0
        for user in body.instructions.values():
            if name not in user.operands:
                continue
            is_first = user.operands[0] == name
            if user.opcode == "bitcast":
                total += through_users(user.name)
            elif is_first and user.opcode in _SLICING:
                total += body.bytes_of(user.name)
            elif not (is_first and user.opcode in _UPDATE_OPERAND):
                return math.inf
        return total

    parameters = (each.name for each in body.instructions.values() if each.opcode == "parameter")
    return sum(int(min(body.bytes_of(name), through_users(name))) for name in parameters)


def _bytes_written(body: _Computation, name: str) -> int:
    if "#" in name:
        return body.bytes_of(name)
    instruction = body.instructions[name]
    if instruction.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(body, operand) for operand in instruction.operands)
    if instruction.opcode in _UPDATE_OPERAND and _is_given(body, instruction.operands[0]):
        return body.bytes_of(instruction.operands[_UPDATE_OPERAND[instruction.opcode]])
    return body.bytes_of(name)


def _is_given(body: _Computation, name: str) -> bool:
    """Whether this array is an operand of the fusion. Any other must be written whole, even if it is then updated."""
    instruction = body.instructions[name.partition("#")[0]]
    if instruction.opcode == "bitcast" or instruction.opcode in _UPDATE_OPERAND:
        return _is_given(body, instruction.operands[0])
    return instruction.opcode == "parameter"
