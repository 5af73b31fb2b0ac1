# The sizes of Gemma 3 27B's text tower.
model_type: gemma3_text
vocab_size: 262208
hidden_size: 5376
intermediate_size: 21504
num_hidden_layers: 62
num_attention_heads: 32
num_key_value_heads: 16
head_dim: 128
query_pre_attn_scalar: 168
max_position_embeddings: 131072
sliding_window: 1024
rope_theta: 1000000
rope_local_base_freq: 10000
rope_scaling: {rope_type: linear, factor: 8}
