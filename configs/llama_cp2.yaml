# A tiny Llama on 2 devices, with the strategy left to the trainer. It needs no accelerator and no download.
output_dir: runs/llama_cp2

model:
  source: models/llama_tiny.yaml

data:
  seq_len: 1024
  batch_size: 2

parallel:
  context: 2

train:
  steps: 200

optimizer:
  learning_rate: 6e-3
  warmup_steps: 20
  weight_decay: 0.1

checkpoint:
  every: 100
