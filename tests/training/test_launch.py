"""Reading a launcher's environment, and choosing the mesh. Nothing here opens a connection."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
import yaml

from jaxcp._errors import InputError
from jaxcp.attn.placement import neighbours_along
from jaxcp.distributed.launch import DistributedConfig, Launch, find_launch
from jaxcp.models.families.gemma import Gemma3
from jaxcp.models.families.llama import Llama
from jaxcp.parallel.config import ParallelConfig
from jaxcp.parallel.mesh import make_mesh
from jaxcp.train.config import load_config
from tests.training.helpers import SIZES, make_stepper

TRAIN = Path(__file__).parents[2] / "train"
EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def slurm(tasks, process, per_node, **more):
    given = {"JOB_ID": 7, "STEP_NODELIST": "gpu-[08-09,12],other", "NTASKS": tasks, "PROCID": process, "NODEID": 1}
    given |= {"LOCALID": process % per_node, "STEP_TASKS_PER_NODE": f"{per_node}(x2)"} | more
    return {f"SLURM_{key}": str(value) for key, value in given.items()}


MPI = {
    f"OMPI_COMM_WORLD_{key}": value
    for key, value in {"SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}


@pytest.mark.parametrize(
    ("env", "launch"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}, None),
        (slurm(1, 0, 1), None),
        ({"JOB_COMPLETION_INDEX": "3"}, None),
        (slurm(2, 1, 1) | EIGHT, Launch(2, 1, "gpu-08:61007", None)),
        (slurm(16, 11, 8) | EIGHT, Launch(16, 11, "gpu-08:61007", [3])),
        (slurm(4, 3, 2) | EIGHT, Launch(4, 3, "gpu-08:61007", [4, 5, 6, 7])),
        (slurm(16, 11, 8) | {"CUDA_VISIBLE_DEVICES": "3"}, Launch(16, 11, "gpu-08:61007", None)),
        (slurm(4, 3, 2, GPUS_PER_TASK=2) | {"CUDA_VISIBLE_DEVICES": "0,1"}, Launch(4, 3, "gpu-08:61007", None)),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "5.0;tcp://127.0.0.2,127.0.0.3:9"}, Launch(4, 3, "127.0.0.2:61005", [1])),
        (MPI | slurm(1, 0, 1) | {"JAX_COORDINATOR_ADDRESS": "first:1"}, Launch(4, 3, "first:1", [1])),
    ],
)
def test_a_launchers_variables(env, launch):
    assert find_launch(DistributedConfig(), env) == launch


@pytest.mark.parametrize(
    ("given", "env", "message"),
    [
        ({}, MPI, "needs distributed.coordinator, which no launcher gave"),
        ({"coordinator": "a:1"}, {}, "needs distributed.processes and distributed.process"),
        ({"coordinator": "a:1", "processes": 2, "process": 2}, {}, "process=2 is not below"),
        ({"coordinator": "a", "processes": 2, "process": 0}, {}, "must be process 0's HOST:PORT"),
        ({}, slurm(2, 1, 1, PROCID="x"), "incomplete or malformed"),
    ],
)
def test_a_place_that_is_unclear_is_named(given, env, message):
    with pytest.raises(InputError, match=message):
        find_launch(DistributedConfig(**given), env)


def test_the_manifest_gives_each_pod_its_place_and_a_valid_config():
    job = yaml.safe_load((TRAIN / "jobset.yaml").read_text())["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]} | {"JOB_COMPLETION_INDEX": "1"}
    assert find_launch(DistributedConfig(), env) == Launch(job["completions"], 1, "jaxcp-workers-0-0.jaxcp:61000")
    assert load_config(container["command"][-1], container["args"]).parallel.shape(16) == (1, 1, 2, 1, 8)


@pytest.mark.parametrize("code", [0, 1, 75])
def test_the_batch_script_requeues_only_a_preempted_job(code):
    stand_ins = (
        f'jaxcp() {{ echo jaxcp "$@"; return {code}; }}; export -f jaxcp; '
        'srun() { while [[ $1 == --* ]]; do shift; done; "$@"; }; '
        'scontrol() { echo "$@"; }; SLURM_JOB_ID=7; source "$@"'
    )
    command = ["bash", "-c", stand_ins, "bash", TRAIN / "slurm.sbatch", "--config", "a.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (code, "jaxcp train --config a.yaml\n" + "requeue 7\n" * (code == 75))


def gpus(count, per_process):
    return [SimpleNamespace(platform="gpu", device_kind="L4", process_index=n // per_process) for n in range(count)]


@pytest.mark.parametrize(
    ("devices", "machines", "sizes", "message"),
    [
        (gpus(2, 2), "a", {"context": 4}, "needs 4 devices, but this machine has 2 x L4; use parallel.context=2"),
        (gpus(2, 1), "ab", {"context": 16}, "needs 16 devices, but the 2 processes have 2 x L4"),
        (gpus(16, 8), "ab", {"context": 8}, "have 16 x L4; use parallel.context=16 or parallel.data=2"),
        (gpus(8, 8), "a", {"context": 3, "fsdp": "auto"}, "needs a multiple of 3 devices"),
    ],
)
def test_sizes_that_do_not_fit_the_devices_name_those_that_do(monkeypatch, devices, machines, sizes, message):
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with pytest.raises(InputError, match=message):
        make_mesh(ParallelConfig(**sizes), machines)


def test_the_sequence_axis_stays_on_one_machine_however_the_processes_are_numbered(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: gpus(8, 1))
    monkeypatch.setattr(
        "jaxcp.parallel.mesh.Mesh",
        lambda devices, axes: SimpleNamespace(
            devices=devices, axis_names=axes, shape=dict(zip(axes, devices.shape, strict=True))
        ),
    )
    for context, neighbours in [(4, 4), (8, 4), (2, 2)]:
        mesh = make_mesh(ParallelConfig(context=context, fsdp="auto"), "abababab")
        assert (mesh.shape["fsdp"], neighbours_along(["sequence"], mesh, "abababab")) == (8 // context, neighbours)


def test_an_all_to_all_stays_on_one_machine_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("jaxcp.train.layouts.neighbours_along", lambda *_: 2)
    wide = Llama(**SIZES | {"num_attention_heads": 8, "num_key_value_heads": 8})
    for strategy, chosen in [("auto", "hierarchical in groups of 2,"), ("ulysses", "ulysses,")]:
        stepper, _ = make_stepper(f"parallel={{context: 8, strategy: {strategy}}}", architecture=wide)
        assert stepper.layout.describe_strategy().startswith(chosen)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.tensor=3"], "tensor=3 does not divide the model's num_key_value_heads=2; use 2"),
        (["parallel.fsdp=3"], "fsdp=3 does not divide the model's hidden_size=32; use 2 or 4"),
        (
            ["parallel.pipeline=2"],
            "pipeline=2 does not divide the model's 3 repeats of its pattern of 2 layers; use 1 or 3",
        ),
        (["parallel.pipeline=3", "train.microbatches=4"], "does not divide train.microbatches=4; use 3 or 6"),
        (["parallel.data=3"], "parallel.data=3 does not divide data.batch_size=2; use data.batch_size=3"),
        (["parallel.fsdp=2", "train.microbatches=2", "data.batch_size=6"], "fsdp=2 x train.microbatches=2 .*=4 or 8"),
        (["parallel={data: auto, fsdp: -1}"], "only one size can be inferred"),
    ],
)
def test_sizes_that_do_not_fit_the_model_or_the_batch_name_those_that_do(overrides, message):
    with pytest.raises(InputError, match=message):
        make_stepper(*overrides, architecture=Gemma3(**SIZES | {"num_hidden_layers": 7}, sliding_window_pattern=2))
