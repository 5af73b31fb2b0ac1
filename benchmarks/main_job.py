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

from jaxcp.data.documents import read_corpus


def run(*overrides: str) -> tuple[float, np.ndarray]:
    """Seconds, and each step's loss and gradient norm."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", f"output_dir={folder}"]
        started = time.perf_counter()
        subprocess.run([*command, *overrides], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return seconds, np.array([(line["loss"], line["grad_norm"]) for line in lines])


def bigram_loss() -> float:
    stream = np.frombuffer(b"".join(read_corpus(None).documents), np.uint8).astype(int)
    pairs = stream[:-1] * 256 + stream[1:]
    return -np.log(np.bincount(pairs)[pairs] / np.bincount(stream[:-1])[stream[:-1]]).mean()


if __name__ == "__main__":
    seconds, ring = run()
    _, alone = run("parallel.context=1", "train.stop_after=20")
    loss_gap, norm_gap = np.abs(ring[:20] - alone).max(0)
    print(f"{len(ring)} steps in {seconds:.0f} s")
    print(f"last 20 steps: {ring[-20:, 0].mean():.3f} nats a byte; a bigram table: {bigram_loss():.3f}")
    print(f"first 20 steps against one device: losses within {loss_gap:.1e}, gradient norms within {norm_gap:.1e}")
