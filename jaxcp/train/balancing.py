"""Decides how a run balances the loads of its experts.

Fresh weights need balancing, or a few experts would take all tokens. Pretrained routers are balanced already, and their
configs often keep the strength of pretraining, which transformers applies only if `output_router_logits` is set.
"""

from typing import Any, NamedTuple

from jaxcp._errors import InputError
from jaxcp.models.architecture import Architecture
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.train.config import Config

_STRENGTH, _IS_POOLED = "train.expert_balancing", "train.expert_balancing_is_pooled"  # keys of a checkpoint's settings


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
    if architecture.asks_for_router_loss and moe.balancing:
        return Balancing(moe.balancing, is_pooled=True)
    return Balancing(moe.balancing) if is_file_of_sizes(config.model.source) else Balancing()


def balancing_settings(config: Config, architecture: Architecture) -> dict[str, Any]:
    """Returns what a checkpoint stores of the balancing, which is what the run does and not what its config says."""
    if config.lora or not architecture.expert_layers:
        return {}
    balancing = balancing_of(config, architecture)
    return {_STRENGTH: balancing.strength, _IS_POOLED: balancing.is_pooled}


def with_stated_balancing(saved: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Completes the settings of an earlier jaxcp, which balanced all weights at the family's strength by default."""
    if _IS_POOLED in saved or _IS_POOLED not in present:
        return saved
    of_bias = 0.001 if "architecture.n_routed_experts" in saved else 0.0
    usual = saved.get("architecture.router_aux_loss_coef", of_bias)
    return saved | {_STRENGTH: usual if saved[_STRENGTH] is None else saved[_STRENGTH], _IS_POOLED: False}


def why_balancing_differs(saved: dict[str, Any], present: dict[str, Any], config: Config) -> str:
    """Explains a resume whose default balancing is not what the run has had, and is empty for any other."""
    is_same = all(saved.get(key) == present.get(key) for key in (_STRENGTH, _IS_POOLED))
    if is_same or config.train.expert_balancing is not None:
        return ""
    return (
        "By default, the experts of a pretrained model are now balanced only as transformers balances them; "
        f"{_STRENGTH}={saved[_STRENGTH]} goes on as before. "
    )
