"""What a call of attention asks of its kernel, and what the back ends share.

Each folder beside this module defines `BACKENDS` in its `__init__.py`. That file imports the kernel itself only inside
`make`, because not every version of JAX can import every kernel.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxcp.attn.kernels.settings import MAX_HEAD_DIM, Setting
from jaxcp.kernels.operation import Replicas

# Some kernels refuse these options, or need other tiles for them. Each is spelled as an error message names it.
DENSE_BIAS, KEY_BIAS = "a bias that varies over both queries and keys", "a bias for each key"
ALIBI, DROPOUT, FP8, RANGES = "alibi_slopes", "dropout_rate", "quantize", "key_range or query_range"


class Needs(NamedTuple):
    """What a call asks of its kernel."""

    dtype: str
    dim: int
    value_dim: int
    options: tuple[str, ...] = ()  # which of the options above are in use
    has_soft_cap: bool = False
    replicas: Replicas = Replicas()

    @property
    def problem(self) -> str:
        return f"{self.dtype} {self.dim}/{self.value_dim}"

    def beyond(self, *refused: str, max_head_dim: int = MAX_HEAD_DIM, takes_float32: bool = False) -> str | None:
        """Says which of a kernel's limits the call exceeds, or returns None."""
        if (dim := max(self.dim, self.value_dim)) > max_head_dim:
            return f"takes head dims up to {max_head_dim}, not {dim}"
        if self.dtype == "float32" and not takes_float32:
            return "takes bfloat16 and float16, not float32"
        in_use = [option for option in self.options if option in refused]
        return f"does not take {' or '.join(in_use)}" if in_use else None


def triton_variations(setting: Setting, _: bool) -> Iterator[dict[str, Any]]:
    """Yields the changes to try in a kernel that Triton compiles."""
    yield from setting.other_block_sizes() + setting.other_depths()
    if setting.block_own >= 64 and setting.warps >= 8:
        yield {"block_own": setting.block_own // 2, "warps": setting.warps // 2}
