"""Finds this process's place in a job: from the config, or from what Slurm, Open MPI or Kubernetes set.

JAX's own detection may query a cloud's metadata, and gives one GPU to a task that has a node to itself.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxcp._errors import InputError
from jaxcp._schema import Section

Environment = Mapping[str, str]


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
    gpus: list[int] | None = None  # None is all that it sees


def find_launch(config: DistributedConfig, env: Environment) -> Launch | None:
    """None for a process on its own."""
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
    gpus = None if "SLURM_GPUS_PER_TASK" in env else _share_of_gpus(env, int(env["SLURM_LOCALID"]), neighbours)
    return Launch(processes, int(env["SLURM_PROCID"]), f"{first_node}:{_port(env['SLURM_JOB_ID'])}", gpus)


def _open_mpi(env: Environment) -> Launch | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    # Version 4 tells where mpirun is, and version 5 does not.
    launcher = re.match(r"(\d+)\..*?tcp://([^,:]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    size, rank, local_rank, neighbours = (
        int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")
    )
    coordinator = f"{launcher[2]}:{_port(launcher[1])}" if launcher else None
    return Launch(size, rank, coordinator, _share_of_gpus(env, local_rank, neighbours))


def _kubernetes(env: Environment) -> Launch | None:
    """An indexed job's pod is told only its index, so the manifest gives the rest."""
    if "JOB_COMPLETION_INDEX" not in env or "JAX_NUM_PROCESSES" not in env:
        return None
    return Launch(int(env["JAX_NUM_PROCESSES"]), int(env["JOB_COMPLETION_INDEX"]))


def _port(job: str) -> int:
    return 61_000 + int(job) % 4093  # above the ports that Linux hands out by itself


def _share_of_gpus(env: Environment, index: int, neighbours: int) -> list[int] | None:
    visible = len(env["CUDA_VISIBLE_DEVICES"].split(",")) if env.get("CUDA_VISIBLE_DEVICES") else neighbours
    if neighbours == 1 or visible < neighbours or "JAX_LOCAL_DEVICE_IDS" in env:  # it is bound to its own already
        return None
    return list(range(index * (visible // neighbours), (index + 1) * (visible // neighbours)))
