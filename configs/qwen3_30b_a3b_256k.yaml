# Extends Qwen3-30B-A3B from 32K to 256K tokens, on one machine with 8 GPUs of 80 GB. Each GPU keeps 16 of a layer's 128
# experts. It needs more memory than JAX takes by default, so set XLA_CLIENT_MEM_FRACTION=0.95.
output_dir: runs/qwen3_30b_a3b_256k

model:
  source: Qwen/Qwen3-30B-A3B
  rope_scaling: {rope_type: yarn, factor: 8, original_max_position_embeddings: 32768}

data:
  files: [books/*.txt]    # one long document in each file
  seq_len: 262144
  batch_size: 1

parallel:
  context: 8
  expert: 8

train:
  steps: 1000
  remat: offload

optimizer:
  learning_rate: 1e-5
  warmup_steps: 50

checkpoint:
  every: 200
