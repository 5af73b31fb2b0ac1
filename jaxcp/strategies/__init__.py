"""Schedules of exchanges around any kernel. Each runs inside `shard_map`, on one device's tokens."""
