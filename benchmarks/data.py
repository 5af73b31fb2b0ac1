"""Measures the data path: the speed and memory of tokenising, packing, and the time to a late step's batch.

JAX_PLATFORMS=cpu python -m benchmarks.data
"""

import itertools
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from jaxcp.data.inspection import shares
from jaxcp.data.listing import list_files
from jaxcp.data.packing import pack
from jaxcp.data.prefetch import Prefetch
from jaxcp.hf.repository import open_repository
from jaxcp.hf.tokenizer import Bytes, Tokenizer, open_tokenizer
from jaxcp.tools.timing import race
from tests.instruments.corpus import open_data, standard_library

MODEL, ROW = "HuggingFaceTB/SmolLM2-135M", 32_768


def library_texts() -> list[str]:
    return [path.read_text() for path in list_files(None, "").paths]


def as_records(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def prepare(path: Path, tokenizer: Tokenizer) -> None:
    with tempfile.TemporaryDirectory() as cache:
        open_data(tokenizer, files=str(path), cache_dir=cache, seq_len=ROW)


def seconds_and_peak(path: Path) -> tuple[float, float]:
    tokenizer, started = open_tokenizer(MODEL), time.perf_counter()
    prepare(path, tokenizer)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return time.perf_counter() - started, int(peak) / 1024


def in_a_new_process(path: Path) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(seconds_and_peak, (path,))


def rates(folder: Path, texts: list[str]) -> Iterator[str]:
    ours = open_tokenizer(MODEL)
    theirs = tokenizers.Tokenizer.from_file(str(open_repository(MODEL).folder / "tokenizer.json"))
    short = [text[start : start + 500] for text in texts for start in range(0, len(text), 500)]
    for name, documents in [("whole files", texts), ("records of 500 characters", short)]:
        path = as_records(folder / "rate.jsonl", documents)
        seconds = race({"ours": partial(prepare, path, ours), "theirs": partial(_encode, theirs, documents)}, 3)
        speed = sum(map(len, documents)) / seconds["ours"] / 1e6
        yield f"{name}: {speed:.1f} M characters/s, {seconds['theirs'] / seconds['ours']:.2f} x encode_batch's rate"


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> None:
    tokenizer.encode_batch(texts)


def growth(folder: Path, texts: list[str]) -> Iterator[str]:
    once, tenfold = (in_a_new_process(as_records(folder / "grown.jsonl", texts * count)) for count in (1, 10))
    yield f"{sum(map(len, texts)) / 1e6:.0f} MB: {once[0]:.1f} s, peak {once[1]:.0f} MiB"
    yield f"10 times that: {tenfold[0] / once[0]:.1f} x the time, {tenfold[1] / once[1]:.2f} x the peak"
    with (folder / "one.txt").open("w") as file:
        for text in itertools.takewhile(lambda _: file.tell() < 10**8, itertools.cycle(texts)):
            file.write(text)
    yield "one document of 100 MB: {:.0f} s, peak {:.0f} MiB".format(*in_a_new_process(folder / "one.txt"))


def conversations(folder: Path, texts: list[str]) -> Iterator[str]:
    """Many short turns are the hard case, since each answer must be found."""
    tokenizer, text = open_tokenizer(f"{MODEL}-Instruct"), "".join(texts)
    jobs = {}
    for count in (2_000, 20_000):
        turns = zip(itertools.cycle(("user", "assistant")), range(0, 200 * count, 200))
        messages = [{"role": role, "content": f"{text[start : start + 199]}."} for role, start in turns]
        (path := folder / f"{count}.jsonl").write_text(json.dumps({"messages": messages}))
        jobs[f"{count}"] = partial(prepare, path, tokenizer)
    short, long = race(jobs, 5).values()
    yield f"a conversation of 2,000 turns: {short:.2f} s; of 20,000: {long / short:.1f} x the time"


def packing() -> Iterator[str]:
    for tokenizer in (Bytes(), open_tokenizer(MODEL)):
        padding = shares(open_data(tokenizer, seq_len=ROW).training[0].rows)["of the rows is padding"]
        yield f"the standard library in {tokenizer.name}: {padding:.2%} padding"
    for count in (10**6, 10**7):
        lengths, started = 2 + np.random.default_rng(0).lognormal(6.5, 1.5, count).astype(int), time.perf_counter()
        pack(lengths, ROW, "best_fit")
        yield f"{count:,} long-tailed documents: packed in {time.perf_counter() - started:.1f} s"


def resuming() -> Iterator[str]:
    def first_batch(step: int) -> None:
        with Prefetch(standard_library(batch_size=8).batches(seed=0).read, range(step, 2**31 - 1)) as ready:
            ready.take()

    seconds = race({"early": partial(first_batch, 10), "late": partial(first_batch, 10**6)}, 21)
    ratio = seconds["late"] / seconds["early"]
    yield f"from the files to step 1,000,000's batch: {seconds['late']:.3f} s, {ratio:.2f} x step 10's"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for line in itertools.chain(
            *(f(Path(scratch), library_texts()) for f in (rates, growth, conversations)), packing(), resuming()
        ):
            print(line, flush=True)
