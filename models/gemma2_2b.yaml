# The sizes of Gemma 2 2B.
model_type: gemma2
vocab_size: 256000
hidden_size: 2304
intermediate_size: 9216
num_hidden_layers: 26
num_attention_heads: 8
num_key_value_heads: 4
head_dim: 256
query_pre_attn_scalar: 256
max_position_embeddings: 8192
sliding_window: 4096
attn_logit_softcapping: 50
final_logit_softcapping: 30
