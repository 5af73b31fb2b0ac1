"""The sizes of the Mosaic decode kernel's blocks, and the number of parts into which it splits a row's keys.

They come from reckoning and from compiling, and not from timing. An H100 copies about 3 TB/s with a latency below a
microsecond, so each of its 132 multiprocessors needs at most 23 KB in flight. From head dim 64 on, a block there has at
least 32 KiB in flight while it computes on a further stage. Where two blocks share a multiprocessor, one multiplies
while the other exponentiates.
"""

from typing import NamedTuple

from jaxcp._arrays import ceil_div
from jaxcp.kernels.cards import AMPERE, HOPPER, Capability, shared_kib
from jaxcp.ops.decode.contract import DecodeCall

ROWS = 64  # of a warpgroup's products; those past its queries are computed and dropped
LONGEST_STEP = 64
MOST_COLUMNS = 256  # of the output, in a warpgroup's registers
STORED_COLUMNS = 16  # of the output, which pass through shared memory at a time
_ROWS_OF_A_COPY = 8  # a copy into shared memory starts at a multiple of this
_MOST_STAGES = 4
_LONGEST_PART = 4096  # keys; this bounds how long a lone long row keeps a few blocks busy while the others idle
# Only the last wave of blocks depends on these, so a card of the same generation with fewer loses little.
_MULTIPROCESSORS = {AMPERE: 108, HOPPER: 132, (10, 0): 148, (10, 3): 148}


class Setting(NamedTuple):
    """A block has a warpgroup for each of its groups of queries, or one for each of its spans of the value dims."""

    group_size: int  # the queries in a group
    groups: int
    spans: int
    tiles: int  # how many blocks read the same keys, because one does not hold all their queries
    step: int  # the keys in a stage
    stages: int
    resident: int  # how many blocks share a multiprocessor

    @property
    def warpgroups(self) -> int:
        return self.groups * self.spans

    @property
    def padded_queries(self) -> int:
        return self.tiles * self.groups * self.group_size


def setting_for(capability: Capability, call: DecodeCall, queries: int) -> Setting | None:
    """Returns the first setting whose shared memory holds two stages, or None if there is none."""
    spans = ceil_div(call.value_dim, MOST_COLUMNS)
    groups = 2 if queries > ROWS and spans == 1 and capability == HOPPER else 1
    warpgroups = groups * spans
    tiles = ceil_div(queries, groups * ROWS)
    group_size = _ROWS_OF_A_COPY * ceil_div(queries, tiles * groups * _ROWS_OF_A_COPY)

    fixed_bytes = 2 * groups * ROWS * call.dim + 4 * warpgroups * ROWS * STORED_COLUMNS
    key_bytes = 2 * (call.dim if call.values_are_in_keys else call.dim + call.value_dim)
    most_stages = _MOST_STAGES if capability >= HOPPER else 2
    for resident in (2, 1) if warpgroups == 1 else (1,):  # the registers hold two warpgroups
        room = ((shared_kib(capability) + 1) // resident - 2) * 1024  # the driver and the barriers take the rest
        for step in _steps(capability, call):
            stages = min(most_stages, (room - fixed_bytes) // (step * key_bytes))
            if stages >= 2:
                return Setting(group_size, groups, spans, tiles, step, stages, resident)
    return None


def _steps(capability: Capability, call: DecodeCall) -> tuple[int, ...]:
    """`mma.sync` holds its operands in registers too, so with wide values it has room only for a short step."""
    return (LONGEST_STEP, 32) if capability == HOPPER or call.value_dim <= 128 else (16,)


def head_multiple(capability: Capability, call: DecodeCall) -> int:
    """Returns what the keys' dims, and those of each span of the values, must be a multiple of."""
    if capability != HOPPER:  # `cp.async` copies 16 rows only if they are a multiple of 128 wide
        return 64 if call.value_dim <= 128 else 128
    # A slice of the values takes whole tiles of shared memory, which are up to 64 dims wide.
    return 64 if call.values_are_in_keys or call.value_dim > MOST_COLUMNS else 16


def parts_for(capability: Capability, setting: Setting, heads: int, slots: int) -> int:
    """Returns as many parts as fill whole waves of blocks. `heads` counts the KV heads of all rows."""
    wave = setting.resident * _MULTIPROCESSORS.get(capability, _MULTIPROCESSORS[HOPPER])
    blocks_of_a_part = heads * setting.tiles
    waves = ceil_div(blocks_of_a_part * slots, _LONGEST_PART * wave)
    most = ceil_div(slots, setting.step * setting.stages)
    return max(1, min(waves * wave // blocks_of_a_part, most))
