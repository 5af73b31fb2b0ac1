"""What tests and benchmarks both measure with. This package imports nothing, since some of its users lack Flax."""
