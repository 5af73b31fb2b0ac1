"""`jaxcp plan` for generation, alone and in GRPO."""

import json
import re

import pytest
from typer.testing import CliRunner

from jaxcp.cli import app
from jaxcp.train.config import load_config

GENERATE = "--generate", "models/llama3_8b.yaml"
GRPO = "--config", "configs/smollm2_grpo.yaml", "model.source=models/llama3_2_1b.yaml", "objective.max_new_tokens=512"


def plan(devices, *more):
    arguments = ["plan", "--gpu", "h100", "--devices", str(devices), *more]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_generation_counts_the_cache_and_the_weights():
    found = json.loads(plan(8, *GENERATE, "--prompt-tokens", str(2**21), "--samples", "4", "--json").stdout)
    (layout,) = [each for each in found["layouts"] if each["mesh"]["sequence"] == 8]
    token_bytes = 32 * 2 * 8 * 128 * 2
    assert layout["prompt_cache_bytes"] == 2**21 * token_bytes // 8
    assert layout["answer_cache_bytes"] == 4 * 512 * token_bytes // 8
    assert layout["held_bytes"] == pytest.approx(4 * 8.03e9 / 8, rel=0.01)
    assert layout["decoding_weight_bytes"] == pytest.approx(2 * 8.03e9 / 8, rel=0.01)
    assert 1 < layout["estimated_seconds_per_token"] / ((2**21 * token_bytes + 15e9) / 8 / 3e12) < 1.5
    assert 1 < layout["estimated_prefill_seconds"] / (2 * 32 * 4096 * 2**42 / 445e12 / 8) < 1.1
    seconds = [each["estimated_seconds"] for each in found["layouts"]]
    assert seconds == sorted(seconds)


def test_if_a_prompt_does_not_fit_it_says_what_would():
    result = plan(1, *GENERATE, "--prompt-tokens", "500000")
    ((needed, longest),) = re.findall(r"(\d+) devices would, and these take prompts of up to ([\d,]+)", result.output)
    length = int(longest.replace(",", ""))
    assert f"the longest prompt that fits has {longest} tokens" in plan(1, *GENERATE, "--longest").output
    tried = (needed, 500_000), (1, length), (1, length * 17 // 16)
    codes = [plan(devices, *GENERATE, "--prompt-tokens", str(tokens)).exit_code for devices, tokens in tried]
    assert (result.exit_code, codes) == (2, [0, 0, 2])


def test_grpo_shows_its_sampling_beside_the_step():
    (layout,) = json.loads(plan(1, *GRPO, "--prompt-tokens", "4096", "--json").stdout)["layouts"]
    sampling = layout["sampling"]
    assert [sampling[key] for key in ("prompts", "prompt_tokens", "samples", "max_new_tokens")] == [6, 4096, 8, 512]
    assert sampling["held_bytes"] == pytest.approx(3 * 4 * 1.236e9, rel=0.01)  # the weights and AdamW's moments
    assert sampling["prompt_cache_bytes"] == 8 * 4096 * 16 * 2 * 8 * 64 * 2  # a batch has room for 8 prompts
    assert load_config(GRPO[1], [*GRPO[2:], *layout["overrides"]]).data.seq_len == 4095 + 8 * 513
    assert "Each round first samples 6 prompts of 4,096 tokens" in plan(2, *GRPO, "--prompt-tokens", "4096").output


def test_grpo_says_if_only_its_sampling_does_not_fit():
    result = plan(1, *GRPO, "objective.samples=4096")
    assert "its train step does, but not its sampling" in result.output
    assert result.exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "pass either --config"),
        ([*GENERATE, *GRPO[:2]], "pass either --config"),
        (GENERATE, "pass --prompt-tokens N, or --longest"),
        ([*GENERATE, "--longest", "--prompt-tokens", "9"], "pass only one"),
        ([*GENERATE, "--longest", "seed=1"], "seed=1 changes a config"),
        ([*GENERATE, "--longest", "--host-memory", "9"], "--host-memory=9 has no effect"),
        ([*GRPO, "--samples", "2"], "--samples=2 has no effect without --generate"),
        (["--config", "configs/llama_cp4.yaml", "--prompt-tokens", "9"], "set data.seq_len"),
        (["--generate", "models/gpt2.yaml", "--prompt-tokens", "1000"], "more positions than this gpt2's 1024"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    result = plan(1, *arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
