"""The commands that score or check a model: `eval`, `compare` (with transformers) and `verify` (with one device)."""
