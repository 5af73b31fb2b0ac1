"""How the trainer spreads a model over a mesh. Each collective is written out, inside one `shard_map`."""
