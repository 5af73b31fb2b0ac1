"""`jaxcp plan`'s memory beside the compiler's count for H100s that are not there.

JAX_PLATFORMS=cpu python -m benchmarks.plan_memory
"""

from tests.instruments.step_memory import estimated_and_compiled

# The model, the length and number of rows, the keys under `parallel` and `train`, any LoRA, and any teacher. The
# type is bfloat16.
FITTED = [
    ("llama3_8b", 131_072, 1, "context: 8", ""),
    ("llama3_8b", 131_072, 1, "context: 4, tensor: 2", ""),
    ("llama3_8b", 1_048_576, 1, "context: 16", "remat: full"),
    ("llama3_8b", 8_192, 32, "fsdp: 8", "microbatches: 2"),
    ("llama3_8b", 32_768, 2, "context: 8, strategy: ring", "remat: none"),
    ("llama3_2_1b", 16_384, 1, "context: 1", "remat: none"),
    ("llama3_2_1b", 65_536, 4, "context: 2, data: 2", "microbatches: 2"),
    ("llama3_2_1b", 262_144, 1, "context: 2, strategy: ring", "remat: offload"),
    ("llama3_70b", 65_536, 8, "context: 8, fsdp: 8", ""),
    ("llama3_70b", 32_768, 8, "context: 4, tensor: 4, pipeline: 4", "microbatches: 8"),
    ("qwen3_0_6b", 32_768, 1, "context: 1", ""),
    ("qwen2_7b", 262_144, 1, "context: 8", "mlp_tile: 4096"),
    ("gemma2_9b", 65_536, 1, "context: 8", ""),
    ("llama3_8b", 65_536, 2, "context: 8, fsdp: 2", "dtype: float32"),
    ("llama3_8b", 16_384, 8, "tensor: 8", "microbatches: 4, remat: none"),
    ("llama2_7b", 32_768, 8, "fsdp: 4, pipeline: 2", "microbatches: 2, remat: full"),
    ("llama3_2_3b", 4_096, 16, "data: 4", ""),
    ("gemma3_4b", 262_144, 1, "context: 8", ""),
    ("qwen3_next_80b", 262_144, 4, "context: 16, fsdp: 4", ""),
    ("qwen3_next_80b", 32_768, 4, "context: 16, fsdp: 4", ""),
    ("qwen3_next_80b", 32_768, 4, "context: 8, fsdp: 4, tensor: 2", ""),
    ("deepseek_v3", 65_536, 4, "context: 8, fsdp: 4, tensor: 8", ""),
    ("qwen3_30b_a3b", 262_144, 1, "context: 8, expert: 8", "remat: offload"),
    ("gpt_oss_20b", 262_144, 1, "context: 8, expert: 8", ""),
    ("llama3_8b", 6_291_456, 1, "context: 8", "remat: offload_inputs, mlp_tile: 8192, head_tile: 8"),
    ("llama3_8b", 524_288, 1, "context: 1", "remat: offload_inputs, mlp_tile: 4096, head_tile: 8", "{rank: 16}"),
    ("llama3_8b", 131_072, 1, "context: 1", "remat: offload, mlp_tile: 4096", "{rank: 16}"),
    ("llama3_8b", 4_194_304, 1, "context: 8", "remat: offload_inputs, mlp_tile: 8192"),
    ("qwen2_7b", 2_097_152, 1, "context: 8", "remat: offload, mlp_tile: 4096"),
    ("llama3_2_3b", 2_097_152, 1, "context: 4", "remat: offload_inputs, mlp_tile: 4096, head_tile: 12"),
]
HELD_OUT = [
    ("mistral_7b", 131_072, 2, "context: 8, fsdp: 2", ""),
    ("llama2_13b", 16_384, 32, "fsdp: 16", "microbatches: 2"),
    ("qwen3_8b", 524_288, 1, "context: 16, tensor: 2", "remat: full"),
    ("llama3_70b", 131_072, 2, "context: 16, tensor: 2, fsdp: 2", "remat: offload"),
    ("gemma3_12b", 131_072, 2, "context: 8, fsdp: 2", ""),
    ("gemma2_27b", 32_768, 4, "context: 4, tensor: 2, fsdp: 2", "microbatches: 2"),
    ("qwen2_0_5b", 65_536, 8, "context: 2, data: 2", "microbatches: 4, remat: none"),
    ("llama3_2_1b", 32_768, 1, "context: 1", "remat: products"),
    ("mixtral_8x7b", 131_072, 2, "context: 8, fsdp: 2, expert: 8", ""),
    ("gemma4_26b_a4b", 131_072, 2, "context: 8, fsdp: 2, expert: 16", ""),
    ("qwen3_5_9b", 131_072, 1, "context: 8", ""),
    ("qwen3_8b", 4_194_304, 1, "context: 8", "remat: offload_inputs, mlp_tile: 4096, head_tile: 16"),
    ("llama3_2_1b", 1_048_576, 1, "context: 1", "remat: offload_inputs, mlp_tile: 4096, head_tile: 4"),
    ("llama3_8b", 524_288, 1, "context: 1", "remat: offload_inputs, mlp_tile: 4096", "{rank: 16}"),
    ("llama3_70b", 8_388_608, 1, "context: 64", "remat: offload_inputs, mlp_tile: 4096, head_tile: 32"),
    ("llama3_2_1b", 131_072, 1, "context: 8", "remat: layer", "null", "llama3_1_8b"),
    ("llama3_2_1b", 1_048_576, 1, "context: 8", "remat: full", "null", "llama3_1_8b"),
    ("llama3_2_1b", 1_048_576, 1, "context: 8", "remat: offload_inputs, mlp_tile: 4096", "null", "llama3_70b"),
    ("qwen3_0_6b", 32_768, 1, "context: 1", "remat: layer", "{rank: 16}", "qwen3_8b"),
    ("qwen2_0_5b", 524_288, 1, "context: 8, expert: 8", "remat: full", "null", "qwen3_30b_a3b"),
]


if __name__ == "__main__":
    for layout in FITTED + HELD_OUT:
        estimated, compiled = (memory.gib for memory in estimated_and_compiled(*layout))
        role = "fitted" if layout in FITTED else "held out"
        print(f"{role}, {layout}: {estimated:.1f} GiB / {compiled:.1f} = {estimated / compiled:.3f}", flush=True)
