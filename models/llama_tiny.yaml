# A byte-level Llama that learns something in a minute on a laptop.
model_type: llama
vocab_size: 256
hidden_size: 64
intermediate_size: 192
num_hidden_layers: 2
num_attention_heads: 4
num_key_value_heads: 2
max_position_embeddings: 256   # a run raises this to its data.seq_len
tie_word_embeddings: false
initializer_range: 0.08
