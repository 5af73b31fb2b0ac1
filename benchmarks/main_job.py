"""The main job from start to exit, and its first steps beside the same job on one device.

python -m benchmarks.main_job
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxcp.data.corpus import ids_of
from tests.instruments.corpus import standard_library


def run(*overrides: str) -> tuple[float, np.ndarray]:
    """Seconds, and each step's loss, gradient norm, wait for data and seconds. It starts with no cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", f"output_dir={folder}"]
        started = time.perf_counter()
        subprocess.run([*command, f"data.cache_dir={folder}/cache", *overrides], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return seconds, np.array(
            [[line[name] for name in ("loss", "grad_norm", "data_wait_seconds", "seconds")] for line in lines]
        )


def bigram_loss() -> float:
    stream = ids_of(standard_library().training[0].rows.corpus.tokens)
    pairs = stream[:-1] * 256 + stream[1:]
    return -np.log(np.bincount(pairs)[pairs] / np.bincount(stream[:-1])[stream[:-1]]).mean()


if __name__ == "__main__":
    seconds, ring = run()
    _, alone = run("parallel.context=1", "train.stop_after=20")
    loss_gap, norm_gap = np.abs(ring[:20] - alone).max(0)[:2]
    print(f"{len(ring)} steps in {seconds:.0f} s")
    print(f"waiting for data: {ring[:, 2].sum() / ring[1:, 3].sum():.2%} of the steps' time after the compile")
    print(f"last 20 steps: {ring[-20:, 0].mean():.3f} nats a byte; a bigram table: {bigram_loss():.3f}")
    print(f"first 20 steps against one device: losses within {loss_gap:.1e}, gradient norms within {norm_gap:.1e}")
