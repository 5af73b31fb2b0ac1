# The sizes of Llama 3 8B.
model_type: llama
vocab_size: 128256
hidden_size: 4096
intermediate_size: 14336
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
rms_norm_eps: 1e-5
max_position_embeddings: 8192
rope_theta: 500000
