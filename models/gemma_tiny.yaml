# A byte-level Gemma 3 for a laptop, in which a windowed layer and a full one alternate.
model_type: gemma3_text
vocab_size: 256
hidden_size: 64
intermediate_size: 192
num_hidden_layers: 4
num_attention_heads: 4
num_key_value_heads: 2
head_dim: 16
query_pre_attn_scalar: 16
max_position_embeddings: 256   # a run raises this to its data.seq_len
sliding_window: 64
sliding_window_pattern: 2
