import pytest

from benchmarks import gpu


@pytest.mark.slow
def test_the_gpu_benchmark_runs_with_the_interpreter_and_xla_standing_in(capsys):
    gpu.compare("xla", length=128, heads=2, key_heads=1, dim=64, rounds=1)
    forward, both = capsys.readouterr().out.splitlines()
    assert forward.startswith("128 tokens, dim 64, forward: pallas ")
    assert both.endswith("x xla's speed")
