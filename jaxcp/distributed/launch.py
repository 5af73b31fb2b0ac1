"""Finds this process's rank and coordinator, from the config or from the variables of Slurm, Open MPI or Kubernetes.

JAX's own detection is not used, because it may query a cloud's metadata service, and because it gives only one GPU to a
task that has a whole node.
"""

import os
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxcp._errors import InputError
from jaxcp._schema import Section

Environment = Mapping[str, str]

_CORES_PER_GPU = 4


class DistributedConfig(Section):
    coordinator: str | None = None
    processes: PositiveInt | None = None
    process: NonNegativeInt | None = None
    join_seconds: int = Field(300, ge=1, le=10**6)
    heartbeat_seconds: int = Field(60, ge=2, le=10**6)


class Launch(NamedTuple):
    processes: int | None = None
    process: int | None = None
    coordinator: str | None = None
    gpus: list[int] | None = None  # None means all the GPUs that the process sees


def find_launch(config: DistributedConfig, env: Environment) -> Launch | None:
    """Returns None for a process that runs alone."""
    try:
        found = _open_mpi(env) or _slurm(env) or _kubernetes(env) or Launch()
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"the launcher's environment variables are incomplete or malformed ({error}); correct them, or unset them "
            "and set distributed.coordinator, .processes and .process."
        ) from None
    launch = Launch(
        config.processes or found.processes,
        found.process if config.process is None else config.process,
        config.coordinator or env.get("JAX_COORDINATOR_ADDRESS") or found.coordinator,
        found.gpus,
    )
    is_asked_for = config.coordinator or config.process
    if (launch.processes == 1 and not config.process) or (launch.processes is None and not is_asked_for):
        return None
    if missing := [f"distributed.{key}" for key, value in launch._asdict().items() if value is None and key != "gpus"]:
        raise InputError(f"a job of several processes needs {' and '.join(missing)}, which no launcher gave; set it.")
    if (launch.process or 0) >= (launch.processes or 0):
        raise InputError(
            f"distributed.process={launch.process} is not below distributed.processes={launch.processes}; count from 0."
        )
    if not (address := re.fullmatch(r"[^/]+:(\d{1,5})", launch.coordinator or "")) or not 0 < int(address[1]) < 2**16:
        raise InputError(f"distributed.coordinator={launch.coordinator!r} must be process 0's HOST:PORT; correct it.")
    return launch


def _slurm(env: Environment) -> Launch | None:
    if "SLURM_STEP_NODELIST" not in env:  # a batch script without srun is one process, whatever it reserved
        return None
    processes = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
    if counts := env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE"):  # as in 2(x3),1
        per_node = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]
        neighbours = per_node[int(env.get("SLURM_NODEID", 0))]
    else:
        neighbours = processes // int(env["SLURM_STEP_NUM_NODES"])
    first_node = re.sub(r"\[(\d+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    gpus = _slurms_gpus(env, neighbours)
    return Launch(processes, int(env["SLURM_PROCID"]), f"{first_node}:{_port(env['SLURM_JOB_ID'])}", gpus)


def _slurms_gpus(env: Environment, neighbours: int) -> list[int] | None:
    """A task that Slurm has bound to its own GPUs keeps them all. With `--gpu-bind=none` it sees the whole node's."""
    visible, on_node = visible_gpus(env), int(env.get("SLURM_GPUS_ON_NODE") or 0)
    # As in 4 or a100:4. From Slurm 23.11 on, as in cpu=8,gres/gpu=4 or gres/gpu:a100:4.
    in_tres = re.search(r"(?:^|[,/:])gpu[:=][^,]*", env.get("SLURM_TRES_PER_TASK", ""))
    own = re.search(r"\d+$", env.get("SLURM_GPUS_PER_TASK") or (in_tres[0] if in_tres else ""))
    if (visible and visible < on_node) or (own and (visible or 0) <= int(own[0])):
        return None
    return _share_of_gpus(env, int(env["SLURM_LOCALID"]), neighbours, visible or on_node)


def _open_mpi(env: Environment) -> Launch | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    # Version 4 tells where mpirun is, and version 5 does not.
    launcher = re.match(r"(\d+)\..*?tcp://([^,:]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    size, rank, local_rank, neighbours = (
        int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")
    )
    coordinator = f"{launcher[2]}:{_port(launcher[1])}" if launcher else None
    return Launch(size, rank, coordinator, _share_of_gpus(env, local_rank, neighbours, visible_gpus(env)))


def _kubernetes(env: Environment) -> Launch | None:
    """An indexed job's pod is told only its index, so the manifest gives the rest."""
    if "JOB_COMPLETION_INDEX" not in env or "JAX_NUM_PROCESSES" not in env:
        return None
    return Launch(int(env["JAX_NUM_PROCESSES"]), int(env["JOB_COMPLETION_INDEX"]))


def _port(job: str) -> int:
    return 61_000 + int(job) % 4093  # above the ports that Linux hands out by itself


def warn_of_few_cores(gpus: int) -> None:
    """XLA launches each card's kernels from a thread of its own, and NCCL and the data need more threads."""
    if gpus and (cores := len(os.sched_getaffinity(0))) < min(_CORES_PER_GPU * gpus, os.cpu_count() or 0):
        warnings.warn(
            f"this process has {gpus} GPU(s) but is bound to {cores} of the machine's {os.cpu_count()} CPUs, which "
            "will slow it down; pass `--bind-to none` to mpirun, or raise srun's --cpus-per-task.",
            stacklevel=2,
        )


def visible_gpus(env: Environment) -> int | None:
    """Counts the visible GPUs. On AMD's cards, each of these variables narrows the list of the one before."""
    lists = (env.get(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))
    return min((len(each.split(",")) for each in lists if each), default=None)


def _share_of_gpus(env: Environment, index: int, neighbours: int, visible: int | None) -> list[int] | None:
    """Where the number of GPUs is not known, each process takes one."""
    each = (visible or neighbours) // neighbours
    if neighbours == 1 or not each or "JAX_LOCAL_DEVICE_IDS" in env:  # it is bound to its own already
        return None
    return list(range(index * each, (index + 1) * each))
