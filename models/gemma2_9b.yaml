# The sizes of Gemma 2 9B.
model_type: gemma2
vocab_size: 256000
hidden_size: 3584
intermediate_size: 14336
num_hidden_layers: 42
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 256
query_pre_attn_scalar: 256
max_position_embeddings: 8192
sliding_window: 4096
attn_logit_softcapping: 50
final_logit_softcapping: 30
