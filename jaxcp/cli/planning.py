"""The options of `jaxcp plan`."""

from typing import Annotated, Literal

import typer
from typer import Option

from jaxcp._errors import InputError
from jaxcp.cli.options import (
    MAX_DEVICES,
    MAX_TOKENS,
    DevicesPerHost,
    Overrides,
    config_on_cpu,
    refuse_idle,
    stay_on_cpu,
)


def plan(
    options: typer.Context,
    gpu: Annotated[str, Option(metavar="NAME", help="Such as h100 or a100.")],
    devices: Annotated[int, Option(min=1, max=MAX_DEVICES, metavar="N", help="The total number of devices.")],
    config: Annotated[str | None, Option(metavar="FILE", help="A YAML file, such as configs/llama_cp4.yaml.")] = None,
    overrides: Overrides = None,
    generate: Annotated[
        str | None,
        Option(metavar="MODEL", help="Plan generation in place of a config: by a run, a hub id, a folder or sizes."),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option(
            min=1, max=MAX_TOKENS, metavar="N", help="The length of each prompt, for --generate or a run that samples."
        ),
    ] = None,
    prompts: Annotated[int, Option(min=1, max=2**20, metavar="N", help="How many prompts there are.")] = 1,
    samples: Annotated[int, Option(min=1, max=2**16, metavar="N", help="Answers for each prompt.")] = 1,
    max_new_tokens: Annotated[int, Option(min=1, max=MAX_TOKENS, metavar="N", help="The tokens of an answer.")] = 512,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], Option(help="Of generation's activations; auto is bfloat16.")
    ] = "auto",
    devices_per_host: DevicesPerHost = 8,
    top: Annotated[int, Option(min=1, metavar="N", help="How many layouts to show.")] = 5,
    confirms: Annotated[bool, Option("--compile", help="Confirm their memory by compiling for that card.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    longest: Annotated[
        bool, Option("--longest", help="Plan for the longest row or prompt that fits, not for data.seq_len.")
    ] = False,
    host_memory: Annotated[
        int | None, Option(min=1, metavar="GIB", help="The memory of each machine; by default 256 for each device.")
    ] = None,
) -> None:
    """Rank the layouts that fit by their estimated time, for a config or for generation. It needs no GPU."""
    if (config is None) == (generate is None):
        raise InputError("pass either --config FILE to plan its training, or --generate MODEL to plan generation.")
    refuse_idle(options, generate is not None, "--generate", "prompts", "samples", "max_new_tokens", "dtype")
    refuse_idle(options, config is not None, "--config", "host_memory")
    if overrides and config is None:
        raise InputError(f"{overrides[0]} changes a config, and has no effect with --generate; remove it.")
    if prompt_tokens and longest:
        raise InputError(f"--longest finds the length that --prompt-tokens={prompt_tokens} gives; pass only one.")
    if generate is not None and not (prompt_tokens or longest):
        raise InputError("--generate needs the length of the prompts; pass --prompt-tokens N, or --longest.")
    stay_on_cpu()
    settings = None if config is None else config_on_cpu(config, overrides)
    from jaxcp.parallel.hardware import named_hardware
    from jaxcp.tools.cluster import Cluster, Listing
    from jaxcp.tools.generation_estimate import Demand
    from jaxcp.tools.plan import report
    from jaxcp.tools.plan_generation import report_generation

    cluster = Cluster(named_hardware(gpu), devices, devices_per_host, host_memory)
    listing = Listing(gpu, top, confirms, as_json, longest)
    if settings:
        report(settings, cluster, listing, prompt_tokens)
    elif generate is not None:
        demand = Demand(prompts, prompt_tokens or 1, samples, max_new_tokens)
        report_generation(generate, dtype, demand, cluster, listing)
