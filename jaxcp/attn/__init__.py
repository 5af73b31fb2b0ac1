"""Attention over a sequence that is split between devices. It needs only JAX and NumPy.

A call passes through these modules, in this order:

- `api` takes the user's arguments, and `checks` refuses the bad ones.
- `plan` decides everything that is static: the mesh axes, the kernel and the strategy.
- `run` labels the tokens and enters `shard_map`. There `balance` reorders them, if the work would be uneven.
- A module of `strategies` exchanges tokens between the devices, and calls the kernel in between.
- A module of `kernels` computes attention on one device. `masks` tells it which keys a query sees, and `schedule`
  lists the tiles that `block_map` does not let it skip.

The folder is not named `attention`, because `jaxcp.attention` is the public function.
"""
