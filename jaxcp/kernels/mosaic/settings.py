"""Tile sizes. They come from compiling and not from timing."""

from jaxcp.kernels.settings import Setting, Settings

# A block's registers hold dk and dv of this width together. Wider ones take a launch each.
MOST_KEY_GRADIENTS = 256

# largest head dim -> (step, stages) of each program. A tile is two warpgroups' 64 rows.
_TABLE = {
    64: ((128, 4), (128, 3), (64, 4)),
    128: ((128, 2), (64, 3), (64, 3)),
    192: ((64, 3), (64, 2), (64, 2)),
    256: ((64, 2), (32, 2), (32, 2)),
}


def padded_dim(dim: int) -> int:
    return next(size for size in _TABLE if size >= dim)


def settings_for(dim: int, has_cap: bool, tuned: Settings | None) -> Settings:
    settings = tuned or Settings(*(Setting(128, step, 8, stages) for step, stages in _TABLE[padded_dim(dim)]))
    if has_cap and padded_dim(dim) == 128:  # the cap's slope needs registers too
        return settings._replace(key_gradients=Setting(128, 32, 8, 4))
    return settings
