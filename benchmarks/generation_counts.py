"""Counts the memory of generation and the work in a step of decoding, as compiled for H100s. It needs no GPU.

Each case is one batch in bfloat16. The figures are those of one card:

  8b_2m     Llama 3 8B on 8 cards, after a prompt of 2,097,152 tokens
  1b_32k    Llama 3.2 1B on one card, after 32,768 tokens
  groups    4 of its layers, with 64 prompts of 1,024 tokens and 8 samples of each
  experts   4 layers of Qwen3-30B-A3B, with 8 samples after 32,768 tokens
  mla       4 layers of DeepSeek-V3 on 8 cards, with 8 samples after 131,072 tokens
  windows   6 layers of Gemma 3 4B on 2 cards, with 4 prompts of 32,768 tokens and 8 samples of each
  deltanet  4 layers of Qwen3.5-9B, with the same cards and prompts
  cpu       tiny models on CPU devices: a step's traffic, and the bytes of the real caches

JAX_PLATFORMS=cpu python -m benchmarks.generation_counts [--only CASE,...] [--largest ROWS]
"""

import argparse
from collections.abc import Iterator

import jax

from jaxcp._terminal import table
from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.cluster import Cluster
from jaxcp.tools.generation_estimate import Demand, GenerationEstimate
from jaxcp.tools.generation_programs import GenerationPrograms
from tests.instruments.generation_counts import (
    CASES,
    DecodeCounts,
    Generation,
    bytes_held,
    bytes_sent_in_a_step,
    count_decode_step,
    on_cpus,
)


def figures(case: Generation, programs: GenerationPrograms, counts: DecodeCounts) -> dict[str, str]:
    demand = Demand(case.prompts, case.length, case.samples, case.new_tokens)
    estimate = GenerationEstimate(programs.layout, programs.shape, demand, Cluster(CARDS["h100"], case.cards))
    memory = estimate.memory
    stored = programs.decoding_weights.memory_analysis().argument_size_in_bytes
    sizes = {
        "GiB of stored weights": stored,
        "  of the copy that decoding reads": memory.weights,
        "  of the cache": memory.prompts + memory.answers,
        **{f"  in all during {name}": stored + size for name, size in programs.moments()._asdict().items()},
        "  in all by `jaxcp plan`": stored + sum(memory),
    }
    return {title: f"{size / 2**30:.2f}" for title, size in sizes.items()} | {
        "GB in a step": f"{counts.bytes / 1e9:.2f}",
        "  over the weights and the cache": f"{counts.bytes / counts.needed_bytes:.3f}",
        "MB outside products and kernels": f"{counts.other_bytes / 1e6:.0f}",
        "MB around the loop, for 32 steps": f"{counts.bytes_around_the_loop / 1e6:.1f}",
        "launches in a step": f"{counts.launches:,}",
        "  of them collectives": f"{counts.collectives:,}",
        "estimated ms in a step": f"{1e3 * counts.seconds:.2f}",
        "  by `jaxcp plan`": f"{1e3 * estimate.step_seconds:.2f}",
    }


def largest(counts: DecodeCounts, rows: int) -> Iterator[str]:
    """Lists the operations outside products and kernels that move the most. A copy would be among them."""
    others = sorted((each for each in counts.operations if each.kind == "other"), key=lambda each: -each.bytes)
    return table([[each.name, f"{each.bytes / 1e6:.1f} MB", str(each.results[0])] for each in others[:rows]])


def on_cpu_devices() -> Iterator[str]:
    layout = on_cpus("llama_tiny", sequence=4)
    for length in (8192, 81_920):
        sent = bytes_sent_in_a_step(layout, layout.shape(1, length, 1, 64))
        yield f"After {length:,} tokens, each of 4 CPU devices sends {sent:,.0f} bytes in a step."
    one, eight = (sum(bytes_held(layout, layout.shape(1, 8192, samples, 64))[1:]) for samples in (1, 8))
    yield f"After 8,192 tokens, 8 samples of 64 tokens take {eight / one:.3f} times the cache of one."
    layout = on_cpus("mistral_7b", sequence=4, sliding_window=128)
    short, long = (bytes_held(layout, layout.shape(1, length, 1, 64)).prompts for length in (128, 8192))
    yield f"With windows of 128, a prompt of 8,192 tokens takes {long / short:.3f} times the cache of one of 128."


def main() -> None:
    known = [*CASES, "cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="CASE,...", default=",".join(known))
    parser.add_argument("--largest", metavar="ROWS", type=int, default=0, help="List the largest other operations.")
    arguments = parser.parse_args()
    names = arguments.only.split(",")
    if unknown := [name for name in names if name not in known]:
        parser.error(f"--only holds {unknown[0]!r}, which is not a case; use some of {', '.join(known)}.")
    jax.config.update("jax_num_cpu_devices", 4)

    columns = {}
    for name in filter(CASES.__contains__, names):
        programs = CASES[name].programs()
        counts = count_decode_step(programs)
        columns[name] = figures(CASES[name], programs, counts)
        if arguments.largest > 0:
            print(f"{name}:", *largest(counts, arguments.largest), "", sep="\n", flush=True)
    if columns:
        titles = next(iter(columns.values()))
        rows = [[title, *(column[title] for column in columns.values())] for title in titles]
        print(*table([[f"JAX {jax.__version__}", *columns], *rows]), sep="\n")
    if "cpu" in names:
        print(*on_cpu_devices(), sep="\n")


if __name__ == "__main__":
    main()
