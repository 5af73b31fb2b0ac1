"""Reads and writes Hugging Face models. Only the names in `__all__` are public.

A model flows through the modules in this order:

1. `repository` finds its files in a folder, in a bucket or on the hub. `hub` talks to the hub.
2. `config` reads `config.json` as an `Architecture`, and `tokenizer` reads the tokenizer and the chat templates.
   `stops` finds the tokens that end an answer.
3. `tensors` opens the weight files, and reads one tensor at a time. `quantization` turns FP8 and MXFP4 into floats.
4. `weights` maps those named tensors to the model's weight tree, and back.
5. `export` writes a trained model as a Hugging Face folder again. `vllm` finds what vLLM would compute differently.

`stored` takes a source through steps 1 to 4. If that is a PEFT adapter, it finds the base model, and `adapters` applies
the adapter to it.

The public functions return or take a model that runs, so they live in `jaxcp.runtime`, which builds on this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcp.runtime.loading import from_torch, load, save, to_torch

__all__ = ["from_torch", "load", "save", "to_torch"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("jaxcp.runtime.loading"), name)
    raise AttributeError(f"module 'jaxcp.hf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
