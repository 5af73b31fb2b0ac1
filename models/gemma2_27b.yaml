# The sizes of Gemma 2 27B.
model_type: gemma2
vocab_size: 256000
hidden_size: 4608
intermediate_size: 36864
num_hidden_layers: 46
num_attention_heads: 32
num_key_value_heads: 16
head_dim: 128
query_pre_attn_scalar: 144
max_position_embeddings: 8192
sliding_window: 4096
attn_logit_softcapping: 50
final_logit_softcapping: 30
