"""Choosing, tuning and checking a kernel, for any operation. The kernels themselves are in `attn` and `ops`."""
