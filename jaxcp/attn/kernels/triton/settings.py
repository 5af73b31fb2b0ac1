"""Tile sizes for each kind of card. Hopper's at dims 64 and 128 were timed, and the others come from compiling."""

from jaxcp.attn.kernels.backend import Setting, Settings, settings_from

# largest head dim -> the fields of `Settings`
_Table = dict[int, tuple[tuple[int, int, int, int], ...]]

_HOPPER: _Table = {
    64: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    192: ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3)),
    256: ((128, 32, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2)),
}
# These fit 100 KiB of shared memory, the least of any card since Ampere.
_OTHERS: _Table = {
    64: ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    128: ((128, 32, 8, 3), (128, 16, 8, 3), (64, 32, 8, 3)),
    192: ((128, 16, 8, 3), (64, 16, 4, 3), (32, 32, 4, 2)),
    256: ((64, 16, 4, 3), (64, 16, 4, 2), (32, 32, 8, 2)),
}


def padded_dim(dim: int) -> int:
    return next(size for size in _HOPPER if size >= dim)


def settings_for(capability: tuple[int, int], dim: int, has_cap: bool) -> Settings:
    table = _HOPPER if capability == (9, 0) else _OTHERS
    settings = settings_from(table[padded_dim(dim)])
    if has_cap and table is _HOPPER and padded_dim(dim) == 128:  # the cap's slope needs registers too
        return settings._replace(key_gradients=Setting(128, 32, 8, 2))
    return settings
