"""Runs a model on a mesh of devices.

`sharding` maps the weights' logical axes to the mesh. A `layout.Layout` puts a batch's tokens on the devices, either
in a fixed way (`static`) or in groups that change with every step (`dynamic`). `sharded_model` runs both passes inside
one `shard_map`, with the collectives of `fsdp`, `pipeline` and tensor parallelism written out. `counts` and `costs`
estimate what a layout takes.
"""
