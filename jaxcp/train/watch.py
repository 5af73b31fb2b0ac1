"""Reports each step in `metrics.jsonl`, on the screen, and to TensorBoard and Weights & Biases, and traces some."""

import contextlib
import hashlib
import importlib.util
import json
import math
import re
import resource
import secrets
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp._progress import SECONDS_BETWEEN_LINES, can_show
from jaxcp._terminal import say
from jaxcp.parallel.hardware import card_of
from jaxcp.runs.folder import METRICS, WANDB_ID
from jaxcp.storage.files import whole_or_nothing
from jaxcp.train.config import Config, WatchConfig

Metrics = dict[str, Any]
Write = Callable[[Metrics], object]

# W&B's client raises one type for a refused key and for a dead network. It retries only the latter, until its timeout.
_WANDB_UNREACHABLE = re.compile("timed out|deadline exceeded|while retrying|unable to connect", re.IGNORECASE)
_WANDB_DELETED = "previously created and deleted"


@contextlib.contextmanager
def reporting(config: Config, folder: Path, steps_done: int, last_step: int, has_bar: bool) -> Iterator[Write]:
    """Yields the function to call after each step."""
    file = MetricsFile(folder / METRICS, steps_done)
    with dashboards(config, folder, steps_done) as send, progress(steps_done, last_step, has_bar) as show:

        def report(metrics: Metrics) -> None:
            file.append(metrics)
            send(metrics)
            show(metrics)

        yield report


class MetricsFile:
    def __init__(self, path: Path, steps_done: int) -> None:
        """Drops the lines past `steps_done`, since those steps are about to run again."""
        self._path = path
        if not steps_done and path.exists() and path.stat().st_size:
            earlier = path.with_name(f"{path.stem}.{path.stat().st_mtime_ns}.jsonl")
            say(f"starting over, with no checkpoint; the earlier {path.stem} are now {path.rename(earlier).name}")
        with path.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not _is_whole_and_done(line, steps_done):
                    break
                kept += len(line)
            file.truncate(kept)

    def append(self, metrics: Metrics) -> None:
        finite = json.loads(json.dumps(metrics), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise RunError(
                f"writing {self._path} failed ({error.strerror}). Make room or restore access, and run again to resume."
            ) from error


def _is_whole_and_done(line: bytes, steps_done: int) -> bool:
    if not line.endswith(b"\n"):  # cut short by a kill
        return False
    try:
        return json.loads(line)["step"] <= steps_done
    except (ValueError, KeyError, TypeError):
        return True  # someone else wrote the line, so it is kept


@contextlib.contextmanager
def progress(steps_done: int, last_step: int, has_bar: bool = True) -> Iterator[Write]:
    """Shows a progress bar on a terminal if it `has_bar`, and otherwise plain lines."""
    # Timing starts when the first step ends, which leaves out the compile.
    recent_ends: deque[float] = deque(maxlen=50)
    printed_at = -math.inf
    columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, refresh_per_second=2)
    task = bar.add_task("compiling", total=last_step, completed=steps_done)
    on_terminal = has_bar and can_show(bar)

    def show(metrics: Metrics) -> None:
        nonlocal printed_at
        recent_ends.append(now := time.monotonic())
        step = metrics["step"]
        status = f"loss {metrics['loss']:.4f}  {metrics['processed_tokens_per_second']:,.0f} tokens/s"
        if "reward" in metrics:
            status += f"  reward {metrics['reward']:.3f}"
        if metrics.get("uniform_groups") == 1:
            status += " (nothing to learn: each group's rewards are equal)"
        if "reward_accuracy" in metrics:
            status += f"  accuracy {metrics['reward_accuracy']:.0%}"
        if "mfu" in metrics:
            status += f"  MFU {metrics['mfu']:.0%}"
        if len(recent_ends) > 1:
            seconds_per_step = (now - recent_ends[0]) / (len(recent_ends) - 1)
            status += f"  {timedelta(seconds=round(seconds_per_step * (last_step - step)))} left"
        if "initial_held_out_loss" in metrics:
            say(f"before step 1  {_score_in_words(metrics, 'initial_held_out')}")
        if "held_out_loss" in metrics:
            say(f"step {step}/{last_step}  {_score_in_words(metrics, 'held_out')}")
        if on_terminal:
            bar.update(task, completed=step, description=status)
        elif now - printed_at >= SECONDS_BETWEEN_LINES or step == last_step:
            printed_at = now
            say(f"step {step}/{last_step}  {status}")

    with bar if on_terminal else contextlib.nullcontext():
        yield show


def _score_in_words(metrics: Metrics, prefix: str) -> str:
    """It is the held-out reward where the loss is only that, negated."""
    is_reward = metrics.get(f"{prefix}_reward") == -metrics[f"{prefix}_loss"]
    name = "reward" if is_reward else "loss"
    return f"held-out {name} {metrics[f'{prefix}_{name}']:.4f}"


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

        def write(metrics: Metrics) -> None:
            for name, writer in list(writers.items()):
                try:
                    writer(metrics)
                except Exception as error:
                    del writers[name]
                    warnings.warn(f"{name} failed ({error}), and gets no more steps.", stacklevel=1)

        with ThreadPoolExecutor(1) as thread:
            yield lambda metrics: thread.submit(write, metrics)


@contextlib.contextmanager
def _tensorboard(folder: Path, steps_done: int) -> Iterator[Write]:
    """It avoids `SummaryWriter`, whose thread dies on a full disk and then blocks its callers forever."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto import event_pb2, summary_pb2

    def write(metrics: Metrics) -> None:
        scalars = flatten_dict(metrics, sep="/")
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items() if name != "step"]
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
        run.define_metric("*", step_metric="step")  # with this axis, steps that run again are not dropped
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
        self._folder = folder / "tensorboard" / f"process {jax.process_index()}"
        self._is_on = False

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._is_on:
            self.enter_context(jax.profiler.trace(self._folder))
            self._is_on = True
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            yield
        if step + 1 == self._steps.stop:
            self.close()
