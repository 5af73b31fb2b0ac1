"""Finds the RoPE scalings that vLLM computes differently from transformers and jaxcp, whatever the config says.

The rules come from reading vLLM 0.33 and 0.36: its `rotary_embedding` package, `gpt_oss.py` and `deepseek_v2.py`.
"""

import math

from jaxcp.models.architecture import Architecture
from jaxcp.models.families.deepseek_v3 import DeepseekV3
from jaxcp.models.families.gemma4 import Gemma4
from jaxcp.models.families.gpt_oss import GptOss
from jaxcp.models.rope import Rope, RopeScaling


def difference_in_vllm(architecture: Architecture) -> str | None:
    """Says how vLLM would serve this model differently from how it is trained, and names a scaling that both read."""
    scaling, family = architecture.scaling, architecture.model_type
    kind = scaling.rope_type if scaling else "default"
    is_gpt_oss = isinstance(architecture, GptOss)
    is_deepseek = isinstance(architecture, DeepseekV3)
    if kind != "yarn" and (is_gpt_oss or (is_deepseek and scaling)):
        return f"vLLM supports only YaRN for {family}, and this RoPE is {kind}; to serve it there, use rope_type: yarn."
    if scaling is None:
        return None
    if kind == "dynamic":
        return "vLLM does not scale a dynamic RoPE with the text's length; to serve it there, use rope_type: yarn."
    if isinstance(architecture, Gemma4) and architecture.global_rotary_factor < 1:
        return (
            "vLLM before 0.36 leaves out the factor of Gemma 4's linear RoPE scaling; to serve it there, use "
            "rope_type: default with a larger rope_theta."
        )
    if is_deepseek and scaling.truncate is False:
        return f"vLLM leaves out rope_scaling.truncate for {family}; to serve it there, use yarn without that key."

    trained = architecture.rope("full_attention").amplitude()
    if is_deepseek and not _has_deepseeks_scales(scaling, trained):
        return (
            f"vLLM scales the attention of {family} differently under this YaRN; to serve it there, use yarn with no "
            "attention_factor, and with both mscale and mscale_all_dim or neither."
        )
    if is_gpt_oss and not math.isclose(trained, _plain_amplitude(scaling, scaling.factor)):
        return f"vLLM leaves out attention_factor and mscale for {family}; to serve it there, use yarn without them."
    implied = architecture.max_position_embeddings / (scaling.original_max_position_embeddings or 1)
    if kind == "longrope" and not math.isclose(trained, _plain_amplitude(scaling, implied)):
        return (
            "vLLM takes LongRoPE's scale of attention from the maximum length alone; to serve it there, use longrope "
            f"with no attention_factor, and with a factor of {implied:g}."
        )
    return None


def _plain_amplitude(scaling: RopeScaling, factor: float | None) -> float:
    """The amplitude of RoPE that follows from the scaling's type and this factor alone."""
    keys = {"factor": factor, "attention_factor": None, "mscale": None, "mscale_all_dim": None}
    return Rope(0, 0, scaling.model_copy(update=keys)).amplitude()


def _has_deepseeks_scales(scaling: RopeScaling, amplitude: float) -> bool:
    """vLLM takes the amplitude from the two mscales. An attention_factor of 1 only stops it sharpening the logits."""
    growth = 0.1 * math.log(scaling.factor or 1)
    over = 1 + growth * (1 if scaling.mscale is None else scaling.mscale)
    under = 1 + growth * (scaling.mscale_all_dim or 0)
    return math.isclose(amplitude, over / under) and not (scaling.attention_factor == 1 and under > 1)
