"""Checks and timings on the devices at hand. It imports nothing but JAX and NumPy."""
