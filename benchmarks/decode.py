"""SmolLM2-135M in float32 on one CPU device, beside transformers: the time to the first token, and the rate after it.

JAX_PLATFORMS=cpu python -m benchmarks.decode
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import torch
import transformers

import jaxcp
from jaxcp.runtime.model import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Timed(NamedTuple):
    first_token: float  # seconds
    rate: float  # tokens per second of all samples, after their first
    tokens: list[int]  # of the first sample


Generate = Callable[[Callable[[], None]], list[list[int]]]  # it calls its argument whenever it has drawn tokens


def timed(generate: Generate) -> Timed:
    times = [time.perf_counter()]
    answers = generate(lambda: times.append(time.perf_counter()))
    later_tokens = sum(len(answer) - 1 for answer in answers)
    return Timed(times[1] - times[0], later_tokens / (times[-1] - times[1]), answers[0])


def in_jaxcp(model: LanguageModel, prompt: list[int], new_tokens: int, samples: int) -> Generate:
    """The time after the first token includes making the copy of the weights that decoding reads."""

    def generate(tick: Callable[[], None]) -> list[list[int]]:
        options = {"temperature": float(samples > 1), "key": jax.random.key(0), "stop_tokens": [], "samples": samples}
        return [answer.tokens for answer in model.generate([prompt], new_tokens, progress=lambda *_: tick(), **options)]

    return generate


def in_transformers(model: transformers.PreTrainedModel, prompt: list[int], new_tokens: int, samples: int) -> Generate:
    """With the default cache."""
    model.generation_config.eos_token_id = None
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {}

    def generate(tick: Callable[[], None]) -> list[list[int]]:
        def never_stops(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            tokens[0, -1].item()  # waits for a GPU
            tick()
            return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

        criteria = transformers.StoppingCriteriaList([never_stops])
        tokens = torch.tensor([prompt], device=model.device)
        texts = model.generate(tokens, max_new_tokens=new_tokens, stopping_criteria=criteria, **options)
        return texts[:, len(prompt) :].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--samples", type=int, default=1, help="one is greedy")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prompt = np.random.default_rng(0).integers(0, 49_152, options.prompt).tolist()
    sizes = prompt, options.new_tokens, options.samples
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", attn_implementation="sdpa")
    sides = {"jaxcp": in_jaxcp(jaxcp.hf.load(MODEL), *sizes), "transformers": in_transformers(peer, *sizes)}
    timed(sides["jaxcp"])  # compiles
    rounds = [{name: timed(side) for name, side in sides.items()} for _ in range(options.rounds)]

    rates = {name: statistics.median(each[name].rate for each in rounds) for name in sides}
    for name, rate in rates.items():
        first_token = statistics.median(each[name].first_token for each in rounds)
        print(f"{name}: the first token after {first_token:.2f} s, and then {rate:.1f} tokens/s")
    print(f"jaxcp decodes at {rates['jaxcp'] / rates['transformers']:.2f} times transformers' rate")
    if options.samples == 1:
        print(f"the greedy answers are equal: {rounds[0]['jaxcp'].tokens == rounds[0]['transformers'].tokens}")


if __name__ == "__main__":
    main()
