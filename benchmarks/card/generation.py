"""Times decoding beside transformers, and a step of GRPO, for Llama 3.2 1B in bfloat16 with random weights."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.card.attention import Result
from benchmarks.card.runner import wait_for_the_card
from benchmarks.gpu_train import cache_filled_by
from jaxcp.models.parsing import read_architecture
from jaxcp.runtime.model import LanguageModel
from jaxcp.train import Trainer

_ROUNDS = 3  # of which the first is not timed
# Of the mean difference between two log-probabilities of the same token. Those of unrelated tokens differ by about 1.
_MOST_GAP = 0.1


class Sizes(NamedTuple):
    model: str
    dtype: str
    long_prompt: int
    new_tokens: int
    prompt_of_grpo: int
    prompts_per_step: int


FULL = Sizes("models/llama3_2_1b.yaml", "bfloat16", 32_768, 256, 1024, 8)
REHEARSED = Sizes("models/llama_tiny.yaml", "float32", 64, 8, 16, 2)


def _prompts(sizes: Sizes, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, read_architecture(sizes.model).vocab_size, (count, length)).tolist()


def _in_jaxcp(sizes: Sizes) -> Result:
    """The rate counts only if the answer's log-probabilities are those of a forward pass with no cache."""
    from benchmarks.decode import in_jaxcp, timed

    architecture = read_architecture(sizes.model)
    model = jax.jit(lambda key: LanguageModel(architecture, sizes.dtype, key))(jax.random.key(0))
    (prompt,) = _prompts(sizes, 1, sizes.long_prompt)
    (answer,) = model.generate([prompt], sizes.new_tokens, temperature=0)
    uncached = np.asarray(model.log_probs(np.array([prompt + answer.tokens])))[0, len(prompt) :]
    result = {"name": "jaxcp, one token", "gap_to_uncached": float(np.abs(uncached - answer.log_probs).mean())}
    if not result["gap_to_uncached"] <= _MOST_GAP:
        return result | {"failure": "its log-probabilities differ from those with no cache"}
    return result | _speed([timed(in_jaxcp(model, prompt, sizes.new_tokens, 1)) for _ in range(_ROUNDS - 1)])


def _in_transformers(sizes: Sizes) -> Result:
    import torch
    import transformers

    from benchmarks.decode import in_transformers, timed

    config = transformers.AutoConfig.for_model(**read_architecture(sizes.model).as_json())
    with torch.device("cpu" if sizes == REHEARSED else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=sizes.dtype, attn_implementation="sdpa")
    (prompt,) = _prompts(sizes, 1, sizes.long_prompt)
    # Its rate is the same for each token, and it is slow, so a quarter of the tokens saves the card's time.
    rounds = [timed(in_transformers(model.eval(), prompt, sizes.new_tokens // 4, 1)) for _ in range(_ROUNDS)]
    return {"name": f"transformers {transformers.__version__}, one token"} | _speed(rounds[1:])


def _speed(rounds: list[Any]) -> Result:
    rate = statistics.median(each.rate for each in rounds)
    first_token = statistics.median(each.first_token for each in rounds)
    return {"seconds": 1 / rate, "tokens_per_second": rate, "first_token_seconds": first_token}


def decoding(sizes: Sizes) -> Iterator[Result]:
    """One greedy answer after a long prompt. Each side has its own random weights, which do not decide the time."""
    import torch

    with cache_filled_by(partial(_in_jaxcp, sizes)):
        wait_for_the_card()
        theirs = _in_transformers(sizes)
        yield theirs
        gc.collect()
        torch.cuda.empty_cache()
        ours = _in_jaxcp(sizes)
    if "seconds" in ours:
        ours |= {"peer": "transformers", "speed_over_peer": theirs["seconds"] / ours["seconds"]}
    yield ours


def share_of_even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between the samples of random weights."""
    return [statistics.mean(token % 2 == 0 for token in tokens) for tokens in completion_ids]


def _steps_of_grpo(sizes: Sizes, count: int) -> list[dict[str, Any]]:
    """It trains adapters, so that the checkpoint at its end takes no time. A row holds a prompt and its 8 samples."""
    records = [{"prompt_ids": ids} for ids in _prompts(sizes, sizes.prompts_per_step, sizes.prompt_of_grpo)]
    row = sizes.prompt_of_grpo + 12 * sizes.new_tokens
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            f"output_dir={folder}/run",
            f"model.source={sizes.model}",
            f"objective.rewards={__name__}:share_of_even_ids",
            f"objective={{samples: 8, prompts_per_step: {len(records)}, max_new_tokens: {sizes.new_tokens}}}",
            f"data={{files: null, batch_size: {len(records)}, seq_len: {row}}}",
            f"train.dtype={sizes.dtype}",
            "lora.rank=16",
            "watch.tensorboard=false",
        ]
        with Trainer("configs/smollm2_grpo.yaml", overrides) as trainer:
            return [_timed_step(trainer, records) for _ in range(count)]


def _timed_step(trainer: Trainer, records: list[dict[str, Any]]) -> dict[str, Any]:
    """Its `seconds` are those of sampling, rewards and the update together."""
    started = time.perf_counter()
    return trainer.step(records) | {"seconds": time.perf_counter() - started}


def grpo_step(sizes: Sizes) -> Iterator[Result]:
    with cache_filled_by(partial(_steps_of_grpo, sizes, 1)):
        wait_for_the_card()
        steps = _steps_of_grpo(sizes, _ROUNDS)
    result = {
        "name": f"a LoRA step of GRPO on {sizes.prompts_per_step} x 8 samples",
        "sampler_gap": max(step["sampler_gap"] for step in steps),
        "sampler_gap_max": max(step["sampler_gap_max"] for step in steps),
    }
    if not result["sampler_gap"] <= _MOST_GAP:
        yield result | {"failure": "the sampler's log-probabilities differ from the trainer's"}
        return
    seconds = statistics.median(step["seconds"] for step in steps[1:])
    sampling = statistics.median(step["sampling_seconds"] for step in steps[1:])
    yield result | {"seconds": seconds, "share_of_sampling": sampling / seconds}
