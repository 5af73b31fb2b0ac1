# The sizes of Gemma 7B.
model_type: gemma
vocab_size: 256000
hidden_size: 3072
intermediate_size: 24576
num_hidden_layers: 28
num_attention_heads: 16
num_key_value_heads: 16
head_dim: 256
max_position_embeddings: 8192
