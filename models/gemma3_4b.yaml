# The sizes of Gemma 3 4B's text tower.
model_type: gemma3_text
vocab_size: 262208
hidden_size: 2560
intermediate_size: 10240
num_hidden_layers: 34
num_attention_heads: 8
num_key_value_heads: 4
head_dim: 256
query_pre_attn_scalar: 256
max_position_embeddings: 131072
sliding_window: 1024
rope_theta: 1000000
rope_local_base_freq: 10000
rope_scaling: {rope_type: linear, factor: 8}
