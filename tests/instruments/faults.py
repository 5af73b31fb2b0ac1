"""Kills a run at random moments until it ends, and compares its last checkpoint with an unbroken run's."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

STEPS_PER_KILL = 12


def start(folder: Path, name: str, steps: int) -> subprocess.Popen:
    settings = f"output_dir={folder / name}", f"train={{steps: {steps}, compile_cache: {folder}/compiled}}"
    small = "data.seq_len=128", "parallel={fsdp: 2, context: 2}", "checkpoint.every=2"
    command = [sys.executable, "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", *settings, *small]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def history(run: Path) -> list[tuple[int, float, float]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line["grad_norm"]) for line in lines]


def kill_at_random(process: subprocess.Popen, run: Path, rng: random.Random, at_start: bool) -> str:
    """Returns what it was doing."""

    def saved() -> set[str]:
        return {path.name for path in run.glob("checkpoints/*") if path.name.isdecimal()}

    before = saved()
    while not at_start and saved() <= before and process.poll() is None:
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 6 if at_start else 0.3))
    if process.poll() is not None:
        raise RuntimeError(f"the run ended by itself, with code {process.returncode}")
    process.kill()
    process.wait()
    return "starting" if saved() == before else "saving" if any(run.glob("checkpoints/*-tmp*")) else "stepping"


def survive(folder: Path, kills: int, seed: int = 0) -> Counter[str]:
    rng, steps = random.Random(seed), STEPS_PER_KILL * (kills + 2)
    moments = Counter(
        kill_at_random(start(folder, "killed", steps), folder / "killed", rng, at_start=kill % 5 == 2)
        for kill in range(kills)
    )
    names = "killed", "unbroken"
    for name in names:
        if code := start(folder, name, steps).wait():
            raise RuntimeError(f"the {name} run failed with code {code}")
    states = (
        jax.tree.leaves(orbax.load(folder / name / f"checkpoints/{steps}", _on_host(folder, steps))) for name in names
    )
    for killed, unbroken in zip(*states, strict=True):
        np.testing.assert_equal(killed.tobytes(), unbroken.tobytes())
    np.testing.assert_equal(history(folder / "killed"), history(folder / "unbroken"))
    return moments


def _on_host(folder: Path, step: int) -> dict:
    saved = orbax.metadata(folder / f"unbroken/checkpoints/{step}").metadata
    return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), saved)
