"""Kills a run at random moments until it ends, and compares its last checkpoint with an unbroken run's.

JAX_PLATFORMS=cpu python -m benchmarks.faults
"""

import argparse
import tempfile
from pathlib import Path

from tests.instruments.faults import survive

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    with tempfile.TemporaryDirectory() as scratch:
        moments = survive(Path(scratch), parser.parse_args().kills)
    print(f"killed while {dict(moments)}; the weights, the optimizer and every loss are bit-identical")
