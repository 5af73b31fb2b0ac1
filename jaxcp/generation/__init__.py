"""Generation over a cache that is split along the sequence."""
