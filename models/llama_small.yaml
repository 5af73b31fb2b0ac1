# A byte-level Llama that 2 cores train in minutes, and that is large enough to use its context.
model_type: llama
vocab_size: 256
hidden_size: 128
intermediate_size: 384
num_hidden_layers: 4
num_attention_heads: 4
num_key_value_heads: 2
max_position_embeddings: 256
initializer_range: 0.05
