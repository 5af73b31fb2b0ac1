"""From users' arrays and meshes to a strategy: checks, padding, reordering and `shard_map`."""
