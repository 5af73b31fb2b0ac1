"""The reader of what a ring's hop writes, on a program small enough to count by hand."""

import pytest

from tests.instruments.ring_hop import writes_in

PROGRAM = """HloModule step

%wrapper (p: u16[8]) -> f32[8] {
  ROOT %kernel = f32[1048576]{0} custom-call(%p), custom_call_target="mosaic_gpu_v2"
}

%sum (p: f32[8]) -> f32[8] {
  ROOT %inner = f32[1048576]{0} add(%p, %p)
}

%there (state: u16[8]) -> u16[8] {
  %sent = ((u16[1048576]{0}), u16[1048576]{0}) collective-permute-start(%state), metadata={op_name="jvp(run)"}
  %wrapped = f32[1048576]{0} fusion(%state), kind=kCustom, calls=%wrapper
  %arrived = u16[1048576]{0} collective-permute-done(%sent)
  ROOT %moved = u16[1048576]{0} copy(%arrived)
}

%back (state: u16[8]) -> u16[8] {
  %passed = u16[1048576]{0} collective-permute(%state), metadata={op_name="transpose(jvp(run))"}
  %view = f32[524288]{0} bitcast(%passed)
  ROOT %sums = (f32[1024,1024]{1,0}, /*index=1*/pred[1048576]{0}) fusion(%view), kind=kLoop, calls=%sum
}

ENTRY %main (x: u16[8]) -> u16[8] {
  %first = u16[8]{0} while(%x), body=%there
  ROOT %second = u16[8]{0} while(%first), body=%back
}
"""


def test_a_hop_counts_copies_and_fusions_but_no_kernel_exchange_or_view():
    found = [(write.hop, write.operation, write.mib) for write in writes_in(PROGRAM)]
    assert found == [("forward", "moved", 2), ("backward", "sums", 5)]
    two_hops = PROGRAM.replace("  %view =", "  %again = u16[8]{0} collective-permute(%passed)\n  %view =")
    assert [write.mib for write in writes_in(two_hops)] == [2, 2.5]
    with pytest.raises(ValueError, match="one forward and one backward loop"):
        writes_in(PROGRAM.replace("body=%back", "body=%sum"))
