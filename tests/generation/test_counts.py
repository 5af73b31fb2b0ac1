"""What generation holds and sends on CPU devices, by the real arrays and by the lowered program."""

import pytest

from jaxcp.generation.memory import GenerationMemory
from jaxcp.tools.generation_programs import GenerationPrograms
from tests.instruments.generation_counts import bytes_held, bytes_sent_in_a_step, on_cpus


def test_a_steps_traffic_does_not_grow_with_the_cache():
    layout = on_cpus("llama_tiny", sequence=4)
    short, long = (bytes_sent_in_a_step(layout, layout.shape(1, length, 1, 64)) for length in (8192, 81_920))
    assert 0 < short == long


def test_eight_samples_share_their_prompts_cache():
    layout = on_cpus("llama_tiny", sequence=4)
    one, eight = (bytes_held(layout, layout.shape(1, 4096, samples, 64)) for samples in (1, 8))
    architecture = layout.architecture
    token_bytes = 4 * 2 * architecture.num_hidden_layers * architecture.num_key_value_heads * architecture.dim
    assert one.prompts == eight.prompts == 4096 * token_bytes // 4
    assert eight.answers == 8 * 64 * token_bytes // 4
    assert eight.prompts + eight.answers <= 1.2 * (one.prompts + one.answers)


def test_a_window_layer_keeps_only_its_window():
    layout = on_cpus("mistral_7b", sequence=2, sliding_window=32)
    held = bytes_held(layout, layout.shape(1, 1024, 1, 512))
    architecture = layout.architecture
    token_bytes = 4 * 2 * architecture.num_hidden_layers * architecture.num_key_value_heads * architecture.dim
    assert held.prompts == held.answers == 32 * token_bytes // 2


def test_no_device_holds_a_whole_vocabulary_on_the_way_from_fsdp_to_decoding():
    layout = on_cpus("llama_tiny", fsdp=2, sequence=4, vocab_size=32_768)
    program = GenerationPrograms(layout, layout.shape(2, 64, 1, 64)).decoding_weights
    whole = 4 * layout.architecture.vocab_size * layout.architecture.hidden_size
    assert program.memory_analysis().temp_size_in_bytes < whole


@pytest.mark.parametrize(
    ("sizes", "mesh"),
    [
        ("deepseek_tiny", {"tensor": 2, "sequence": 2}),
        ("qwen3_next_tiny", {"tensor": 2, "sequence": 2}),
        pytest.param("gemma3_4b", {"data": 2, "sequence": 3}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_next_tiny", {"sequence": 3}, marks=pytest.mark.exhaustive),
        pytest.param("gpt2_tiny", {"tensor": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_counted_memory_is_that_of_the_real_arrays(sizes, mesh):
    layout = on_cpus(sizes, **mesh)
    shape = layout.shape(2, 100, 3, 20)
    assert bytes_held(layout, shape)[:3] == GenerationMemory.of(layout, shape)[:3]
