# A byte-level Qwen3-Next for a laptop, in which Gated DeltaNet and gated attention alternate.
model_type: qwen3_next
vocab_size: 256
hidden_size: 64
intermediate_size: 192
num_hidden_layers: 4
num_attention_heads: 4
num_key_value_heads: 2
head_dim: 16
partial_rotary_factor: 0.5
max_position_embeddings: 256   # a run raises this to its data.seq_len
full_attention_interval: 2
linear_num_key_heads: 2
linear_num_value_heads: 4
linear_key_head_dim: 16
linear_value_head_dim: 16
moe_intermediate_size: 64
shared_expert_intermediate_size: 64
num_experts: 8
num_experts_per_tok: 2
initializer_range: 0.08
