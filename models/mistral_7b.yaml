# The sizes of Mistral 7B v0.1.
model_type: mistral
vocab_size: 32000
hidden_size: 4096
intermediate_size: 14336
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
rms_norm_eps: 1e-5
max_position_embeddings: 32768
sliding_window: 4096
