"""Dynamic context parallelism: each document gets a group of devices that suits its length.

A static layout splits every document over all devices of the sequence axis, so short documents pay for communication
that they do not need. Here a pool of devices is divided anew for each microbatch, into aligned groups whose sizes are
powers of two. FlexSP (Wang et al., arXiv 2412.01523) and ByteScale (Ge et al., arXiv 2502.21231) have the same aim.

`grouping` searches for a step's plan on the host, and `scheduler` turns that plan into the token of every slot.
`attention` is the public function for such a microbatch, and `layout` is what the trainer uses. The exchanges are those
of `attn.strategies.xor_ring`. A rank is one device, or with `ulysses_size` that many devices that act as one.
"""
