"""Run folders, their checkpoints, and the models that are read or exported from them."""
