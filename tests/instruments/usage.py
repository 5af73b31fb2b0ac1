"""Compiles the kernels for cards that are not there, and reads what `ptxas` makes of them."""

import importlib.util
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.sharding import Mesh

from jaxcp import ring_attention
from jaxcp.tools.absent import compile_for
from tests.instruments.absent import absent_mesh

PROGRAMS = (
    *("forward", "query_gradient", "key_gradients", "all_gradients"),
    *("grouped_product", "grouped_transposed_product", "grouped_weight_gradient"),
    *("delta_invert", "delta_advance", "delta_retreat", "delta_gradients"),
    "decode",
)


@dataclass(frozen=True)
class Usage:
    program: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    serialized_wgmma: bool
    ptx: str

    def __repr__(self) -> str:
        return f"{self.program}: {self.registers} registers, {self.spilled_bytes} spilled, {self.shared_bytes} shared"


def _ptxas() -> str:
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvcc")
    folders = wheel.submodule_search_locations if wheel else []
    found = shutil.which("ptxas", path=f"{folders[0]}/bin") if folders else shutil.which("ptxas")
    if found is None:
        raise FileNotFoundError("ptxas is needed to count registers: pip install nvidia-cuda-nvcc-cu12")
    return found


def kernel_usage(kernel: str, mesh: Mesh, function: Callable, *shapes: Any) -> list[Usage]:
    """Compiles `function`, and reports on each of the kernel's programs in it. Each lowering has a dump of its own."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as dumping:
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"} if kernel == "pallas" else {}
        if kernel.startswith("mosaic"):
            dumping.enter_context(mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder))
        if kernel == "triton":
            dumping.enter_context(mock.patch("jax_triton.triton_lib._JAX_TRITON_DUMP_DIR", folder))
        compile_for(mesh, function, *shapes, **options)
        found = [usage for path in Path(folder).rglob("*.ptx") for usage in _programs_in(path, kernel)]
    return sorted(found, key=lambda usage: PROGRAMS.index(usage.program))


def _programs_in(path: Path, kernel: str) -> Iterator[Usage]:
    ptx = path.read_text().rstrip("\0")
    for entry, program in re.findall(rf"\.entry (\w*?({'|'.join(PROGRAMS)})\w*)", ptx):
        if kernel.startswith("mosaic"):
            log = path.with_suffix(".ptxas").read_text()
        else:
            target = re.findall(r"\.target (\w+)", ptx)[0]
            command = [_ptxas(), "-v", f"-arch={target}", f"--entry={entry}", path, "-o", path.with_suffix(".cubin")]
            log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        registers, spilled = (int(re.findall(each, log)[0]) for each in (r"Used (\d+) reg", r"(\d+) bytes spill st"))
        yield Usage(program, registers, spilled, _shared_bytes(path, kernel, entry), "serialized" in log, ptx)


def _shared_bytes(ptx: Path, kernel: str, entry: str) -> int:
    if kernel == "triton":
        return int(ptx.with_suffix(".compile_info").read_text().split()[-1])
    if kernel.startswith("mosaic"):
        return int(
            re.findall(r"dynamic_shared_memory_size %c(\d+)", ptx.with_suffix(".mlir-passes.log").read_text())[0]
        )
    thunks = "".join(path.read_text() for path in ptx.parent.glob("*thunk_sequence*"))
    return int(re.findall(rf"{entry}\b.*?(?:shared|shmem)[_ a-z]*[:=] ?(\d+)", thunks)[0])


def training_call(
    mesh: Mesh,
    dim: int,
    value_dim: int,
    dtype: str,
    *,
    every_option: bool,
    rows: int = 2,
    tokens: int = 8192,
    ranges: bool = False,
    **more: Any,
) -> tuple[Any, ...]:
    """Causal attention with its gradients, and the shapes of its arguments. Each device has `tokens` of a row."""
    kv_heads = 2 if every_option else 8
    options = more | ({"local_window_size": (1000, 0), "logits_soft_cap": 30.0} if every_option else {})

    def shape(*rest: int, dtype: str = dtype) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, jax.P(None, "sequence"))
        return jax.ShapeDtypeStruct((rows, tokens * mesh.size, *rest), dtype, sharding=sharding)

    def call(q: jax.Array, k: jax.Array, v: jax.Array, target: jax.Array, ids: jax.Array, *ends: jax.Array) -> Any:
        mask = {"is_causal": True, "segment_ids": ids, "key_range": ends[:2] or None, "query_range": ends[2:] or None}
        out, pull_back = jax.vjp(lambda *qkv: ring_attention(*qkv, mesh=mesh, **mask, **options), q, k, v)
        return out, pull_back(out - target)  # as in training, the backward pass waits for the output

    keys = shape(kv_heads, dim), shape(kv_heads, value_dim)
    return call, shape(8, dim), *keys, shape(8, value_dim), *[shape(dtype="int32")] * (5 if ranges else 1)


def usage_on(kernel: str, card: str, *problem: Any, devices: int = 1, **options: Any) -> list[Usage]:
    """`problem` and `options` are those of `training_call`.

    Mosaic compiles for only one kind of card in a process, so any other than the H100 gets a process of its own.
    """
    measure = partial(_usage_on, kernel, card, devices, *problem, **options)
    if kernel != "mosaic" or card == "h100":
        return measure()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure).result()


def _usage_on(kernel: str, card: str, devices: int, *problem: Any, **options: Any) -> list[Usage]:
    mesh = absent_mesh(card, devices)
    return kernel_usage(kernel, mesh, *training_call(mesh, *problem, implementation=kernel, **options))
