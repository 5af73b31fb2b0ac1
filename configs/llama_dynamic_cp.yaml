# A tiny Llama on a pool of 8 devices, in which each document gets a group of its own size. It needs no accelerator
# and no download. To see a step's groups: jaxcp schedule --config configs/llama_dynamic_cp.yaml --gpu cpu
output_dir: runs/llama_dynamic_cp

model:
  source: models/llama_tiny.yaml

data:
  # files: [documents.jsonl]    # by default, the source of Python's standard library
  seq_len: 8192
  batch_size: 4
  long_documents: drop    # most of those files would be cut into whole rows, which leaves nothing to schedule

parallel:
  data: 2
  context: 4
  dynamic: true
  strategy: ring              # auto may also trade tokens for heads, which makes the smallest groups larger
  tokens_per_device: 5120

train:
  steps: 20

optimizer:
  learning_rate: 6e-3
  warmup_steps: 5
