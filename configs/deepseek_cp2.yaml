# A tiny DeepSeek-V3 on a latent ring of 2, predicting two tokens. It needs no accelerator and no download.
output_dir: runs/deepseek_cp2

model:
  source: models/deepseek_tiny.yaml
  mtp_depth: 1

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
