# Trains all weights of Llama 3 8B on rows of 6M tokens, on one machine with 8 GPUs of 80 GB each. The model is gated.
# The layers' inputs take 1.5 TiB of the host's memory and a save 90 GiB more, so it needs 1.8 TiB.
# Set XLA_CLIENT_MEM_FRACTION=0.92.
output_dir: runs/llama3_8b_6m

model:
  source: meta-llama/Meta-Llama-3-8B
  rope_scaling: {rope_type: yarn, factor: 768}

data:
  files: [books/*.txt]    # one long document in each file
  seq_len: 6291456
  batch_size: 1

parallel:
  context: 8

train:
  steps: 100
  remat: offload_inputs
  mlp_tile: 8192
  head_tile: 8

optimizer:
  learning_rate: 2e-5
  warmup_steps: 10

checkpoint:
  every: 1
