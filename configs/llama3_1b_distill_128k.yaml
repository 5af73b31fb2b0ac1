# Distils Llama 3.1 8B into Llama 3.2 1B at 128K tokens, on one machine with 8 GPUs of 80 GB. The models are gated.
output_dir: runs/llama3_1b_distill_128k

model:
  source: meta-llama/Llama-3.2-1B

objective:
  name: distill
  teacher: meta-llama/Llama-3.1-8B

data:
  files: [books/*.txt]    # one long document in each file
  seq_len: 131072
  batch_size: 1

parallel:
  context: 8

train:
  steps: 2000

optimizer:
  learning_rate: 2e-5
  warmup_steps: 50

checkpoint:
  every: 200
