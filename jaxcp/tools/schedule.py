"""`jaxcp schedule` estimates what dynamic groups would gain on a config's data, and draws one step.

It builds a timeline of each step for the dynamic layout and for every static one, all from the same cost model.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxcp._arrays import divisors_of
from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say, table
from jaxcp.data.dataset import list_sources
from jaxcp.parallel.config import SIZES, ParallelConfig, check_model_fits
from jaxcp.parallel.costs import CostModel, Costs
from jaxcp.parallel.counts import with_latent
from jaxcp.parallel.dynamic.layout import describe, quickest
from jaxcp.parallel.dynamic.scheduler import Group, Scheduler, seconds_by_device
from jaxcp.parallel.hardware import named_hardware
from jaxcp.parallel.sharding import AXES, FSDP, PIPELINE, POOL, SEQUENCE, TENSOR
from jaxcp.storage.files import make_writable, output_files
from jaxcp.train.config import Config
from jaxcp.train.inputs import dataset_of, source_of, with_adapter_of, with_dtype_of_run
from jaxcp.train.layouts import counts_of, schedulers_of, training_costs
from jaxcp.train.teacher import about_the_teacher, as_student, teacher_of

_OVERHEAD = "0.75"  # a grey


class Timeline(NamedTuple):
    """When each device works on each microbatch of a step."""

    lengths: list[int]
    groups: list[Group]
    starts: np.ndarray  # [microbatches, devices]
    busy: np.ndarray  # [microbatches, devices], in seconds, including padding and traffic
    slots: int  # how many tokens a device has room for in a microbatch

    @property
    def seconds(self) -> float:
        return float((self.starts + self.busy).max())

    @property
    def padding(self) -> float:
        return 1 - sum(self.lengths) / (self.busy.size * self.slots)


def ideal_seconds(rows: Sequence[np.ndarray], devices: int, costs: Costs) -> float:
    """Returns the time if all real work were split evenly, with no traffic."""
    cost_model = CostModel(replace(costs, tile=0))
    lengths = np.concatenate(rows).tolist()
    return (cost_model.linear(sum(lengths)) + math.fsum(map(cost_model.attention, lengths))) / devices


def dynamic_timeline(scheduler: Scheduler, rows: Sequence[np.ndarray]) -> Timeline:
    lengths = np.concatenate(rows).tolist()
    schedule = scheduler.plan(lengths)
    busy = seconds_by_device(schedule)
    groups = [group for group in schedule.groups if group]
    return Timeline(lengths, groups, _starts(busy, in_step=True), busy, scheduler.tokens_per_device)


@dataclass(frozen=True)
class Static:
    """A static layout of `replicas` groups, in each of which `context` devices share every row."""

    seq_len: int
    replicas: int
    context: int
    ulysses_size: int
    microbatches: int
    in_step: bool  # whether replicas wait for each other in every microbatch, as they do to gather weights
    costs: Costs

    def timeline(self, rows: Sequence[np.ndarray]) -> Timeline:
        parts = np.arange(len(rows)).reshape(self.replicas, self.microbatches, -1)
        seconds = [[self.seconds([rows[row] for row in part]) for part in replica] for replica in parts]
        busy = np.repeat(np.transpose(seconds), self.context, axis=1)
        groups = [
            Group(microbatch, replica * self.context, self.context)
            for (replica, microbatch, _), row in np.ndenumerate(parts)
            for _ in rows[int(row)]
        ]
        slots = parts.shape[2] * math.ceil(self.seq_len / self.context)
        return Timeline(np.concatenate(rows).tolist(), groups, _starts(busy, self.in_step), busy, slots)

    def seconds(self, rows: Sequence[np.ndarray]) -> float:
        """Returns the time of one replica's microbatch."""
        lengths = np.concatenate(rows).tolist()
        slots = len(rows) * self.seq_len
        return CostModel(self.costs, self.ulysses_size).ring(lengths, slots, self.context)


def _starts(busy: np.ndarray, in_step: bool) -> np.ndarray:
    lengths = np.broadcast_to(busy.max(1, keepdims=True), busy.shape) if in_step else busy
    return np.cumsum(lengths, axis=0) - lengths


class Machine(NamedTuple):
    card: str
    devices: int | None  # for a size that is auto
    devices_per_host: int


def compare_schedules(config: Config, machine: Machine, step: int, steps: int, output: str, overwrite: bool) -> None:
    if config.objective.samples_answers:
        raise InputError(
            f"with {config.objective.reason_to_sample}, the documents' lengths are known only once the run has sampled "
            "them, so there is nothing to schedule yet; compare a few steps with and without parallel.dynamic=true."
        )
    if not config.parallel.dynamic:  # its strategy and order are the static layout's
        parallel = ParallelConfig.model_validate(
            config.parallel.model_dump(include={*SIZES, "tokens_per_device"}) | {"dynamic": True}
        )
        config = config.model_copy(update={"parallel": parallel})
    (picture,) = output_files(output, [".png"], overwrite)
    hardware = named_hardware(machine.card, or_cpu=True)
    sizes = _sizes(config, machine.devices)
    config = with_dtype_of_run(config, hardware.device)
    files = list_sources(config.data)
    source = source_of(config)
    config = with_adapter_of(config, source)
    pool = math.prod(sizes[axis] for axis in POOL)
    neighbours = _neighbours(sizes, machine.devices_per_host)
    teacher = teacher_of(config)
    counts = counts_of(config, source.architecture, teacher.architecture if teacher else None)
    if teacher:
        with about_the_teacher():
            check_model_fits(teacher.architecture, sizes[PIPELINE], sizes[FSDP], sizes[TENSOR])
        config = as_student(config, source.architecture, teacher.architecture)
    costs = training_costs(config, counts, hardware, sizes[TENSOR], neighbours)
    schedulers = schedulers_of(config, source.architecture, sizes, costs)
    make_writable(picture)
    batches = dataset_of(config, source, files, teacher=teacher).batches(config.seed)
    scheduler = quickest(schedulers, batches.documents, config.data.seq_len)

    sample = [batches.documents(each) for each in range(step, step + steps)]
    sends_latent = source.architecture.has_latent and not config.train.quantize
    ring_costs = with_latent(costs, source.architecture) if sends_latent else costs
    statics = [
        replace(static, costs=ring_costs) if static.ulysses_size == 1 < static.context else static
        for static in static_layouts(config, pool, schedulers[0].tokens_per_device, sizes[FSDP] > 1, costs)
    ]
    timelines = {static: [static.timeline(rows) for rows in sample] for static in statics}
    ranked = sorted(timelines, key=lambda static: _mean_seconds(timelines[static]))
    shown = dict.fromkeys(ranked[:1] + [static for static in ranked if static.context == sizes[SEQUENCE]][:1])
    devices = math.prod(sizes.values())
    found = {_name(static): timelines[static] for static in shown}
    found[describe(scheduler)] = [dynamic_timeline(scheduler, rows) for rows in sample]

    say(f"Estimates, not measured: steps {step} to {step + steps - 1} on {devices} x {machine.card}.")
    ideal = float(np.mean([ideal_seconds(rows, pool, costs) for rows in sample]))
    say("\n".join(_report(found, ideal, scheduler, step)))
    try:
        draw({name: each[0] for name, each in found.items()}, costs, f"Step {step}", picture)
    except OSError as error:
        raise RunError(f"writing {picture} failed ({error.strerror}); the estimates are above.") from None
    say(f"wrote {picture}")


def static_layouts(config: Config, pool: int, budget: int, in_step: bool, costs: Costs) -> Iterator[Static]:
    """Yields each way to split the pool in which a device holds no more tokens than the budget."""
    length = config.data.seq_len
    rows = config.data.batch_size
    for context in divisors_of(pool):
        replicas = pool // context
        if rows % replicas or length > budget * context:
            continue
        together = max(count for count in divisors_of(rows // replicas) if count * length <= budget * context)
        for size in divisors_of(math.gcd(context, *(layer.heads for layer in costs._layers))):
            yield Static(length, replicas, context, size, rows // replicas // together, in_step, costs)


def _sizes(config: Config, devices: int | None) -> dict[str, int]:
    given = config.parallel.given
    if devices is None and (open_sizes := [name for name in SIZES if name not in given]):
        raise InputError(f"parallel.{open_sizes[0]} is auto, so the count of devices is unknown; pass --devices N.")
    shape = config.parallel.shape(devices or 1)
    if devices not in (None, math.prod(shape)):
        raise InputError(
            f"--devices={devices} is not the {math.prod(shape)} that parallel's sizes make; change either."
        )
    return dict(zip(AXES, shape, strict=True))


def _neighbours(sizes: Mapping[str, int], devices_per_host: int) -> int:
    """Counts the pool's devices on a host. The sequence axis fills a host first, and then the tensor axis."""
    return max(math.gcd(devices_per_host, sizes[SEQUENCE]), devices_per_host // sizes[TENSOR])


def _name(static: Static) -> str:
    strategies = {static.context: "ulysses", 1: "ring"}
    strategy = strategies.get(static.ulysses_size, f"hierarchical in groups of {static.ulysses_size}")
    return f"static, {static.replicas} x context {static.context}" + (f", {strategy}" if static.context > 1 else "")


def _mean_seconds(timelines: Sequence[Timeline]) -> float:
    return float(np.mean([timeline.seconds for timeline in timelines]))


def _report(found: dict[str, list[Timeline]], ideal: float, scheduler: Scheduler, step: int) -> Iterator[str]:
    def cells(timelines: list[Timeline]) -> list[str]:
        seconds = _mean_seconds(timelines)
        microbatches = np.mean([len(each.busy) for each in timelines])
        padding = np.mean([each.padding for each in timelines])
        return [f"{microbatches:.3g}", f"{padding:.1%}", f"{seconds:.3g}", f"{seconds / ideal:.2f}"]

    heading = ["layout", "microbatches", "padding", "seconds", "over ideal"]
    yield from table([heading, *([name, *cells(timelines)] for name, timelines in found.items())])
    static, *_, dynamic = found.values()
    gain = _mean_seconds(static) / _mean_seconds(dynamic)
    yield f"Dynamic groups have {gain:.2f} times the best static layout's speed."
    sizes = Counter(group.size for group in dynamic[0].groups)
    counts = ", ".join(f"{sizes[size]:,} on {size}" for size in sorted(sizes))
    yield f"Documents of step {step}, by their share of the {scheduler.devices} devices: {counts}."


def draw(timelines: dict[str, Timeline], costs: Costs, title: str, path: Path) -> None:
    """Draws several layouts of one step side by side, with devices down and time across."""
    sizes = sorted({group.size for timeline in timelines.values() for group in timeline.groups})
    colours = dict(zip(sizes, matplotlib.colormaps["viridis"](np.linspace(0.95, 0.25, len(sizes))), strict=True))
    figure = Figure(figsize=(6.5 * len(timelines), 5), layout="constrained")
    panels = figure.subplots(1, len(timelines), sharex=True, sharey=True)
    for axes, (name, timeline) in zip(panels, timelines.items(), strict=True):
        _draw_timeline(axes, timeline, CostModel(costs), colours)
        axes.set_title(name.replace(", and ", ",\nand "), fontsize="medium")
    devices = next(iter(timelines.values())).busy.shape[1]
    panels[0].set(ylabel="device", ylim=(devices, 0), xlim=(0, max(each.seconds for each in timelines.values())))
    panels[0].locator_params("y", integer=True)
    legend = [Patch(color=colours[size], label=f"a document on {size}") for size in sizes]
    legend += [Patch(color=_OVERHEAD, label="padding, traffic"), Patch(fc="white", ec="0.5", label="idle")]
    figure.legend(handles=legend, loc="outside lower center", ncols=min(len(legend), 9), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100, format="png")


def _draw_timeline(axes: Axes, timeline: Timeline, cost_model: CostModel, colours: dict[int, np.ndarray]) -> None:
    busy = [_box(timeline.starts.item(at), seconds, at[1], 1) for at, seconds in np.ndenumerate(timeline.busy)]
    axes.add_collection(PolyCollection(busy, facecolors=_OVERHEAD, linewidths=0))

    # Larger groups go first, so that a document starts at one time on all its devices.
    documents = sorted(zip(timeline.groups, timeline.lengths, strict=True), key=lambda each: -each[0].size)
    reached = timeline.starts.copy()
    boxes = []
    for (microbatch, first, size), length in documents:
        seconds = (cost_model.linear(length) + cost_model.attention(length)) / size
        boxes.append(_box(reached[microbatch, first], seconds, first, size))
        reached[microbatch, first : first + size] += seconds
    fills = [colours[group.size] for group, _ in documents]
    axes.add_collection(PolyCollection(boxes, facecolors=fills, edgecolors="0.15", linewidths=0.3))
    for starts in timeline.starts[1:]:
        axes.vlines(starts, np.arange(len(starts)), np.arange(len(starts)) + 1, color="black", linewidth=1.5)
    axes.set_xlabel("estimated seconds; thick lines separate the microbatches")


def _box(start: float, seconds: float, first: int, size: int) -> list[tuple[float, int]]:
    return [(start, first), (start + seconds, first), (start + seconds, first + size), (start, first + size)]
