# The sizes of Qwen2 7B.
model_type: qwen2
vocab_size: 152064
hidden_size: 3584
intermediate_size: 18944
num_hidden_layers: 28
num_attention_heads: 28
num_key_value_heads: 4
max_position_embeddings: 131072
rope_theta: 1000000
