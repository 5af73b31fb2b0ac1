# The sizes of Gemma 2B.
model_type: gemma
vocab_size: 256000
hidden_size: 2048
intermediate_size: 16384
num_hidden_layers: 18
num_attention_heads: 8
num_key_value_heads: 1
head_dim: 256
max_position_embeddings: 8192
