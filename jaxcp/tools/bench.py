"""`jaxcp bench` times the kernels beside another library's on one device, and the strategies on all devices."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcp._arrays import divisors_of, to_host
from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say, table
from jaxcp.attn.agreement import random_inputs
from jaxcp.attn.api import attention
from jaxcp.attn.kernels.backend import Needs
from jaxcp.attn.kernels.registry import KERNELS, obstacle
from jaxcp.kernels.accuracy import largest_error, most_apart
from jaxcp.kernels.tuning import versions
from jaxcp.storage.files import make_writable, output_files, write_json
from jaxcp.tools import timing

Result = dict[str, Any]
_MOST_CPU_DEVICES = 64


@dataclass(frozen=True)
class BenchSettings:
    """A field that is `None` gets a value that suits the platform."""

    lengths: Sequence[int] | None = None
    masks: Sequence[str] | None = None
    heads: int | None = None
    key_heads: int | None = None
    dim: int | None = None
    dtype: str | None = None
    devices: int | None = None
    kernels: Sequence[str] | None = None
    quick: bool = False

    def completed(self, device: Any) -> "BenchSettings":
        is_cpu = device.platform == "cpu"
        lengths = (1024, 4096) if is_cpu else (4096, 16_384, 65_536)
        heads, dim = self.heads or (8 if is_cpu else 32), self.dim or (64 if is_cpu else 128)
        dtype = self.dtype or ("float32" if is_cpu else "bfloat16")
        obstacles = {name: obstacle(name, device, Needs(dtype, dim, dim)) for name in KERNELS}
        if is_cpu:
            obstacles["pallas"] = "is only interpreted on a CPU"
        for name in self.kernels or ():
            if why := obstacles.get(name, f"is not one of {', '.join(KERNELS)}"):
                raise InputError(f"--kernels holds {name!r}, which {why}; leave it out.")
        if heads % (key_heads := self.key_heads or (heads // 4 if heads % 4 == 0 else heads)):
            raise InputError(
                f"--key-heads={key_heads} does not divide --heads={heads}; use one of {divisors_of(heads)}."
            )
        if unknown := [mask for mask in self.masks or () if mask not in timing.MASKS]:
            raise InputError(
                f"--masks holds {unknown[0]!r}, which is not a mask; use some of {', '.join(timing.MASKS)}."
            )
        if (devices := self.devices or jax.device_count()) > jax.device_count():
            raise InputError(f"--devices={devices} is more than the {jax.device_count()} here; lower it.")
        # On an accelerator, `xla` would take most of the time.
        usable = [name for name, why in obstacles.items() if not why]
        return BenchSettings(
            self.lengths or ((lengths[0 if is_cpu else 1],) if self.quick else lengths),
            self.masks or (("causal", "packed") if self.quick else timing.MASKS),
            *(heads, key_heads, dim, dtype, devices),
            self.kernels or usable[1:] or usable,
            self.quick,
        )


def bench(given: BenchSettings, output: str, overwrite: bool) -> None:
    data_file, picture = output_files(output, [".json", ".png"], overwrite)
    with contextlib.suppress(RuntimeError):  # JAX has started already, so its devices are fixed
        jax.config.update("jax_num_cpu_devices", min(given.devices or 4, _MOST_CPU_DEVICES))
    settings: Any = given.completed(device := jax.devices()[0])
    make_writable(data_file)
    say(f"Measured on {settings.devices} x {device.device_kind}, with JAX {jax.__version__}, forward and backward.")
    say("FLOPs count visible pairs only.")
    say(f"{settings.heads} heads of {settings.dim}, {settings.key_heads} KV heads, {settings.dtype}.")
    if device.platform == "cpu" and settings.devices > 1:
        say(f"CPU devices share the cores, so a perfect scaling efficiency is {1 / settings.devices:.2f}.")

    results: list[Result] = []
    record = {"device": device.device_kind, "versions": versions(), "settings": asdict(settings), "results": results}
    try:
        for length, mask in product(settings.lengths, settings.masks):
            try:
                results += (found := _Race(settings, length, mask).results())
            except jax.errors.JaxRuntimeError as error:  # the inputs or the reference ran out of memory
                say(f"\n{length:,} tokens, {mask}: {str(error).splitlines()[0][:200]}")
                continue
            say("\n".join(["", *_lines(f"{length:,} tokens, {mask}", found)]))
            write_json(data_file, record)  # each time, so that a later crash loses nothing
        if not results:
            raise RunError("nothing could be measured; lower --lengths or --heads.")
        if can_draw := importlib.util.find_spec("matplotlib") is not None:
            _draw(results, device.device_kind, picture)
    except OSError as error:
        raise RunError(f"writing {error.filename} failed ({error.strerror}); the results are above.") from None
    say(f"wrote {data_file} and {picture}" if can_draw else f"wrote {data_file}; a plot needs matplotlib")
    if wrong := dict.fromkeys(result["name"] for result in results if result.get("is_wrong")):
        raise RunError(f"{', '.join(wrong)} disagreed with the xla kernel, and got no time; run `jaxcp doctor`.")


class _Race:
    def __init__(self, settings: Any, length: int, mask: str) -> None:
        self._settings, self._length, self._mask = settings, length, mask
        self._pattern = timing.BenchmarkMask.named(mask, length)
        sizes = settings.heads, settings.key_heads, settings.dim, settings.dim
        self._inputs = random_inputs(length, *sizes, settings.dtype)

    def results(self) -> list[Result]:
        settings, peer = self._settings, timing.peer_name(jax.devices()[0].platform)
        makers: dict[tuple[str, str], Any] = {
            ("kernel", name): partial(self._ours, self._inputs, implementation=name) for name in settings.kernels
        }
        makers["kernel", peer] = partial(timing.peer_call, peer, self._pattern, self._inputs)
        makers |= {("strategy", name): maker for name, maker in self._strategies()}
        results = {key: {"group": key[0], "name": key[1], "length": self._length, "mask": self._mask} for key in makers}

        calls, expected = {}, to_host(self._ours(self._inputs, implementation="xla")())
        for key, make in makers.items():
            try:
                error = largest_error((call := make())(), expected)
            except Exception as failure:  # one that cannot run, or runs out of memory, does not stop the others
                results[key]["failure"] = (str(failure).splitlines() or [repr(failure)])[0][:200]
                continue
            if error > most_apart(settings.dtype):
                results[key] |= {"failure": f"its error is {error:.1e}", "is_wrong": True}
            else:
                calls[key] = call
        seconds = timing.race(calls, rounds=3 if settings.quick else 9)

        flops = timing.attention_flops(self._pattern.visible_pairs(self._length), settings.heads, settings.dim)
        for key, time in seconds.items():
            devices = settings.devices if key[0] == "strategy" and key[1] != "one device" else 1
            base = seconds.get(("kernel", peer) if key[0] == "kernel" else ("strategy", "one device"))
            results[key] |= {
                "seconds": time,
                "tflops": flops / time / 1e12,
                "speed_over_peer" if key[0] == "kernel" else "scaling_efficiency": base and base / time / devices,
                "temporary_bytes": call.temporary_bytes if isinstance(call := calls[key], timing.Compiled) else None,
            }
        return list(results.values())

    def _ours(self, inputs: list[jax.Array], **options: Any) -> timing.Compiled:
        attend = partial(attention, **self._pattern.options, **options)
        return timing.forward_and_backward(attend, inputs, segment_ids=self._pattern.ids)

    def _strategies(self) -> Iterator[tuple[str, Any]]:
        if (devices := self._settings.devices) == 1:
            return
        mesh = Mesh(jax.devices()[:devices], ("sequence",))
        split = jax.NamedSharding(mesh, jax.P(None, None if self._length % devices else "sequence"))
        kernels = self._settings.kernels
        ours = partial(self._ours, implementation=kernels[0] if len(kernels) == 1 else "auto")

        def on_mesh(**options: Any) -> timing.Compiled:
            return ours(jax.device_put(self._inputs, split), mesh=mesh, **options)

        yield "one device", partial(ours, self._inputs, mesh=Mesh(jax.devices()[:1], ("sequence",)))
        for name in ["ring", "all_gather", "ulysses", *(["halo"] if self._mask == "window" else [])]:
            yield name, partial(on_mesh, strategy=name)
        for size in divisors_of(devices)[1:-1]:
            yield f"hierarchical {size}", partial(on_mesh, strategy="hierarchical", ulysses_size=size)


def _lines(title: str, results: list[Result]) -> Iterator[str]:
    def cells(result: Result) -> list[str]:
        ratios = (result.get(name) for name in ("speed_over_peer", "scaling_efficiency"))
        memory = "" if result["temporary_bytes"] is None else f"{result['temporary_bytes'] / 2**20:,.1f}"
        figures = f"{1e3 * result['seconds']:,.2f}", f"{result['tflops']:.3g}"
        return [f"{result['group']} {result['name']}", *figures, *(f"{x:.2f}" if x else "" for x in ratios), memory]

    heading = [title, "ms", "TFLOP/s", "speed over peer", "efficiency", "temporary MiB"]
    yield from table([heading, *(cells(result) for result in results if "seconds" in result)])
    yield from (f"{result['group']} {result['name']}: {result['failure']}" for result in results if "failure" in result)


def _draw(results: list[Result], device: str, path: Path) -> None:
    """Draws the rates by length: a column for each mask, with kernels above and strategies below."""
    from matplotlib.figure import Figure

    groups, masks, names = ([*dict.fromkeys(each[key] for each in results)] for key in ("group", "mask", "name"))
    lengths = sorted({each["length"] for each in results})
    figure = Figure(figsize=(max(6, 4 * len(masks)), 3.5 * len(groups)), layout="constrained")
    for group, row in zip(groups, figure.subplots(len(groups), len(masks), sharey="row", squeeze=False), strict=True):
        for mask, axes in zip(masks, row, strict=True):
            for number, name in enumerate(names):
                line = [each for each in results if (each["group"], each["mask"], each["name"]) == (group, mask, name)]
                if points := sorted((each["length"], each["tflops"]) for each in line if "tflops" in each):
                    axes.plot(*zip(*points, strict=True), marker="o", label=name, color=f"C{number}")
            axes.set(title=f"{group}, {mask}", xlabel="tokens", xscale="log")
            axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize="small")
        row[0].set(ylabel="TFLOP/s on visible pairs", ylim=0)
    figure.suptitle(f"Forward and backward, measured on {device}")
    figure.savefig(path, dpi=100, format="png")
