"""The part of a layer that mixes tokens: attention, MLA or DeltaNet. Attributes are named as in transformers."""
