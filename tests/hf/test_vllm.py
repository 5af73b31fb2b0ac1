"""An export has the keys that vLLM reads, and a run names the scalings that vLLM would compute differently."""

import json

import pytest
import transformers

import jaxcp
from jaxcp.hf.config import architecture_of
from jaxcp.hf.export import Description
from jaxcp.hf.vllm import difference_in_vllm
from jaxcp.models.context_extension import ModelConfig, rescaled
from jaxcp.models.parsing import read_architecture
from tests.hf.helpers import LONGROPE, YARN, tiny_config, tiny_model

NEW_YARN = {"rope_type": "yarn", "factor": 64}


def scaled(architecture, scaling, replaces=True):
    return rescaled(architecture, ModelConfig(source="base", rope_scaling=scaling, replace_rope_scaling=replaces))


def test_gpt_oss_is_exported_with_both_bounds_of_yarn(tmp_path):
    description = Description(scaled(read_architecture("models/gpt_oss_20b.yaml"), NEW_YARN), {}, {})
    description.write(tmp_path, None)  # as a run stores it, and must find it again when it resumes
    assert "beta_fast" not in json.loads((tmp_path / "config.json").read_text())["rope_scaling"]
    description.as_exported().write(tmp_path, None)
    rope = transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters
    assert (rope["factor"], rope["beta_fast"], rope["beta_slow"]) == (64, 32, 1)
    exported = architecture_of(json.loads((tmp_path / "config.json").read_text()), "the export")
    assert scaled(exported, NEW_YARN, replaces=False) == exported


def test_ministral_3_is_exported_with_the_growth_of_its_queries_at_the_top_level(tmp_path):
    jaxcp.hf.save(jaxcp.hf.from_torch(tiny_model("ministral3")), tmp_path)
    growth = transformers.AutoConfig.from_pretrained(tmp_path).llama_4_scaling
    assert growth == {"beta": 0.4, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("variant", "scaling", "remedy"),
    [
        ("llama2", YARN | {"attention_factor": 2}, None),
        ("llama2", {"rope_type": "linear", "factor": 2}, None),
        ("llama2", {"rope_type": "dynamic", "factor": 2}, "use rope_type: yarn"),
        ("gemma4", {"rope_type": "linear", "factor": 2}, "use rope_type: default with a larger rope_theta"),
        ("gemma4", {"rope_type": "default", "rope_theta": 4e6}, None),
        ("gpt_oss", YARN, None),
        ("gpt_oss", YARN | {"attention_factor": 2}, "use yarn without them"),
        ("gpt_oss", {"rope_type": "linear", "factor": 2}, "use rope_type: yarn"),
        ("gpt_oss", {"rope_type": "default"}, "use rope_type: yarn"),
        ("deepseek_v3", {"rope_type": "default"}, None),
        ("deepseek_v3", YARN, None),
        ("deepseek_v3", YARN | {"mscale": 1, "mscale_all_dim": 1}, None),
        ("deepseek_v3", YARN | {"mscale_all_dim": 1}, "with both mscale and mscale_all_dim or neither"),
        ("deepseek_v3", YARN | {"attention_factor": 2}, "use yarn with no attention_factor"),
        ("deepseek_v3", YARN | {"attention_factor": 1, "mscale": 1, "mscale_all_dim": 1}, "no attention_factor"),
        ("deepseek_v3", YARN | {"truncate": False}, "use yarn without that key"),
        ("deepseek_v3", {"rope_type": "linear", "factor": 2}, "use rope_type: yarn"),
        ("phi3", LONGROPE | {"factor": 4}, None),
        ("phi3", LONGROPE | {"factor": 4, "attention_factor": 2}, "no attention_factor, and with a factor of 4"),
    ],
)
def test_a_scaling_that_vllm_computes_differently_is_named_with_one_that_it_reads(variant, scaling, remedy):
    architecture = architecture_of(json.loads(tiny_config(variant).to_json_string(use_diff=False)), variant)
    difference = difference_in_vllm(scaled(architecture, scaling))
    assert difference is None if remedy is None else remedy in difference
