"""Seconds from typing a command to its answer: the help, bad configs, and the main job's first step.

python -m benchmarks.start
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
TRAIN = ["train", "--config", "configs/llama_cp4.yaml", "output_dir={folder}/run", "data.cache_dir={folder}/cache"]
# Each command, and the text that answers it.
COMMANDS = {
    "--help": (["--help"], "Usage"),
    "an unknown key": ([*TRAIN, "train.step=3"], "train.step"),
    "a value out of range": ([*TRAIN, "train.steps=-3"], "train.steps"),
    "a layout that the model refuses": ([*TRAIN, "parallel.tensor=7"], "parallel.tensor"),
    "a file that is not there": ([*TRAIN, "data.files=absent.txt"], "absent.txt"),
    "the first step, with no cache": ([*TRAIN, "train.stop_after=1"], "loss"),
}


def seconds_until(answer: str, arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("jaxcp"), *(each.replace("{folder}", folder) for each in arguments)]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            times = [time.perf_counter() for line in process.stdout if answer in line]
    assert times, f"{command} did not answer with {answer!r}"
    return times[0] - started


if __name__ == "__main__":
    for name, (arguments, answer) in COMMANDS.items():
        print(f"{name}: {statistics.median(seconds_until(answer, arguments) for _ in range(ROUNDS)):.2f} s")
