"""The sequence-parallel operations other than attention: Gated DeltaNet, MoE, and the output head with its losses."""
