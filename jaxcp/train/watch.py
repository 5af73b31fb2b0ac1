"""Sends each step's metrics to TensorBoard and Weights & Biases, from a thread, and traces a range of steps."""

import contextlib
import hashlib
import importlib.util
import re
import resource
import secrets
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp._terminal import say
from jaxcp.parallel.hardware import card_of
from jaxcp.runs.folder import WANDB_ID
from jaxcp.storage.files import whole_or_nothing
from jaxcp.train.config import Config, WatchConfig

Write = Callable[[dict[str, Any]], None]

# W&B's client raises one type for a refused key and for a dead network. It retries only the latter, until its timeout.
_WANDB_UNREACHABLE = re.compile("timed out|deadline exceeded|while retrying|unable to connect", re.IGNORECASE)
_WANDB_DELETED = "previously created and deleted"


def peak_tflops(config: WatchConfig, mesh: Mesh) -> float | None:
    """Returns the peak rate of all devices together, if it is known."""
    card = card_of(mesh.devices.flat[0].device_kind)
    each = config.peak_tflops or (card.peak_tflops if card else None)
    return each and each * mesh.size


def peak_memory_bytes(mesh: Mesh) -> int:
    """Returns the peak so far on this process's fullest device. On a CPU it is the peak of the whole process."""
    if peaks := [stats["peak_bytes_in_use"] for device in mesh.local_devices if (stats := device.memory_stats())]:
        return max(peaks)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def check_installed(config: WatchConfig) -> None:
    if config.wandb and importlib.util.find_spec("wandb") is None:
        raise InputError(
            f"watch.wandb={config.wandb!r} needs the wandb package; run `pip install wandb`, or remove it."
        )


@contextlib.contextmanager
def dashboards(config: Config, folder: Path, steps_done: int) -> Iterator[Write]:
    """A dashboard that fails is dropped with a warning, since `metrics.jsonl` holds the same data."""
    with contextlib.ExitStack() as stack:
        writers = {}
        if not steps_done:  # a run that starts over must not continue the earlier one's curves
            (folder / WANDB_ID).unlink(missing_ok=True)
        if config.watch.tensorboard:
            writers["TensorBoard"] = stack.enter_context(_tensorboard(folder / "tensorboard", steps_done))
        if config.watch.wandb:
            writers["Weights & Biases"] = stack.enter_context(_wandb(config, folder, steps_done))

        def write(metrics: dict[str, Any]) -> None:
            for name, writer in list(writers.items()):
                try:
                    writer(metrics)
                except Exception as error:
                    del writers[name]
                    warnings.warn(f"{name} failed ({error}), and gets no more steps.", stacklevel=1)

        def hand_over(metrics: dict[str, Any]) -> None:
            thread.submit(write, metrics)

        with ThreadPoolExecutor(1) as thread:
            yield hand_over


@contextlib.contextmanager
def _tensorboard(folder: Path, steps_done: int) -> Iterator[Write]:
    """It avoids `SummaryWriter`, whose thread dies on a full disk and then blocks its callers forever."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto import event_pb2, summary_pb2

    def write(metrics: dict[str, Any]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in _scalars(metrics) if name != "step"]
        summary = summary_pb2.Summary(value=values)
        file.write_event(event_pb2.Event(wall_time=time.time(), step=metrics["step"], summary=summary))
        file.flush()

    try:
        folder.mkdir(exist_ok=True)
        file = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}); set watch.tensorboard=false.") from None
    # This hides the steps that are about to run again.
    file.write_event(event_pb2.Event(step=steps_done + 1, session_log={"status": "START"}))
    try:
        yield write
    finally:
        with contextlib.suppress(OSError):
            file.close()


def _scalars(metrics: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from ((f"{name}/{key}", each) for key, each in value.items())
        else:
            yield name, value


@contextlib.contextmanager
def _wandb(config: Config, folder: Path, steps_done: int) -> Iterator[Write]:
    import wandb

    def start(run_id: str) -> Any:
        _keep_wandb_id(folder, run_id)
        return wandb.init(
            project=config.watch.wandb, id=run_id, name=folder.name, dir=folder, resume="allow", config=config.flat()
        )

    earlier = _kept_wandb_id(folder, config.seed) if steps_done else None
    try:
        try:
            run = start(earlier or secrets.token_hex(8))
        except wandb.Error as error:
            if _WANDB_DELETED not in str(error):
                raise
            say(f"note: the run {earlier} was deleted in Weights & Biases, so the next steps go to a new one.")
            run = start(secrets.token_hex(8))
    except wandb.Error as error:
        reason = " ".join(str(error).split())
        if _WANDB_UNREACHABLE.search(reason):
            if_deleted = f" If the run was deleted there, delete {WANDB_ID} in output_dir too." if earlier else ""
            raise UnreachableError(
                f"Weights & Biases is out of reach ({reason}); try again later, or set WANDB_MODE=offline.{if_deleted}"
            ) from None
        raise InputError(
            f"Weights & Biases does not start ({reason}); run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        run.define_metric("*", step_metric="step")  # with an axis of our own, steps that run again are not dropped
        yield run.log


def _kept_wandb_id(folder: Path, seed: int) -> str | None:
    if (folder / WANDB_ID).exists():
        return (folder / WANDB_ID).read_text("utf-8-sig", "replace").strip()
    if (folder / "wandb").exists():  # the first release kept no id, but derived it
        return hashlib.sha256(f"{folder.resolve()} {seed}".encode(errors="replace")).hexdigest()[:16]
    return None


def _keep_wandb_id(folder: Path, run_id: str) -> None:
    try:
        with whole_or_nothing(folder / WANDB_ID) as file:
            file.write_text(f"{run_id}\n", "utf-8")
    except OSError as error:
        raise RunError(
            f"writing {WANDB_ID} in output_dir failed ({error.strerror}). Make room or restore access, and run again."
        ) from error


class Tracer(contextlib.ExitStack):
    """Runs the profiler during the steps of `watch.profile`."""

    def __init__(self, config: WatchConfig, folder: Path) -> None:
        super().__init__()
        self._steps = range(config.profile[0], config.profile[1] + 1) if config.profile else range(0)
        self._folder, self._is_on = folder / "tensorboard" / f"process {jax.process_index()}", False

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._is_on:
            self.enter_context(jax.profiler.trace(self._folder))
            self._is_on = True
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            yield
        if step + 1 == self._steps.stop:
            self.close()
