# Teaches SmolLM2-135M-Instruct with GRPO to say who has which thing. Its reward rises on a CPU in minutes.
output_dir: runs/smollm2_grpo

model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct

objective:
  name: grpo
  rewards: [configs/samples/who_has.py:correct]
  samples: 8
  prompts_per_step: 6
  max_new_tokens: 3

data:
  files: configs/samples/who_has.jsonl    # 256 prompts, which who_has.py generated
  apply_chat_template: false              # the template would double their length

train:
  steps: 30

optimizer:
  learning_rate: 1e-5
  decay: constant
