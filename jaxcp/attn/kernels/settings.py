"""The tile sizes and launch settings of a GPU kernel's three programs: the forward pass, dq, and dk with dv.

A tile of scores is `block_q` queries by `block_kv` keys. Each instance of a program owns one block of tokens of one
side, and loops over blocks of the other side. The forward and dq programs own queries, so their `block_own` is
`block_q` and their `block_other` is `block_kv`. The program for dk and dv owns keys, so there it is the other way
round.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxcp.attn.kernels.contract import Kernel, Keys, Queries, Scoring
from jaxcp.attn.schedule import Tiling

MAX_HEAD_DIM = 256  # every kernel takes this on every card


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

    def tilings(self) -> list[Tiling]:
        return [self.tiling(program) for program in self._fields]


class Tunable(Kernel, Protocol):
    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        """Returns the settings with which the kernel runs this call."""


def settings_from(rows: Sequence[Sequence[Any]]) -> Settings:
    return Settings(*(Setting(*row) for row in rows))
