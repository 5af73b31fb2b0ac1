# A byte-level DeepSeek-V3 for a laptop: latent attention, a dense layer, and then two with experts.
model_type: deepseek_v3
vocab_size: 256
hidden_size: 64
intermediate_size: 192
num_hidden_layers: 3
num_attention_heads: 4
max_position_embeddings: 256   # a run raises this to its data.seq_len
q_lora_rank: 32
kv_lora_rank: 16
qk_nope_head_dim: 16
qk_rope_head_dim: 8
v_head_dim: 16
first_k_dense_replace: 1
moe_intermediate_size: 64
n_routed_experts: 8
num_experts_per_tok: 2
n_group: 2
topk_group: 1
initializer_range: 0.08
