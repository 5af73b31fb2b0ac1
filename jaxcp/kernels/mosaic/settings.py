"""Tile sizes, timed on an H100 at head dims of 64, 128, 192/128 and 256."""

from jaxcp.kernels.settings import Setting, Settings

# A warpgroup's registers hold dk and dv, or q and dout, of this width together.
MOST_IN_REGISTERS = 256

# the most that the widths of a key and a value add up to -> (step, stages) of each program
_TABLE = {
    128: ((128, 4), (128, 3), (128, 3)),
    256: ((128, 2), (64, 3), (64, 4)),
    320: ((128, 2), (64, 2), (64, 2)),
    384: ((64, 3), (64, 2), (64, 2)),
    512: ((64, 2), (32, 2), (32, 2)),
}


def padded_dim(dim: int) -> int:
    return dim + -dim % 64


def settings_for(dim: int, value_dim: int, has_cap: bool, tuned: Settings | None) -> Settings:
    """A tile is two warpgroups' 64 rows."""
    width = padded_dim(dim) + padded_dim(value_dim)
    row = next(row for most, row in _TABLE.items() if most >= width)
    if padded_dim(value_dim) > 192:  # the output leaves no registers for a longer step
        row = _TABLE[max(width, 384)][0], *row[1:]
    settings = tuned or Settings(*(Setting(128, step, 8, stages) for step, stages in row))
    if has_cap and width <= MOST_IN_REGISTERS:  # the cap's slope needs registers too
        return settings._replace(key_gradients=Setting(128, 64 if width <= 128 else 32, 8, 4))
    return settings
