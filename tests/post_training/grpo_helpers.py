"""A tiny model whose answers have many lengths, with prompts for it and a reward function that records its calls."""

import json

import numpy as np

import jaxcp
from tests.hf.helpers import tiny_model, tiny_tokenizer
from tests.post_training.helpers import write
from tests.training.helpers import read_metrics

STOPS = list(range(50))  # a sixth of the vocabulary
RATE = 0.02  # after a much larger step some ratios are huge, and they magnify rounding
REWARDS = """
import json
from pathlib import Path

FAULT = Path(__file__).with_name("fault")

def scored(ids):
    return None if ids[0] % 7 == 0 else sum(ids) % 5 / 4

def idle(completions):
    return [None] * len(completions)

def logged(completion_ids, prompt_ids, trainer_state, **_):
    if FAULT.exists() and trainer_state.global_step == int(FAULT.read_text()):
        raise KeyError("no such answer")
    with Path(__file__).with_name("calls.jsonl").open("a") as file:
        file.write(json.dumps({"prompt_ids": prompt_ids, "completion_ids": completion_ids}) + "\\n")
    return [scored(ids) for ids in completion_ids]
"""


def prepare(folder, variant="llama3", lengths=(11, 3, 7, 9)):
    model = tiny_model(variant, max_position_embeddings=128)
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    rng = np.random.default_rng(0)
    write(folder / "prompts.jsonl", [{"prompt_ids": rng.integers(50, 300, n).tolist()} for n in lengths])
    (folder / "rewards.py").write_text(REWARDS)
    config = {
        "output_dir": f"{folder}/run",
        "model": {"source": f"{folder}/base"},
        "objective": {
            "name": "grpo",
            "rewards": [f"{folder}/rewards.py:logged"],
            "samples": 4,
            "prompts_per_step": 2,
            "max_new_tokens": 6,
        },
        "data": {"files": f"{folder}/prompts.jsonl", "seq_len": 128},
        "parallel": {"context": 1},
        "train": {"steps": 4},
        "optimizer": {"name": "sgd", "learning_rate": RATE, "decay": "constant", "clip_norm": None},
        "watch": {"tensorboard": False},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return model


def train(folder, *overrides, name="run", **options):
    jaxcp.train.run(folder / "run.yaml", [f"output_dir={folder / name}", *overrides], **options)
    return read_metrics(folder / name)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def taken_calls(folder):
    """Returns the reward function's calls since this was last asked."""
    calls = read_lines(folder / "calls.jsonl")
    (folder / "calls.jsonl").unlink()
    return calls


def results(metrics):
    return [
        {key: x for key, x in line.items() if "second" not in key and key not in ("tflops", "peak_memory_bytes")}
        for line in metrics
    ]
