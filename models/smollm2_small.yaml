# A student for SmolLM2-135M, with the same vocabulary and a quarter of its weights.
model_type: llama
vocab_size: 49152
hidden_size: 384
intermediate_size: 1024
num_hidden_layers: 10
num_attention_heads: 6
num_key_value_heads: 2
max_position_embeddings: 8192
rope_theta: 100000
tie_word_embeddings: true
