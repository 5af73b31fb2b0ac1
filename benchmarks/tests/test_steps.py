"""The card command's train steps and their profiles, without a card."""

import jax
import pytest
from jax.profiler import ProfileData

from benchmarks.card.profile import describe, kernel_times, totals
from benchmarks.card.steps import beside
from benchmarks.gpu_train import profiled
from tests.instruments.launches import Launch
from tests.instruments.step_counts import Seconds, StepCounts

# The first stream has two runs of a fusion with a product, a kernel of cuBLAS and one of jaxcp. The second has a copy.
TRACE_OF_A_CARD = """
planes {
  name: "/device:GPU:0"
  lines {
    id: 1  name: "Stream #13(Compute)"
    events { metadata_id: 1  duration_ps: 3000000000  stats { metadata_id: 1  str_value: "fusion.1" } }
    events { metadata_id: 1  duration_ps: 1000000000  stats { metadata_id: 1  str_value: "fusion.1" } }
    events { metadata_id: 2  duration_ps: 2000000000  stats { metadata_id: 1  str_value: "command_buffer" } }
    events { metadata_id: 3  duration_ps: 3000000000 }
  }
  lines { id: 2  name: "Stream #14(MemcpyD2D)"  events { metadata_id: 4  duration_ps: 1000000000 } }
  lines { id: 3  name: "XLA Ops"  events { metadata_id: 1  duration_ps: 4000000000 } }
  event_metadata { key: 1  value { id: 1  name: "fusion_1" } }
  event_metadata { key: 2  value { id: 2  name: "nvjet_tst_128x256" } }
  event_metadata { key: 3  value { id: 3  name: "jaxcp_forward_mosaic_gpu_kernel" } }
  event_metadata { key: 4  value { id: 4  name: "MemcpyD2D" } }
  stat_metadata { key: 1  value { id: 1  name: "hlo_op" } }
}
planes {
  name: "/host:CPU"
  lines { name: "main"  events { metadata_id: 1  duration_ps: 9000000000 } }
  event_metadata { key: 1  value { id: 1  name: "fusion.1" } }
}
"""


def test_a_profile_sums_the_streams_of_the_card_by_kernel_and_by_kind():
    product = Launch("fusion.1", "dot", "product", 2, 0, 0, (), (), "jvp()/dot_general", is_in_open_loop=False)
    times = kernel_times(ProfileData.from_text_proto(TRACE_OF_A_CARD), [product], "gpu")
    assert times[0] == ("fusion_1", "product", 2, pytest.approx(0.004), "jvp()/dot_general")
    sums = [(each.kind, each.launches, round(1e3 * each.seconds, 6)) for each in totals(times)]
    assert sums == [("product", 3, 6), ("kernel", 1, 3), ("other", 1, 1)]
    assert list(describe(times))[1].split() == ["products", "product", "6.00", "60.0%", "3"]


def test_a_trace_with_no_kernel_is_a_failure(tmp_path):
    counts = StepCounts([], "layer", 0, 0, 1, 1, 1, Seconds(0, 0, 0))
    result = profiled(lambda: jax.numpy.ones(()).item(), counts, "gpu", tmp_path / "profile")
    assert "holds no kernel" in result["failure"]


def test_only_steps_that_train_alike_get_a_ratio():
    peer = {"part": "step_8b", "seconds": 3.0, "losses": [10.0, 9.0]}
    assert beside({"seconds": 2.0, "losses": [10.0, 9.1]}, peer)["speed_over_peer"] == 1.5
    differing = beside({"seconds": 2.0, "losses": [10.0, 10.0]}, peer)
    assert ("speed_over_peer" in differing, "failure" in differing) == (False, True)
