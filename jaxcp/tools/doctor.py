"""`jaxcp doctor` shows what is installed, whether each kernel is correct on this card, and which is fastest.

This process touches no device, so that each trial finds the card's memory free.
"""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcp._errors import RunError
from jaxcp._terminal import say
from jaxcp.attn.kernels.backend import Needs, settings_from
from jaxcp.attn.kernels.registry import ATTENTION
from jaxcp.kernels import tuning
from jaxcp.kernels.accuracy import TOLERANCES, most_apart
from jaxcp.kernels.cards import HOPPER, nvidia_capability
from jaxcp.ops.decode.contract import DecodeCall
from jaxcp.ops.decode.registry import DECODE
from jaxcp.ops.delta_rule.contract import DeltaCall
from jaxcp.ops.delta_rule.registry import DELTA_RULE, DELTA_TOLERANCE
from jaxcp.ops.grouped_matmul import GROUPED_PRODUCTS, GroupedCall
from jaxcp.parallel.hardware import DeviceStandIn
from jaxcp.tools.trial import TrialError, in_a_subprocess

_CLEARLY_FASTER = 0.99


def doctor(problems: Sequence[Needs], tunes: bool, seconds: float) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in tuning.versions().items())
    say(f"versions: Python {platform.python_version()}, {versions}")
    try:
        found = in_a_subprocess("survey", seconds)
    except TrialError as error:
        raise RunError(f"JAX does not start ({error}); check the driver, and that JAX's plugin suits it.") from None
    device = DeviceStandIn(*found["device"])
    memory = f", of whose memory JAX takes {found['memory'] / 2**30:.1f} GiB" if found["memory"] else ""
    say(f"devices:  {found['count']} x {device.device_kind} ({found['runtime']}){memory}")

    checkup = _Checkup(device, tunes, seconds)
    if found.get("cuda_failure"):
        say(
            f"cuda:     FAILED: its plugin is installed, but gives no device ({found['cuda_failure']}). "
            "For the cause, run `python -c 'import jax; jax.devices()'`; for the CPU alone, set JAX_PLATFORMS=cpu."
        )
        checkup.failures.append("CUDA")
    ring = checkup.check("the ring", "ring", TOLERANCES["float32"])[1] if found["count"] > 1 else "nothing to exchange"
    say(f"mesh:     sequence={found['count']}; {ring}")
    say(f"experts:  {checkup.examine_experts(problems[0].dtype)}")
    say(f"deltanet: {checkup.examine_delta_rule(problems[0].dtype)}")
    say(f"decoding: {checkup.examine_decoding(problems[0])}")
    for needs in problems:
        checkup.examine(needs)
    if tunes:
        say(f"wrote {tuning.path_for(device.device_kind)}")
    if checkup.failures:
        raise RunError(f"{', '.join(checkup.failures)} failed; see above, and do not train with what failed.")


@dataclass
class _Checkup:
    device: DeviceStandIn
    tunes: bool
    seconds: float
    failures: list[str] = field(default_factory=list)

    def examine_experts(self, dtype: str) -> str:
        call = GroupedCall(dtype, inputs=2048, outputs=768)
        name = GROUPED_PRODUCTS.usable(self.device, call)[0]
        if name == "xla":
            return "a plain loop"
        _, verdict = self.check("the grouped products", "grouped", most_apart(dtype), name=name, problem=call)
        return f"{name}; {verdict}"

    def examine_delta_rule(self, dtype: str) -> str:
        call = DeltaCall(dtype, dim=128, value_dim=128)
        name = DELTA_RULE.usable(self.device, call)[0]
        if name == "xla":
            return "plain JAX"
        _, verdict = self.check("the delta rule", "delta_rule", DELTA_TOLERANCE, name=name, problem=call)
        return f"{name}; {verdict}"

    def examine_decoding(self, needs: Needs) -> str:
        call = DecodeCall(needs.dtype, needs.dim, needs.value_dim, scale=needs.dim**-0.5)
        name = DECODE.usable(self.device, call)[0]
        if name == "xla":
            return "plain JAX"
        _, verdict = self.check("the decode kernel", "decode", most_apart(call.dtype), name=name, problem=call)
        return f"{name}; {verdict}"

    def examine(self, needs: Needs) -> None:
        card = self.device.device_kind
        problem = needs.problem
        in_use = {} if self.tunes else tuning.read_tuning(card).get(problem, {})
        timed = {}
        say(f"{problem}:")
        for name in ATTENTION.modules:
            if obstacle := ATTENTION.obstacle(name, self.device, needs):
                say(f"  {name:12} not tried: it {obstacle}")
                continue
            arguments = {"name": name, "problem": needs, "is_timed": self.tunes}
            found, verdict = self.check(
                f"{name} at {problem}", "kernel", TOLERANCES[needs.dtype], settings=in_use.get(name), **arguments
            )
            say(f"  {name:12} {verdict}" + (", interpreted" if found.get("interpreted") else ""))
            if "seconds" in found:
                shipped = tuning.Timed(found["settings"] and settings_from(found["settings"]), found["seconds"])
                timed[name] = self._tuned(shipped, arguments) if shipped.settings else shipped
        if self.tunes:
            try:
                tuning.record(card, problem, timed)
            except OSError as error:
                raise RunError(f"writing {error.filename} failed ({error.strerror}); set XDG_CACHE_HOME.") from None
        say(f"  auto takes {ATTENTION.usable(self.device, needs)[0]}")

    def check(self, what: str, task: str, tolerance: float, **arguments: Any) -> tuple[dict[str, Any], str]:
        try:
            found = in_a_subprocess(task, self.seconds, **arguments)
            if found["error"] > tolerance:
                raise TrialError(f"its error is {found['error']:.1e}, and the tolerance {tolerance:g}")
        except TrialError as error:
            self.failures.append(what)
            return {}, f"FAILED: {error}"
        return found, f"passed, within {found['error']:.1e} of the dense result"

    def _tuned(self, shipped: tuning.Timed, arguments: dict[str, Any]) -> tuning.Timed:
        """Tries one change of one program at a time, and skips settings that fail, such as tiles that are too large."""
        best: Any = shipped
        tried = failed = 0
        backend = ATTENTION.backend(arguments["name"])
        has_tma = (nvidia_capability(self.device) or (0, 0)) >= HOPPER
        for program in backend.tuned_programs or best.settings._fields:
            for change in backend.variations(getattr(best.settings, program), has_tma):
                setting = getattr(best.settings, program)._replace(**change)
                settings = best.settings._replace(**{program: setting})
                tried += 1
                try:
                    seconds = in_a_subprocess("kernel", self.seconds, settings=settings, **arguments)["seconds"]
                except (TrialError, KeyError):  # one that is wrong is not timed
                    failed += 1
                    continue
                if seconds < _CLEARLY_FASTER * best.seconds:
                    best = tuning.Timed(settings, seconds)
        say(
            f"{'':15}{1e3 * best.seconds:.3g} ms, where the shipped tiles take {1e3 * shipped.seconds:.3g}; "
            f"{tried - failed} of {tried} others passed"
        )
        return best
