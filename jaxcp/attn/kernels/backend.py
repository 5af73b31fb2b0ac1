"""What the back ends share: what a call asks of its kernel, and the settings with which its programs are launched.

Each back end beside this module defines `BACKENDS`. A GPU's back end does so in its `__init__.py`, which imports the
kernel itself only inside `make`, because not every version of JAX can import every kernel.

A GPU kernel has three programs: the forward pass, dq, and dk with dv. A tile of scores is `block_q` queries by
`block_kv` keys. Each instance of a program owns one block of tokens of one side, and loops over blocks of the other
side. The forward and dq programs own queries, so their `block_own` is `block_q` and their `block_other` is `block_kv`.
The program for dk and dv owns keys, so there it is the other way round.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jaxcp.attn.kernels.contract import Kernel, Keys, Queries, Scoring
from jaxcp.attn.schedule import Tiling
from jaxcp.kernels.operation import Replicas

MAX_HEAD_DIM = 256  # every kernel takes this on every card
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


class Setting(NamedTuple):
    """The setting of one program."""

    block_own: int
    block_other: int
    warps: int
    stages: int  # how many blocks of the other side are prefetched
    stores_by_tma: bool = False  # whether TMA writes `mosaic`'s 16-bit results; only tuning turns it on

    @property
    def warpgroups(self) -> int:
        """The number of warpgroups that compute."""
        return self.warps // 4

    def blocks(self, owns_keys: bool = False) -> tuple[int, int]:
        """Returns `(block_q, block_kv)`."""
        return (self.block_other, self.block_own) if owns_keys else (self.block_own, self.block_other)

    def halved(self) -> "Setting":
        """Halves the tile. A matrix product needs at least 16 tokens on each side."""
        if self.block_other > 16:
            return self._replace(block_other=self.block_other // 2)
        return self._replace(block_own=max(16, self.block_own // 2))

    def other_block_sizes(self) -> list[dict[str, Any]]:
        return [{"block_other": size} for size in (self.block_other // 2, 2 * self.block_other) if size >= 16]

    def other_depths(self) -> list[dict[str, Any]]:
        return [{"stages": count} for count in (self.stages - 1, self.stages + 1) if count > 1]


class Settings(NamedTuple):
    forward: Setting
    query_gradient: Setting
    key_gradients: Setting

    @property
    def backward_blocks(self) -> tuple[int, int]:
        """The larger `block_q` and `block_kv` of the two backward programs. The smaller ones divide them."""
        dq, dkv = self.query_gradient.blocks(), self.key_gradients.blocks(owns_keys=True)
        return max(dq[0], dkv[0]), max(dq[1], dkv[1])

    def tiling(self, program: str) -> Tiling:
        setting, owns_keys = getattr(self, program), program == "key_gradients"
        multiples = setting.blocks() if program == "forward" else self.backward_blocks
        block_q, block_kv = setting.blocks(owns_keys)
        return Tiling(block_q, block_kv, owns_keys, multiples)


class Tunable(Kernel, Protocol):
    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        """Returns the settings with which the kernel runs this call."""

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        return list(map(self.tiles(queries, keys, scoring).tiling, Settings._fields))


def settings_from(rows: Sequence[Sequence[Any]]) -> Settings:
    return Settings(*(Setting(*row) for row in rows))


def triton_variations(setting: Setting, _: bool) -> Iterator[dict[str, Any]]:
    """Yields the changes to try in a kernel that Triton compiles."""
    yield from setting.other_block_sizes() + setting.other_depths()
    if setting.block_own >= 64 and setting.warps >= 8:
        yield {"block_own": setting.block_own // 2, "warps": setting.warps // 2}
