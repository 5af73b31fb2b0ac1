# Tunes SmolLM2-135M-Instruct with DPO to prefer a plain, right answer to a wrong guess. It runs on a CPU.
output_dir: runs/smollm2_dpo

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

objective:
  name: dpo
  beta: 0.1

data:
  files: configs/samples/pairs.jsonl    # 20 model-written records; replace them, and raise seq_len to suit
  held_out: {share: 0.2}
  seq_len: 256
  batch_size: 1
  share_prefixes: true

train:
  epochs: 2

optimizer:
  learning_rate: 5e-6
  warmup_ratio: 0.1
  decay: wsd
