"""Reads, from a program compiled for GPUs, which exchanges run beside an attention kernel."""

import re
from typing import NamedTuple

_KERNEL = r"custom-call\(.*(jaxcp_|mosaic_gpu|triton_kernel)"


class Exchange(NamedTuple):
    name: str  # what a strategy passes, such as "keys" or "sums"; empty for any other exchange
    is_backward: bool
    spans_kernel: bool


def exchanges(hlo: str) -> list[Exchange]:
    """Every collective permute. A compiled program lists each computation in the order in which it runs."""
    found = []
    lines = hlo.splitlines()
    # A kernel that reads a slice may be wrapped with it in a computation of its own.
    wrappers = [each.split()[0] for each in hlo.split("\n\n") if each.startswith("%") and re.search(_KERNEL, each)]
    runs_kernel = "|".join([_KERNEL, *(rf" fusion\(.*calls={re.escape(name)}(,|$)" for name in wrappers)])
    for number, line in enumerate(lines):
        if started := re.match(r"\s*(?:ROOT )?(%\S+) = .* collective-permute(-start)?\(", line):
            name = re.search(r"pass_(\w+)", line)
            in_flight = []
            if started[2]:
                done = re.compile(rf"collective-permute-done\([^)]*{re.escape(started[1])}\)")
                in_flight = lines[number : next(i for i in range(number, len(lines)) if done.search(lines[i]))]
            spans_kernel = any(re.search(runs_kernel, other) for other in in_flight)
            found.append(Exchange(name[1] if name else "", "transpose(" in line, spans_kernel))
    return found
