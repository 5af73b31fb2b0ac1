"""Attention on one device, by the algorithm of FlashAttention-2 (Dao, arXiv 2307.08691).

A kernel never builds the whole score matrix. For each block of queries it visits the keys a block at a time, and keeps
three running values per query (the online softmax of Milakov and Gimelshein, arXiv 1805.02867):

    new_peak = max(peak, max(logits))                   # logits is [block_q, block_kv]
    weights  = exp(logits - new_peak)
    total    = exp(peak - new_peak) * total + sum(weights)
    out      = exp(peak - new_peak) * out + weights @ v

At the end the output is `out / total`, and the log-sum-exp is `lse = peak + log(total)`. The backward pass computes
each tile's weights again from `lse`. With `delta = out . dout` for each query, it sums over the tiles:

    weights = exp(logits - lse)
    dlogits = weights * (dout @ v.T - delta)
    dv += weights.T @ dout;   dk += scale * dlogits.T @ q;   dq += scale * dlogits @ k

`contract` says what every kernel is given and returns, and `registry` lists them. `xla` and each folder are back ends.
"""
