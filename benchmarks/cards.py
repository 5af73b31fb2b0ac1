"""Compiles for NVIDIA cards that are not there, and reads what `ptxas` makes of the kernels."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh


@dataclass(frozen=True)
class Card:
    kind: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # per multiprocessor; a block gets 1 KiB less

    def description(self) -> str:
        """XLA's `GpuTargetConfigProto`. Clock and bandwidth only steer its cost model."""
        major, minor = self.capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        return f"""
            platform_name: "CUDA"  device_description_str: "{self.kind}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
              core_count: {self.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
              threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
              registers_per_core_limit: 65536  registers_per_block_limit: 65536
              shared_memory_per_core: {self.shared_memory}  shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_memory - 1024}
              block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
              device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
            }}"""


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 167936),
    "l4": Card("NVIDIA L4", (8, 9), 58, 102400),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 233472),
    "b200": Card("NVIDIA B200", (10, 0), 148, 233472),
}


@cache
def absent_devices(card: str, count: int = 1) -> list[Any]:
    """In machines of 8."""
    description, topology = CARDS[card].description(), f"1x{max(1, count // 8)}x{min(count, 8)}"
    return topologies.get_topology_desc(card, "cuda", target_config=description, topology=topology).devices


def absent_mesh(card: str, count: int = 1) -> Mesh:
    return Mesh(np.array(absent_devices(card, count)), ("sequence",))


def compile_for(mesh: Mesh, function: Callable, *shapes: Any, **options: Any) -> jax.stages.Compiled:
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Pallas learns the card from this
        return jitted.lower(*shapes).compile({"xla_backend_optimization_level": 3} | options)


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int
    serialized_wgmma: bool
    tensor_cores: bool
    atomics: bool


def _ptxas() -> str:
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvcc")
    folders = wheel.submodule_search_locations if wheel else []
    found = shutil.which("ptxas", path=f"{folders[0]}/bin") if folders else shutil.which("ptxas")
    if found is None:
        raise FileNotFoundError("ptxas is needed to count registers: pip install nvidia-cuda-nvcc-cu12")
    return found


def kernel_usage(mesh: Mesh, function: Callable, *shapes: Any) -> dict[str, Usage]:
    """Compiles `function`, and reports on each of jaxcp's GPU programs in it."""
    usage = {}
    with tempfile.TemporaryDirectory() as folder:
        compile_for(mesh, function, *shapes, xla_dump_to=folder, xla_dump_emitter_re="ptx")
        for path in Path(folder).glob("*.ptx"):
            ptx = path.read_text()
            for entry, program in re.findall(r"\.entry (jaxcp_([a-z_]*[a-z])\w*)", ptx):
                target = re.findall(r"\.target (\w+)", ptx)[0]
                command = [
                    _ptxas(),
                    "-v",
                    f"-arch={target}",
                    f"--entry={entry}",
                    path,
                    "-o",
                    f"{folder}/cubin",
                ]
                log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
                usage[program] = Usage(
                    registers=int(re.findall(r"Used (\d+) registers", log)[0]),
                    spilled_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
                    serialized_wgmma="serialized" in log,
                    tensor_cores="mma." in ptx,
                    atomics=bool(re.search(r"\s(atom|red)\.", ptx)),
                )
    return usage
