"""The file in which `jaxcp doctor --tune` records the kernels that passed on a card, and their times."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from jaxcp._compat import coordination_client
from jaxcp._errors import InputError
from jaxcp.storage.files import cache_home, read_json, whole_or_nothing, write_json

FORMAT = 1
_PACKAGES = "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "jax-triton", "triton"
# The files of the package on which the tuned kernels' machine code depends.
_SOURCES = (
    *("attn/kernels/**/*.py", "kernels/mosaic/*.py"),
    *("attn/block_map.py", "attn/fp8.py", "attn/masks.py", "attn/schedule.py"),
)

Rows = Sequence[Sequence[Any]]  # a kernel's settings, with one row for each of its programs
Tuning = dict[str, dict[str, Rows | None]]  # it maps each problem to the kernels that passed, with the fastest first


class Timed(NamedTuple):
    settings: Rows | None  # None: the shipped ones
    seconds: float


def path_for(card: str) -> Path:
    return cache_home() / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


@cache
def versions() -> dict[str, str]:
    """Returns the version of everything that a kernel's machine code depends on, including a hash of its source."""
    found: dict[str, str] = {}
    for name in _PACKAGES:
        for package in metadata.distributions(name=name):
            found.setdefault(name, package.version)
    sources = [path for pattern in _SOURCES for path in sorted(Path(__file__).parents[1].glob(pattern))]
    return found | {"kernels": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]}


_agreed: dict[str, Tuning] = {}


def tuning_for(card: str) -> Tuning:
    """Several processes must choose the same kernel, so they use no tuning until `agree` has compared their files."""
    return _agreed.get(card, {}) if coordination_client()[2] > 1 else read_tuning(card)


def agree(card: str, exchange: Callable[[str], list[str]]) -> bool:
    """Says whether all processes have the same tuning, which they then use. `exchange` gathers a value from all."""
    local = read_tuning(card)
    is_same = len(set(exchange(json.dumps(local)))) == 1
    _agreed[card] = local if is_same else {}
    return is_same


@cache
def read_tuning(card: str) -> Tuning:
    try:
        return {name: _ranked(kernels) for name, kernels in _read_entries(card).items()}
    except (InputError, OSError) as error:
        cause = str(error).partition(";")[0]
    except (KeyError, TypeError, ValueError, AttributeError):
        cause = f"{str(path_for(card))!r} is damaged"
    warnings.warn(f"{cause}, so it is ignored; `jaxcp doctor --tune` writes it anew.", stacklevel=2)
    return {}


def _read_entries(card: str) -> dict[str, Any]:
    if not (path := path_for(card)).exists():
        return {}
    content = read_json(path)
    if content["checksum"] != _checksum(content["entries"]):
        raise ValueError
    saved = {"format": content["format"], "card": content["card"], **content["versions"]}
    present = {"format": FORMAT, "card": card, **versions()}
    if stale := [f"{key} {saved.get(key)}" for key in saved | present if saved.get(key) != present.get(key)]:
        raise InputError(f"{str(path)!r} was made with {' and '.join(stale)}, and that has changed")
    return content["entries"]


def _checksum(entries: Any) -> str:
    """It detects tiles that were edited by hand, and so were never checked."""
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:12]


def _ranked(kernels: dict[str, Any]) -> dict[str, Rows | None]:
    fastest_first = sorted(kernels, key=lambda name: kernels[name]["seconds"])
    return {name: kernels[name]["settings"] for name in fastest_first}


def record(card: str, problem: str, kernels: dict[str, Timed]) -> None:
    """Stores one problem's results. The entries of other problems are kept, unless they are out of date."""
    with warnings.catch_warnings(action="ignore"):
        entries = _read_entries(card) if read_tuning(card) else {}
    entries[problem] = {name: timed._asdict() for name, timed in kernels.items()}
    content = {"format": FORMAT, "card": card, "versions": versions(), "entries": entries}
    with whole_or_nothing(path_for(card)) as new:
        write_json(new, content | {"checksum": _checksum(entries)})
    read_tuning.cache_clear()
