"""GPU shares, pods and the launch scripts, with stand-ins for the launchers and the devices."""

import os
import re
import subprocess
from types import SimpleNamespace

import jax
import pytest
import yaml

from jaxcp._errors import UNREACHABLE, InputError, UnreachableError
from jaxcp.attn.kernels.backend import Needs
from jaxcp.attn.kernels.registry import ATTENTION
from jaxcp.distributed.hosts import Hosts
from jaxcp.distributed.launch import DistributedConfig, find_launch, warn_of_few_cores
from jaxcp.parallel.config import ParallelConfig
from jaxcp.parallel.mesh import make_mesh
from tests.training.test_launch import MPI, TRAIN, slurm

ALL, OWN, SECOND_HALF = "0,1,2,3,4,5,6,7", "4,5,6,7", [4, 5, 6, 7]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
@pytest.mark.parametrize(
    ("variables", "visible", "share"),
    [
        # As Slurm 24.11 sets them, for the second of two tasks on a node of 8 GPUs.
        pytest.param({"GPUS_ON_NODE": 8, "TRES_PER_TASK": "gres/gpu=4"}, OWN, None, id="--gpus-per-task=4"),
        pytest.param({"GPUS_ON_NODE": 8, "TRES_PER_TASK": "gres/gpu=4"}, ALL, SECOND_HALF, id="and --gpu-bind=none"),
        pytest.param({"GPUS_ON_NODE": 8}, OWN, None, id="--gpu-bind=per_task:4"),
        pytest.param({"GPUS_ON_NODE": 8}, ALL, SECOND_HALF, id="--gpus-per-node=8"),
        # Other spellings of a task's own count.
        ({"TRES_PER_TASK": "cpu:16,gres/gpu:4"}, OWN, None),
        ({"TRES_PER_TASK": "gres/gpu:a100=4,cpu=2"}, OWN, None),
        ({"TRES_PER_TASK": "cpu=16"}, ALL, SECOND_HALF),
        ({"GPUS_PER_TASK": "h100:4"}, OWN, None),
        ({"GPUS_PER_TASK": 4}, ALL, SECOND_HALF),
        ({"GPUS_ON_NODE": 8}, "", SECOND_HALF),
    ],
)
def test_a_nodes_gpus_are_shared_out_once(name, variables, visible, share):
    assert find_launch(DistributedConfig(), slurm(4, 3, 2, **variables) | {name: visible}).gpus == share


def test_open_mpi_shares_out_amds_cards_by_the_narrowest_list():
    env = MPI | {"JAX_COORDINATOR_ADDRESS": "first:1", "ROCR_VISIBLE_DEVICES": ALL}
    assert find_launch(DistributedConfig(), env).gpus == SECOND_HALF
    assert find_launch(DistributedConfig(), env | {"HIP_VISIBLE_DEVICES": "0,2,4,6"}).gpus == [2, 3]


def test_a_pod_that_no_launcher_has_joined_is_told_what_to_set(monkeypatch):
    pod = [SimpleNamespace(platform="tpu", device_kind="TPU v5", process_index=n // 4) for n in range(16)]
    monkeypatch.setattr(jax, "devices", lambda: pod)
    with pytest.raises(InputError, match=r"16 x TPU v5 in 4 processes.*coordinator=.*distributed.processes=4 and"):
        make_mesh(ParallelConfig(context="auto"))
    with pytest.raises(InputError, match="this command runs in one"):
        make_mesh(ParallelConfig(context=4), flag="--context")

    monkeypatch.setattr(jax, "make_mesh", lambda *_, devices: devices)
    assert make_mesh(ParallelConfig(context="auto"), "abcd") == pod


@pytest.mark.parametrize(
    "device",
    [
        SimpleNamespace(platform="tpu", device_kind="TPU v5"),
        SimpleNamespace(platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942"),
    ],
    ids=["tpu", "amd"],
)
def test_other_accelerators_get_the_xla_kernel(device):
    assert ATTENTION.usable(device, Needs("bfloat16", 128, 128)) == ["xla"]


def run_script(folder, script, *arguments, env, **stand_ins):
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    env = env | {"PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(["bash", TRAIN / script, *arguments], env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_the_local_script_shares_out_the_list_that_is_set(tmp_path, name):
    result = run_script(tmp_path, "local.sh", "2", "train", env={name: ALL}, jaxcp="env | grep _VISIBLE_DEVICES")
    assert sorted(result.stdout.split()) == [f"{name}=0,1,2,3", f"{name}={OWN}"]


@pytest.mark.parametrize(
    ("while_it_runs", "restarts", "output"),
    [
        pytest.param("kill -TERM $PPID; sleep 0.1", 0, "saved\n", id="a cancelled job saves and stays cancelled"),
        pytest.param("", 19, "saved\nrequeue 7\n", id="a job that stopped by itself starts again"),
        pytest.param("", 20, "saved\n", id="one that keeps ending at once is given up"),
    ],
)
def test_the_batch_script_outlives_the_save_and_knows_when_to_requeue(tmp_path, while_it_runs, restarts, output):
    env = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    srun = f"{while_it_runs}\necho saved; exit 75"
    result = run_script(tmp_path, "slurm.sbatch", env=env, srun=srun, scontrol='echo "$@"')
    assert (result.returncode, result.stdout) == (75, output)


# It runs two tasks and returns the higher code, as srun's manual says. The site has KillOnBadExit=1.
SRUN = """
kills=1
while [[ $1 == --* ]]; do [[ $1 == --kill-on-bad-exit=0 ]] && kills=0; shift; done
SLURM_PROCID=0 "$@"; first=$?
((first && kills)) && exit 137
SLURM_PROCID=1 "$@"; second=$?
exit $((first > second ? first : second))
"""


@pytest.mark.parametrize(
    ("tasks", "array", "code", "output"),
    [
        (("exit 75", "kill -ABRT $$"), {}, 75, "requeue 7\n"),
        (("exit 1", "exit 75"), {}, 75, "requeue 7\n"),
        (("exit 75", "exit 75"), {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, 75, "requeue 7_0\n"),
        (("exit 1", "kill -ABRT $$"), {}, 134, ""),
        (("exit 2", "exit 2"), {}, 2, ""),
        (('echo "$2"', "exit 0"), {}, 0, "a: 'b c'\n"),
    ],
)
def test_one_task_that_asks_for_a_restart_gets_it(tmp_path, tasks, array, code, output):
    jaxcp = "ulimit -c 0; if ((SLURM_PROCID == 0)); then {}; else {}; fi".format(*tasks)
    stand_ins = {"srun": SRUN, "jaxcp": jaxcp, "scontrol": 'echo "$@"'}
    result = run_script(tmp_path, "slurm.sbatch", "a: 'b c'", env={"SLURM_JOB_ID": "7"} | array, **stand_ins)
    assert (result.returncode, result.stdout) == (code, output)


def test_a_signal_to_a_task_reaches_its_trainer_which_gets_time_to_save(tmp_path):
    """Slurm signals only the process that it started, which is the task's shell."""
    jaxcp = (
        "trap 'sleep 0.1; echo saved; exit 75' TERM; sleep 0.2; kill -TERM $PPID; for _ in {1..300}; do sleep 0.1; done"
    )
    stand_ins = {"srun": SRUN, "jaxcp": jaxcp, "scontrol": 'echo "$@"'}
    result = run_script(tmp_path, "slurm.sbatch", env={"SLURM_JOB_ID": "7"}, **stand_ins)
    assert (result.returncode, result.stdout) == (75, "saved\nsaved\nrequeue 7\n")


@pytest.mark.parametrize(("gpus", "cores", "warns"), [(8, 2, True), (1, 2, True), (8, 64, False), (0, 1, False)])
def test_a_process_that_is_bound_to_too_few_cores_is_warned(monkeypatch, recwarn, gpus, cores, warns):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    warn_of_few_cores(gpus)
    assert any("--bind-to none" in str(each.message) for each in recwarn) == warns


def test_the_batch_script_asks_for_all_memory_and_for_a_warning():
    options = re.findall(r"^#SBATCH (\S+)", (TRAIN / "slurm.sbatch").read_text().partition("\n\n")[0], re.MULTILINE)
    assert {"--mem=0", "--signal=TERM@600"} <= set(options)


JOBSET = yaml.safe_load((TRAIN / "jobset.yaml").read_text())["spec"]
JOB = JOBSET["replicatedJobs"][0]["template"]["spec"]


def failure_of_job(code, condition):
    """Returns the reason and the message that Kubernetes' controller gives a job, one of whose pods has failed."""
    for index, rule in enumerate(JOB["podFailurePolicy"]["rules"]):
        assert rule["action"] == "FailJob"
        matching = f"matching FailJob rule at index {index}"
        if condition in [each["type"] for each in rule.get("onPodConditions", ())]:
            return "PodFailurePolicy", f"Pod a/b has condition {condition} {matching}"
        if (codes := rule.get("onExitCodes")) and (code in codes["values"]) == (codes["operator"] == "In"):
            return "PodFailurePolicy", f"Container jaxcp for pod a/b failed with exit code {code} {matching}"
    return "BackoffLimitExceeded", "Job has reached the specified backoff limit"


@pytest.mark.parametrize(
    ("code", "condition", "action"),
    [
        (2, None, "FailJobSet"),
        (1, None, "RestartJobSet"),
        (137, None, "RestartJobSet"),
        (UNREACHABLE, None, "RestartJobSetAndIgnoreMaxRestarts"),
        (137, "DisruptionTarget", "RestartJobSetAndIgnoreMaxRestarts"),
    ],
)
def test_the_manifest_counts_only_crashes_and_gives_up_on_bad_input(code, condition, action):
    reason, message = failure_of_job(code, condition)
    actions = (
        rule["action"]
        for rule in JOBSET["failurePolicy"]["rules"]
        if reason in rule["onJobFailureReasons"]
        and any(re.search(pattern, message) for pattern in rule.get("onJobFailureMessagePatterns", [""]))
    )
    assert next(actions, "RestartJobSet") == action


def test_the_manifest_gives_shared_memory_and_passes_the_tokens_if_there_are_any():
    (container,) = JOB["template"]["spec"]["containers"]
    (name,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": name, "emptyDir": {"medium": "Memory"}} in JOB["template"]["spec"]["volumes"]
    secrets = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"] if "valueFrom" in each}
    assert {name: each["optional"] for name, each in secrets.items()} == {"HF_TOKEN": True, "WANDB_API_KEY": True}


def test_a_passing_fault_in_one_process_is_one_in_all():
    """Else the others would exit with another code, and Slurm reports only one."""
    failing, other, sent = Hosts(), Hosts(), []
    failing.exchange, other.exchange = sent.append, lambda _: sent
    with pytest.raises(UnreachableError), failing.together():
        raise UnreachableError("no answer")
    with pytest.raises(UnreachableError, match=r"process 0 on .*: no answer"), other.together():
        pass
