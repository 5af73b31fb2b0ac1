# Distils SmolLM2-135M into a fresh student of a quarter of its size. Its held-out KL falls on a CPU in minutes.
output_dir: runs/smollm2_distill

model:
  source: models/smollm2_small.yaml    # fresh weights, which take the teacher's tokenizer

objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-135M

data:
  files: python-stdlib    # the source of Python's standard library, to try it on; replace it, as with [books/*.txt]
  held_out: {share: 0.02, rows: 16, every: 20}
  seq_len: 256
  batch_size: 2

train:
  steps: 60

optimizer:
  learning_rate: 2e-3
  warmup_steps: 5
