# Extends SmolLM2-135M from 8K to 16K tokens. It fits one GPU; on a CPU, try data.seq_len=1024 train.steps=5.
output_dir: runs/smollm2_16k

model:
  source: HuggingFaceTB/SmolLM2-135M
  rope_scaling: {rope_type: yarn, factor: 2}

data:
  files: python-stdlib    # the source of Python's standard library, to try it on; replace it, as with [books/*.txt]
  seq_len: 16384
  batch_size: 1

train:
  steps: 200

optimizer:
  learning_rate: 1e-4
  warmup_steps: 20

checkpoint:
  every: 100
