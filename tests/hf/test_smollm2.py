"""Downloads and tests the real HuggingFaceTB/SmolLM2-135M, whose 9 heads and 3 KV heads 4 devices do not divide."""

import inspect
import textwrap

import numpy as np
import pytest
import transformers

import jaxcp
from jaxcp.hf.tokenizer import open_tokenizer
from jaxcp.runs.source import open_run
from tests.cases import cpu_mesh
from tests.hf.helpers import from_folder, logits_of, succeed
from tests.training.helpers import read_metrics, users_environment

pytestmark = pytest.mark.slow
NAME, TEXT = "HuggingFaceTB/SmolLM2-135M", inspect.getsource(textwrap) + "price:    2.00"


def test_logits_on_four_devices():
    ids = open_tokenizer(NAME).encode([TEXT])[0]
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids
    tokens = ids[None, :512]
    logits = jaxcp.hf.load(NAME, cpu_mesh(4))(tokens)
    assert np.abs(logits - logits_of(from_folder(NAME, dtype="float32"), tokens)).max() < 1e-3


@pytest.mark.exhaustive
def test_after_training_with_yarn_the_export_gives_the_trainers_logits(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    options = {"cwd": tmp_path, "env": users_environment()}
    short = "data={files: text.txt, seq_len: 128}", "train.steps=2", "optimizer.warmup_steps=0", "parallel.context=4"
    succeed("train", "--config", "configs/smollm2_16k.yaml", "output_dir=run", *short, **options)
    assert read_metrics(tmp_path / "run")[0]["loss"] < 4
    assert open_run(str(tmp_path / "run")).architecture.max_position_embeddings == 16_384
    succeed("export", "run", "out", **options)
    output = succeed("compare", "run", "out", "--samples", "1", "--context", "4", with_torch=True, **options)
    print(output)
    assert "logits agree within" in output
