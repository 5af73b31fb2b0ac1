"""JAX_PLATFORMS=cpu python -m benchmarks.together [PART PARTS] [--run NUMBER ...] [--list]"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import jax

from benchmarks.together.checks import CHECKS, Check
from benchmarks.together.cover import Choice, Run, cover
from benchmarks.together.features import GROUPS, write_files
from jaxcp.models.decoder import Decoder

DEVICES = 8


def planned(folder: Path) -> list[tuple[str, Run]]:
    """Returns each run with the name of its check. It prints how many pairs they hold, and why they hold no more."""
    runs = []
    reasons: Counter[str] = Counter()

    @cache
    def refusal(check: str, *choices: Choice) -> str | None:
        try:
            CHECKS[check].accept(dict(choices), folder)
        except ValueError as error:
            return str(error)
        return None

    for name, spaces in GROUPS.items():
        with patch.object(Decoder, "blank", cache(Decoder.blank)):  # the search asks for each model many times
            found = cover(spaces, lambda check, run: refusal(check, *run.items()))
        runs += found.runs
        reasons.update(map(str, found.refused.values()))
        print(f"{name}: {len(found.runs)} runs hold {len(found.met)} pairs, and {len(found.refused)} more are refused")
    print("Why pairs are refused:", *(f"{count:4} {why}" for why, count in sorted(reasons.items())), sep="\n")
    return runs


def passes(check: Check, run: Run, folder: Path) -> bool:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            check.compare(run, folder)
        except Exception:
            print(output.getvalue(), traceback.format_exc(), file=sys.stderr)
            return False
        finally:
            jax.clear_caches()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares runs that pair all features with one device.")
    parser.add_argument("part", type=int, nargs="?", default=0, help="which share of the runs to make, from 0")
    parser.add_argument("parts", type=int, nargs="?", default=1, help="how many shares there are")
    parser.add_argument("--run", type=int, nargs="+", metavar="NUMBER", help="make only these runs")
    parser.add_argument("--list", action="store_true", help="print the runs, and make none")
    options = parser.parse_args()
    os.environ.setdefault("PJRT_NPROC", str(3 * DEVICES))  # pending collectives of several axes each block a thread
    jax.config.update("jax_num_cpu_devices", DEVICES)
    failed = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_files(folder)
        runs = planned(folder)
        numbers = options.run or range(options.part, len(runs), options.parts)
        for number in numbers:
            name, run = runs[number]
            started = time.process_time()
            verdict = "listed" if options.list else "ok" if passes(CHECKS[name], run, folder) else "FAILED"
            failed += [number] if verdict == "FAILED" else []
            values = " ".join(f"{feature}={value}" for feature, value in run.items())
            print(f"{number:3} {verdict:6} {time.process_time() - started:3.0f} s  {name}: {values}", flush=True)
    if failed:
        sys.exit(f"{len(failed)} of {len(numbers)} runs failed; repeat them with --run {' '.join(map(str, failed))}")


if __name__ == "__main__":
    main()
