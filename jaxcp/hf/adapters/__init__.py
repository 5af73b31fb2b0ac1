"""LoRA adapters in PEFT's files, in and out.

1. `settings` reads `adapter_config.json`, and refuses what is not implemented.
2. `reading` finds the weight of the model that each of an adapter's tensors belongs to.
3. `merging` adds the adapter to its base model's tensors, or else `continuing` keeps it apart, to be trained on.
4. `writing` stores trained adapters as PEFT's.
"""
