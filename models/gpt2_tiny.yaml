# A byte-level GPT-2 for a laptop.
model_type: gpt2
vocab_size: 256
n_embd: 64
n_layer: 2
n_head: 4
n_positions: 1024   # no run can be longer
initializer_range: 0.08
