"""Runs the tutorial's commands as its page gives them, with a tiny model in place of the real one."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxcp
from tests.hf.helpers import from_folder, logits_of, random_tokens, tiny_model, tiny_tokenizer
from tests.training.helpers import column, read_metrics
from tests.training.test_hosts import free_address

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.mark.exhaustive
def test_from_a_first_look_at_the_data_through_a_crash_to_the_same_logits_in_transformers(tmp_path):
    tiny_model("llama2", max_position_embeddings=256).save_pretrained(tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "base")

    page = (
        PAGE.read_text("utf-8")
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base")
        .replace("127.0.0.1:7777", free_address())
    )
    describe, look, start, resume, score, chat, grpo, take_away = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}}

    def shell(commands):
        result = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, timeout=900, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "this layout matches one device" in shell(describe + look)

    with subprocess.Popen(["bash", "-c", start + "wait"], start_new_session=True, **options) as processes:
        while not (tmp_path / "runs/first/checkpoints/2").exists():
            assert processes.poll() is None
            time.sleep(0.002)
        os.killpg(processes.pid, signal.SIGKILL)
    assert re.search("resuming from step [246]", shell(resume))
    shell("jaxcp train --config run.yaml parallel.context=1 output_dir=unbroken")
    for name in "step", "loss", "grad_norm":
        found, expected = (column(read_metrics(tmp_path / run), name) for run in ("runs/first", "unbroken"))
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=name)

    shell(score)
    base, extended = json.loads((tmp_path / "eval.json").read_text())["models"]
    assert (base["max_position_embeddings"], extended["max_position_embeddings"]) == (256, 512)

    best = re.search(r"the best checkpoint is step (\d+)", shell(chat))[1]
    assert (tmp_path / "runs/chat/config.yaml").exists()
    assert f"runs/chat at step {best}" in shell(grpo)
    assert len(column(read_metrics(tmp_path / "runs/grpo"), "reward")) == 30

    shell(take_away)
    assert "GRPO" in (tmp_path / "finished/README.md").read_text()
    finished = from_folder(tmp_path / "finished")
    assert finished.config.max_position_embeddings == 512
    tokens = random_tokens(1, 300)
    np.testing.assert_allclose(jaxcp.hf.load(tmp_path / "runs/grpo")(tokens), logits_of(finished, tokens), atol=1e-4)
