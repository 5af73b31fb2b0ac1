"""Adapters that PEFT itself writes, and PEFT's logits for them."""

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxcp
from tests.hf.helpers import logits_of, random_tokens, tiny_model

TOKENS = random_tokens(1, 20)
FROM_PEFT = pytest.mark.filterwarnings(
    "ignore:::peft", "ignore:The following .* keys did not match", "error:Found missing adapter keys"
)


def linear_layers(model):
    """The full names of the projections in a model's layers. Routers and routed experts are none."""
    kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    modules = ((name, x) for name, x in model.named_modules() if ".layers." in name or ".h." in name)
    return [name for name, x in modules if isinstance(x, kinds) and "router" not in name]


def save_base(folder, variant="llama3", **changes):
    tiny_model(variant, **changes).save_pretrained(folder / "base")
    return open_base(folder)


def open_base(folder, name="base"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name, attn_implementation="eager")


def save_adapter(base, path, **keys):
    """Gives the model an adapter whose every trained weight has moved, saves it, and returns PEFT's model."""
    keys = {"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", "target_modules": linear_layers(base)} | keys
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**keys))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(path)
    return model.eval()


def in_peft(path, **options):
    return peft.AutoPeftModelForCausalLM.from_pretrained(path, attn_implementation="eager", **options)


def assert_same_logits(logits, model):
    np.testing.assert_allclose(logits, logits_of(model, TOKENS), atol=1e-4, rtol=0)
    with model.disable_adapter():
        assert np.abs(logits_of(model, TOKENS) - logits).max() > 0.01


def merged_logits(source):
    """Runs the weights that jaxcp reads in transformers, which takes no compile."""
    return logits_of(jaxcp.hf.to_torch(jaxcp.hf.load(source)), TOKENS)
