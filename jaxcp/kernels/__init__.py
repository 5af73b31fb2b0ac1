"""Attention on one device. Every kernel meets `contract.Kernel` and passes the same test suite."""
