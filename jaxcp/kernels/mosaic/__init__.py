"""What the kernels in the Mosaic GPU lowering of Pallas share.

These modules use NVIDIA's terms. A block is a group of threads that share fast memory, and a warpgroup is 128 of its
threads. TMA is the unit that copies tiles into shared memory from Hopper on. wgmma is Hopper's matrix instruction.
"""
