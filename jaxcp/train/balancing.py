"""Decides how a run balances the loads of its experts.

Fresh weights need balancing, or a few experts would take all tokens. Pretrained routers are balanced already, and their
configs often keep the strength of pretraining, which transformers applies only if `output_router_logits` is set.
"""

from typing import NamedTuple

from jaxcp._errors import InputError
from jaxcp.models.architecture import Architecture
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.train.config import Config


class Balancing(NamedTuple):
    strength: float = 0.0  # the weight of the load-balancing loss, or the step of the routers' bias
    # transformers' loss takes the present step's loads, pooled over the layers. jaxcp's own takes each layer's loads in
    # the step before, and so needs no pass to count them.
    is_pooled: bool = False


def balancing_of(config: Config, architecture: Architecture) -> Balancing:
    given = config.train.expert_balancing
    moe = architecture.moe if architecture.expert_layers else None
    if given is not None and config.lora:
        raise InputError("train.expert_balancing has no effect under LoRA, which freezes the routers; remove it.")
    if given is not None and not moe:
        raise InputError(f"train.expert_balancing={given} has no effect without experts; remove it.")
    if config.lora or not moe:
        return Balancing()
    if given is not None:
        return Balancing(given)
    if moe.asks_for_loss and moe.balancing:
        return Balancing(moe.balancing, is_pooled=True)
    return Balancing(moe.balancing) if is_file_of_sizes(config.model.source) else Balancing()
