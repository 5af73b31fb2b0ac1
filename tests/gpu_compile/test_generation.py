"""Holds what generation keeps and moves on H100s: it copies no cache and no weights, and its memory is as estimated."""

import pytest

from jaxcp.generation.memory import GenerationMemory
from jaxcp.parallel.hardware import CARDS
from jaxcp.train.remat import usable_gib
from tests.instruments.generation_counts import CASES, Generation, count_decode_step
from tests.instruments.step_counts import Case

pytestmark = pytest.mark.slow


def assert_reads_everything_once(programs, most):
    counts = count_decode_step(programs)
    assert 1 <= counts.bytes / counts.needed_bytes <= most
    if not programs.layout.architecture.recurrent_layers:  # whose states XLA transposes once in each round
        assert counts.bytes_around_the_loop <= 1e-3 * counts.needed_bytes
    return counts


@pytest.mark.every_jax
def test_a_step_of_one_token_copies_no_cache_and_no_weights():
    """The prompt is so short that a copy of any of the larger weights would show beside its cache."""
    case = Generation(Case("llama3_8b", layers=2, changes=(("vocab_size", 16_384),)), cards=8, length=65_536)
    counts = assert_reads_everything_once(case.programs(), most=1.12)
    assert counts.collectives <= 2 * 6 + 3
    assert counts.launches <= 105


def test_prefill_holds_its_cache_once():
    programs = Generation(Case("llama3_8b"), cards=1, length=65_536).programs()
    memory = GenerationMemory.of(programs.layout, programs.shape)
    analysis = programs.prefill.memory_analysis()
    assert analysis.output_size_in_bytes == pytest.approx(memory.prompts, rel=1e-3)
    assert 0.7 * memory.working <= analysis.temp_size_in_bytes < memory.prompts / 2  # which the keys alone take


@pytest.mark.exhaustive
def test_llama_3_8b_generates_after_2m_tokens_on_8_cards():
    programs = CASES["8b_2m"].programs()
    stored = programs.decoding_weights.memory_analysis().argument_size_in_bytes
    assert 32 * 2**30 < stored + max(programs.moments()) <= usable_gib(CARDS["h100"]) * 2**30
    assert_reads_everything_once(programs, most=1.02)


@pytest.mark.parametrize(
    "name", ["mla", "deltanet", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("experts", "windows"))]
)
def test_other_mixers_move_and_hold_little_more_than_they_must(name):
    programs = CASES[name].programs()
    assert_reads_everything_once(programs, most=1.4)
    assert max(programs.moments()) <= sum(GenerationMemory.of(programs.layout, programs.shape)) / 0.85
