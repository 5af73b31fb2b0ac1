import json
import os
import subprocess
import sys

import jax

from jaxcp.data.batches import Batches, Rows
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus
from jaxcp.models.families.llama import Llama
from jaxcp.parallel.mesh import mesh_of
from jaxcp.train.config import load_config
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.step import Stepper

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
# tests/conftest.py and .ci/run set these to save time.
OF_TESTS = (
    "JAX_COMPILATION_CACHE_DIR",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT",
    "LD_PRELOAD",
    "OMP_NUM_THREADS",
    "TESTS_START_QUICKLY",
    "XLA_FLAGS",
)


def make_stepper(*overrides, architecture=None, devices=None):
    config = load_config("configs/llama_cp4.yaml", overrides)
    mesh = mesh_of(config.parallel, devices or jax.devices("cpu"))
    return Stepper(config, sharded_model_of(config, architecture or Llama(**SIZES), mesh)), mesh


def batches_of(documents, seq_len, batch_size):
    return Batches([Rows(Corpus.of(documents), DataConfig(seq_len=seq_len))], [1], batch_size, seed=0)


def train_command(*overrides):
    return [sys.executable, "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", *overrides]


def users_environment():
    return {name: value for name, value in os.environ.items() if name not in OF_TESTS}


def run_trainer(folder, *overrides, env=None):
    """In `folder`, where `configs/` and `models/` do not exist and so resolve to the shipped ones."""
    return subprocess.run(train_command(*overrides), cwd=folder, env=env, capture_output=True, text=True, timeout=900)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(metrics, name):
    return [line[name] for line in metrics]
