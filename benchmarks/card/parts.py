"""The parts of the card command, the most valuable first. Each yields its results as it takes them.

python -m benchmarks.card.parts NAME FOLDER
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import jax

from benchmarks.card.attention import Result, beside_cudnn, fp8, other_kernels, ring_hops, wide_heads
from benchmarks.card.deltanet import delta_rule
from benchmarks.card.expert_block import whole_blocks
from benchmarks.card.experts import grouped_products
from benchmarks.card.masks import beside_flex_attention
from benchmarks.card.runner import LACKS_A_PACKAGE, SECONDS_TO_PREPARE, record, wait_for_the_card
from benchmarks.decode_kernel import beside_a_copy
from jaxcp.attn.kernels.backend import Needs
from jaxcp.tools.doctor import doctor


class Work(NamedTuple):
    results: Callable[[], Iterator[Result]]
    seconds: float = 30
    is_timed: bool = True
    seconds_to_prepare: float = SECONDS_TO_PREPARE


def _is_rehearsal() -> bool:
    return os.environ["JAX_PLATFORMS"] == "cpu"


def _folder() -> Path:
    return Path(sys.argv[2])


def gpu_tests() -> Iterator[Result]:
    """In a rehearsal, pytest collects these tests and skips them."""
    workers = ["-n", str(max(1, os.cpu_count() // 3))] if find_spec("xdist") and not _is_rehearsal() else []
    report = _folder() / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu and not slow", f"--junitxml={report}", *workers]
    done = subprocess.run(command)
    counts = ElementTree.parse(report).find("testsuite").attrib
    yield {"name": "pytest"} | {key: int(counts[key]) for key in ("tests", "failures", "errors", "skipped")}
    done.check_returncode()


def check_kernels() -> Iterator[Result]:
    dim = 16 if _is_rehearsal() else 128
    doctor([Needs("bfloat16", dim, dim)], False, 150)
    yield {"name": "doctor", "dim": dim}


def train_step(case_name: str, overrides: Sequence[str], peer: str | None) -> Iterator[Result]:
    from benchmarks.card.steps import timed_step
    from tests.instruments.step_counts import CASES, tiny

    case = CASES[case_name].with_overrides(overrides)
    yield from timed_step(tiny(case) if _is_rehearsal() else case, _folder(), sys.argv[1], peer)


def decoding() -> Iterator[Result]:
    from benchmarks.card import generation

    yield from generation.decoding(generation.REHEARSED if _is_rehearsal() else generation.FULL)


def grpo_step() -> Iterator[Result]:
    from benchmarks.card import generation

    yield from generation.grpo_step(generation.REHEARSED if _is_rehearsal() else generation.FULL)


def longest_row() -> Iterator[Result]:
    from benchmarks.gpu_train import at_the_longest_row

    wait_for_the_card()
    tiny = ["model={source: models/llama_tiny.yaml, rope_scaling: null}", "data.seq_len=256"]
    yield at_the_longest_row(*(tiny if _is_rehearsal() else []))


def main_job() -> Iterator[Result]:
    for package in ("pydantic", "grain"):
        __import__(package)
    cards, output = json.loads((_folder() / "run.json").read_text())["cards"], _folder() / "job"
    overrides = [f"parallel.context={cards}", f"output_dir={json.dumps(str(output))}"]
    if _is_rehearsal():
        overrides += ["train.stop_after=2", "data={seq_len: 64, files: [LICENSE]}"]
    wait_for_the_card()
    subprocess.run([sys.executable, "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", *overrides], check=True)
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(step["seconds"] for step in steps[1:])
    yield {"name": "a step of the main job", "steps": len(steps), "loss": steps[-1]["loss"], "seconds": seconds}


def _bench(thousands: int, dim: int) -> dict[str, Work]:
    """These parts time `mosaic` too, since `auto` must never be slower."""
    masks = ["window"] if (thousands, dim) == (16, 128) else [*_HEADLINE, "window"]
    return {f"bench_{thousands}k_{dim}": Work(partial(beside_cudnn, 1024 * thousands, dim, masks, ["auto", "mosaic"]))}


def _step(case_name: str, *overrides: str, peer: str | None = None, seconds: float = 45) -> Work:
    return Work(partial(train_step, case_name, overrides, peer), seconds, seconds_to_prepare=240)


_HEADLINE = "causal", "packed"
PARTS = {
    "headline": Work(partial(beside_cudnn, 16_384, 128, _HEADLINE)),
    "tests": Work(gpu_tests, 200, is_timed=False),
    "doctor": Work(check_kernels, 200, is_timed=False),
    "decode_kernel": Work(partial(beside_a_copy, wait_for_the_card)),
    "deterministic": Work(partial(beside_cudnn, 16_384, 128, _HEADLINE, ["mosaic"])),
    "ring": Work(ring_hops),
    "dim_512": Work(wide_heads),
    "experts": Work(grouped_products, 60),
    "expert_block": Work(whole_blocks, 30),
    "deltanet": Work(delta_rule, 60),
    "generate": Work(decoding, 45, seconds_to_prepare=180),
    "grpo": Work(grpo_step, 45, seconds_to_prepare=180),
    "masks": Work(beside_flex_attention, 120),
    "kernels": Work(partial(other_kernels, _HEADLINE)),
    **(_bench(16, 128) | _bench(64, 128) | _bench(4, 128) | _bench(16, 64) | _bench(64, 64) | _bench(4, 64)),
    "fp8": Work(fp8),
    # A step needs most of the card's memory, of which the parts above hold some until their turns are over.
    "train": _step("dense", peer="transformers", seconds=120),
    "step_deltanet": _step("deltanet"),
    "step_gemma4": _step("gemma4"),
    "step_experts": _step("experts"),
    "step_8b": _step("8b"),
    "step_8b_fp8": _step("8b_fp8", peer="step_8b"),
    "step_layer": _step("dense", "train.remat=layer"),
    "step_products": _step("dense", "train.remat=products", peer="step_layer"),
    "step_none": _step("dense", "train.remat=none", peer="step_layer"),
    "job": Work(main_job, 120),
    "longest": Work(longest_row, 300),
}


def main(name: str) -> None:
    jax.config.update("jax_traceback_filtering", "off")  # a log may be all that is left to debug from
    failures = []
    try:
        for result in PARTS[name].results():
            record(_folder(), name, result)
            failures += [f"{result['name']}: {result['failure']}"] if "failure" in result else []
    except ModuleNotFoundError as error:
        if "." in error.name:  # a package is there but broken, which is a failure
            raise
        print(f"{error.name} is not installed")
        sys.exit(LACKS_A_PACKAGE)
    if failures:
        sys.exit("; ".join(failures))


if __name__ == "__main__":
    main(sys.argv[1])
