"""The features that the runs combine, and the config of a run.

A feature whose name is a config key sets that key. The others say what a check does, and start with a capital.
"""

from pathlib import Path

import yaml

from benchmarks.together.cover import Run, Space
from jaxcp.train.config import Config, load_config

# Each family's keys beside those of the tiny Llama, unless it has a tiny file of its own. The families that are left
# out have no kind of layer that these lack.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 9, "num_hidden_layers": 4},
    "gpt_oss": {"head_dim": 8, "sliding_window": 9, "num_hidden_layers": 4, "num_local_experts": 4},
    "gemma4_text": {
        **{"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "num_hidden_layers": 4},
        **{"layer_types": ["sliding_attention", *["full_attention"] * 3], "num_kv_shared_layers": 2},
        **{"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    },
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 9, "num_local_experts": 4},
    "olmo3": {
        **{"rope_local_base_freq": 100, "layer_types": ["full_attention"] * 2},
        **{"rope_scaling": {"rope_type": "dynamic", "factor": 2}, "max_position_embeddings": 24},
    },
}
TINY_FILES = {"gemma3": "gemma_tiny", "deepseek": "deepseek_tiny", "qwen3_next": "qwen3_next_tiny", "gpt2": "gpt2_tiny"}
# Between them, the teachers have every kind of mixer, experts, and a width, a window and a vocabulary of their own.
TEACHERS = {
    "gemma2_padded": (
        "gemma2",
        {"sliding_window": 13, "layer_types": ["sliding_attention"] * 4, "vocab_size": 288, "hidden_size": 96},
    ),
    "deepseek_experts": ("deepseek", {"num_hidden_layers": 2, "first_k_dense_replace": 0}),
    "qwen3_next": ("qwen3_next", {}),
}

MODEL = {"Family": [*FAMILIES, *TINY_FILES]}
LAYOUT = {
    "parallel.strategy": ["auto", "ring", "all_gather", "ulysses", "hierarchical", "halo", "split_kv", "latent_ring"],
    # On a CPU `auto` takes `layer`. On a card it takes one of the next three, or that.
    "train.remat": ["auto", "none", "products", "full", "offload", "offload_inputs"],
    "parallel": [
        "{context: 4}",
        "{context: 3}",
        "{data: 2, context: 2}",
        "{fsdp: 2, tensor: 2, context: 2}",
        "{pipeline: 2, context: 2}",
    ],
    "train": ["{dtype: float32}", "{dtype: bfloat16}", "{dtype: float32, quantize: fp8}"],
    "train.quantize_linear": ["null", "fp8"],
    "parallel.expert": ["1", "2"],
    "train.prefetch_weights": ["true", "false"],
    "train.head_tile": ["null", "1"],
    "train.mlp_tile": ["null", "7"],
}
BATCHES = {
    "data": ["{packing: best_fit}", "{packing: concatenate}", "{document_mask: false}"],
    "data.share_prefixes": ["false", "true"],
    "parallel.dynamic": ["false", "true"],
    "train.microbatches": ["null", "2"],
}
LORA = {"lora": ["null", "{rank: 4, alpha: 8}"]}

_SAMPLING = "samples: 2, prompts_per_step: 2, max_new_tokens: 5, temperature: 0.7"
GRPO = f"{{name: grpo, rewards: benchmarks.together.features:reward, beta: 0.1, {_SAMPLING}}}"
ON_POLICY = f"{{name: distill, on_policy: true, beta: 1, {_SAMPLING}}}"
NEXT_TOKEN = "{name: next_token}"
DPO = "{name: dpo}"
DISTILL = "{name: distill}"
DISTILLATION = {
    "objective": [DISTILL],
    "Teacher": list(TEACHERS),
    "objective.beta": ["0", "1", "0.3"],
    "objective.temperature": ["1", "2"],
    "objective.next_token_weight": ["0", "0.5"],
}


def _space(check: str, features: dict[str, list[str]], **subjects: list[str]) -> Space:
    """With `subjects`, it wants only the pairs that have one of those values. The others are pairs of a step."""
    choices = {(name, value) for name, values in subjects.items() for value in values}
    return Space(check, features, choices or None, ("Family", "parallel"), costly=("train", "train.quantize_linear"))


_OBJECTIVES = {"objective": [NEXT_TOKEN, DPO, GRPO], "model.mtp_depth": ["0", "1"]}
_RECORDS = {
    "objective": [GRPO, ON_POLICY, NEXT_TOKEN, DPO, DISTILL],
    "Adapter": ["none", "new", "continued"],
    "Optimizer": ["sgd", "optax"],
    "Capacity": ["1", "4"],
}
_NEW_IN_TRAINER = {"objective": [GRPO, ON_POLICY], "Adapter": ["continued"], "Optimizer": ["optax"], "Capacity": ["4"]}
_ADAPTERS = {"Adapter": ["none", "merged", "unmerged"]}
# Plain documents are what a step has, too.
_CALLS = {"Mask": ["documents", "spans", "tree"], "Inputs": ["ids", "inputs_embeds"]} | _ADAPTERS
_NEW_IN_CALLS = {"Mask": ["spans", "tree"], "Inputs": ["inputs_embeds"], "Adapter": ["unmerged"]}
# The spaces of a group share their pairs, since their checks compare the same results.
GROUPS = {
    "training": [
        _space("trainer", MODEL | _RECORDS | LAYOUT | BATCHES, **_NEW_IN_TRAINER),
        _space("verify", MODEL | DISTILLATION | LAYOUT | BATCHES | LORA, **DISTILLATION),
        _space("verify", MODEL | LAYOUT | BATCHES | LORA | _OBJECTIVES),
    ],
    "a loaded model": [_space("loaded", MODEL | _CALLS | LAYOUT, **_NEW_IN_CALLS)],
    "generation": [
        _space("generate", MODEL | {"Samples": ["2"]} | _ADAPTERS | LAYOUT, Samples=["2"], Adapter=["unmerged"])
    ],
}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(ids) % 17 for ids in completion_ids]


def config_file(folder: Path) -> Path:
    return folder / "config.yaml"


def write_files(folder: Path) -> None:
    """Writes the config that all runs override, and a file of sizes for each family and each teacher."""
    config = {"data": {"seq_len": 61, "batch_size": 4}, "train": {"steps": 1, "compile_cache": None}}
    config |= {"output_dir": str(folder / "run"), "watch": {"tensorboard": False}}
    config_file(folder).write_text(yaml.safe_dump(config))
    llama = _sizes("llama_tiny")
    models = {name: llama | {"model_type": name} | keys for name, keys in FAMILIES.items()}
    models |= {name: _sizes(file) for name, file in TINY_FILES.items()}
    models |= {name: models[family] | keys for name, (family, keys) in TEACHERS.items()}
    for name, keys in models.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys))


def _sizes(file: str) -> dict[str, object]:
    return yaml.safe_load(Path(f"models/{file}.yaml").read_text())


def overrides_of(run: Run, folder: Path) -> list[str]:
    overrides = [f"model.source={folder / run['Family']}.yaml"]
    overrides += [f"{name}={value}" for name, value in run.items() if name.islower()]
    if section := {"new": LORA["lora"][1], "continued": "{}"}.get(run.get("Adapter", "")):
        overrides.append(f"lora={section}")
    if "distill" in run.get("objective", ""):
        overrides.append(f"objective.teacher={folder / run.get('Teacher', 'gemma2_padded')}.yaml")
    return overrides


def config_of(run: Run, folder: Path) -> Config:
    return load_config(str(config_file(folder)), overrides_of(run, folder))
