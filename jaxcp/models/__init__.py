"""Language models, written without knowledge of the mesh.

`decoder` holds the one forward pass. It is built from `mixers` and `layers`, which a family in `families` chooses.
Wherever devices may have to cooperate, a layer calls its `context.Context`.
"""
