"""Llama 2 and 3 (arXiv 2307.09288, arXiv 2407.21783): GQA with RoPE, RMSNorm and a gated MLP."""

from typing import ClassVar

from jaxcp.models.families.common import AttentionBias, LlamaLike
from jaxcp.models.layers.basic import Init, Mlp


class Llama(AttentionBias, LlamaLike):
    class_in_transformers: ClassVar = "LlamaForCausalLM"
    heads_must_divide_width: ClassVar = True

    model_type: str = "llama"
    mlp_bias: bool = False

    def make_mlp(self, init: Init) -> Mlp:
        return Mlp(init, self.hidden_size, self.intermediate_size, self.activation, bias=self.mlp_bias)
