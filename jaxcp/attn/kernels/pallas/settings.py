"""Tile sizes for each kind of card.

Hopper's sizes for 16-bit types were timed on an H100. The others were found by compiling: each is the largest that fits
the card's shared memory and spills no register, with and without GQA, a window and a soft cap. At head
dim 512 some spill.
"""

from jaxcp.attn.kernels.backend import Settings, settings_from
from jaxcp.kernels.cards import AMPERE, SMALLEST_CARD

# Each supported head dim is a power of two or a sum of two. Any other is padded to the next of these.
_DIMS = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 384, 512)


# (bytes per value, largest head dim) -> the fields of `Settings`
_Table = dict[tuple[int, int], tuple[tuple[int, int, int, int], ...]]

_HOPPER: _Table = {
    (2, 64): ((64, 128, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    (2, 128): ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    (2, 192): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 2)),
    (2, 256): ((128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)),
    (4, 64): ((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
    (4, 128): ((64, 32, 4, 3), (64, 16, 4, 3), (32, 32, 4, 2)),
    (4, 192): ((32, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
    (4, 256): ((32, 32, 4, 2), (32, 32, 8, 2), (32, 16, 8, 2)),
    (2, 512): ((64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    (4, 512): ((16, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)),
}
_A100: _Table = {
    (2, 64): ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 4, 3)),
    (2, 192): ((128, 64, 8, 3), (128, 16, 8, 3), (32, 32, 4, 2)),
    (2, 256): ((64, 16, 4, 3), (64, 16, 4, 3), (32, 32, 8, 2)),
    (4, 64): ((64, 32, 4, 3), (64, 32, 4, 3), (64, 16, 4, 3)),
    (4, 128): ((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 8, 2)),
    (4, 192): ((64, 32, 4, 3), (32, 32, 4, 2), (32, 32, 8, 2)),
    (4, 256): ((64, 32, 8, 2), (32, 32, 8, 2), (32, 16, 8, 2)),
    (2, 512): ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2)),
    (4, 512): ((16, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
}
# Cards with 100 KiB of shared memory, the least of any since Ampere.
_SMALL: _Table = {
    (2, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3)),
    (2, 192): ((128, 16, 8, 3), (64, 16, 4, 3), (32, 32, 4, 2)),
    (2, 256): ((64, 16, 4, 3), (64, 16, 4, 3), (32, 32, 8, 2)),
    (4, 64): ((64, 32, 4, 3), (64, 32, 4, 3), (64, 16, 4, 3)),
    (4, 128): ((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 8, 2)),
    (4, 192): ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
    (4, 256): ((32, 16, 8, 2), (32, 16, 4, 2), (32, 16, 8, 2)),
    (2, 512): ((32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2)),
}


def _table_of(capability: tuple[int, int]) -> _Table:
    return {(9, 0): _HOPPER, (8, 0): _A100, (10, 0): _A100, (10, 3): _A100}.get(capability, _SMALL)


def widest_head(capability: tuple[int, int], itemsize: int) -> int:
    return max(dim for size, dim in _table_of(capability) if size == itemsize)


def padded_dim(dim: int) -> int:
    return next(size for size in _DIMS if size >= dim)


def settings_for(
    capability: tuple[int, int], dim: int, itemsize: int, frugal: bool = False, is_plain: bool = True
) -> Settings:
    """`frugal` saves shared memory: it takes the tiles of a wider head on the smallest card, with no prefetch."""
    if frugal:
        smallest = settings_for(SMALLEST_CARD, min(2 * dim, 256), 4) if dim <= 256 else settings_for(AMPERE, dim, 4)
        return Settings(*(setting._replace(stages=1) for setting in smallest))
    table = _table_of(capability)
    fields = next(row for (size, largest), row in table.items() if size == itemsize and largest >= dim)
    settings = settings_from(fields)
    if table is _HOPPER and itemsize == 2 and dim > 64 and not is_plain:  # options such as a soft cap need registers
        return settings._replace(key_gradients=settings.key_gradients.halved())
    return settings


def with_room_for_ranges(settings: Settings, capability: tuple[int, int], dim: int) -> Settings:
    """The ends of a range take shared memory in each stage of the prefetch, and registers in a partial tile."""
    if capability != (9, 0):
        forward, dq, dkv = (setting.halved() for setting in settings)
        return Settings(forward, dq, dkv._replace(warps=8) if dim > 64 else dkv)
    return settings._replace(forward=settings.forward.halved()) if dim > 64 else settings
