"""Reads what the user has set in XLA's environment variables."""

import contextlib
import math
import os
import re
from pathlib import Path

from jaxcp._errors import InputError

_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DETERMINISM = "xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"


def xla_flags() -> dict[str, str]:
    """Returns the last value of each flag. A flag that is given with no value has the empty string."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    if text and not text.startswith("--"):  # XLA then takes it for the name of a file of flags
        text = Path(text).read_text(errors="replace")
    return dict(re.findall(r"""--(\w+)=?["']?([^\s"']*)""", text))


def asks_for_determinism() -> bool:
    """Whether XLA is told to give the same bits in every run on a GPU."""
    flags = xla_flags()
    return any(flags[name].lower() in ("", "true", "1") for name in _DETERMINISM if name in flags)


def memory_fraction() -> float | None:
    """Returns the part of each card's memory that JAX is told to take, under either of that variable's names."""
    names = [name for name in (_FRACTION, _OLD_FRACTION) if os.environ.get(name)]
    if not names:
        return None
    if len(names) > 1:
        raise InputError(f"{_FRACTION} and {_OLD_FRACTION} are both set, which JAX refuses; unset the second.")
    text = os.environ[names[0]]
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{names[0]}={text!r} must be a fraction of a card's memory, such as 0.92; correct it.")
