# The sizes of Gemma 3 12B's text tower.
model_type: gemma3_text
vocab_size: 262208
hidden_size: 3840
intermediate_size: 15360
num_hidden_layers: 48
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 256
query_pre_attn_scalar: 256
max_position_embeddings: 131072
sliding_window: 1024
rope_theta: 1000000
rope_local_base_freq: 10000
rope_scaling: {rope_type: linear, factor: 8}
