"""The options of `jaxcp generate`."""

import math
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jaxcp._errors import InputError
from jaxcp.cli.options import MAX_TOKENS, MODEL_HELP, Step, at_step, numbers, refuse_idle

_CHOICES: dict[str, bool | Literal["auto"]] = {"auto": "auto", "true": True, "false": False}


def generate(
    options: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="It follows any --text. If repeated, each is answered.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="FILE", help="A path or glob whose text starts the prompt, or - for stdin.")
    ] = None,
    records: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="JSON Lines with messages, prompt or prompt_ids; a path, a glob, or - for stdin."),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt, where a record has none.")] = None,
    apply_chat_template: Annotated[
        bool | None,
        Option("--apply-chat-template/--no-chat-template", help="By default it applies if the model has one."),
    ] = None,
    chat_template: Annotated[str | None, Option(metavar="FILE", help="A Jinja file, in place of the model's.")] = None,
    chat_template_kwargs: Annotated[
        str, Option(metavar="{KEY: VALUE}", show_default=False, help="Such as '{enable_thinking: false}'.")
    ] = "{}",
    parse_special_tokens: Annotated[
        Literal["auto", "true", "false"],
        Option(help="Whether a text outside the chat template means the special tokens that it spells."),
    ] = "auto",
    prompt_column: Annotated[str | None, Option(metavar="NAME", help="The records' column for the prompt.")] = None,
    ignore_columns: Annotated[
        str | None, Option(metavar="NAME,...", help="Columns that are only copied to the answers.")
    ] = None,
    max_new_tokens: Annotated[
        int, Option(min=1, max=MAX_TOKENS, metavar="N", help="The most tokens of an answer.")
    ] = 512,
    temperature: Annotated[
        float | None,
        Option(metavar="X", help="By default 0, which is greedy; or 1 with --top-k, --top-p, --samples or --seed."),
    ] = None,
    top_k: Annotated[int | None, Option(min=1, metavar="N", help="Draw only from the N likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="X", help="Draw only from the likeliest tokens that have this probability.")
    ] = None,
    samples: Annotated[int, Option(min=1, max=2**16, metavar="N", help="Answers for each prompt.")] = 1,
    seed: Annotated[
        int | None, Option(min=0, max=2**31 - 1, metavar="N", help="By default 0, so a job repeats its answers.")
    ] = None,
    stop_tokens: Annotated[
        str | None, Option(metavar="N,N,...|none", help="The ids that end an answer; by default the model's own.")
    ] = None,
    step: Step = None,
    context: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Devices that split each row; by default 1, or all of several processes'."),
    ] = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], Option(help="Of the activations; auto is bfloat16, but not on a CPU.")
    ] = "auto",
    distributed: Annotated[
        str, Option(metavar="{KEY: VALUE}", show_default=False, help="A config's section of that name.")
    ] = "{}",
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines even for one answer.")] = False,
    log_probs: Annotated[bool, Option("--log-probs", help="Add each token's id and log-probability.")] = False,
    output: Annotated[str | None, Option(metavar="FILE", help="Write JSON Lines to this file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on after the answers in that file.")] = False,
    save_every: Annotated[
        int, Option(min=1, metavar="N", help="Prompts that are answered together, and then written.")
    ] = 64,
) -> None:
    """Answer a prompt, a long text, or each record of a file.

    Standard output gets only the answers: one as plain text, and several as JSON Lines. Each line has its record's
    fields, generated_text and is_truncated.
    """
    prompts = prompt or []
    texts = text or []
    files = records or []
    _check_inputs(prompts, texts, files)
    refuse_idle(options, bool(files), "--records", "prompt_column", "ignore_columns")
    refuse_idle(options, output is not None, "--output", "overwrite", "resume")
    uses_template = apply_chat_template is not False
    refuse_idle(options, uses_template, "the chat template", "system", "chat_template", "chat_template_kwargs")
    if overwrite and resume:
        raise InputError("--overwrite replaces the file, and --resume keeps its answers; pass only one.")
    if empty := [name for name in ("chat_template", "prompt_column") if options.params[name] == ""]:
        raise InputError(f"--{empty[0].replace('_', '-')} is empty; give it a name, or remove it.")

    if temperature is None:
        temperature = 0.0 if (top_k, top_p, samples, seed) == (None, None, 1, None) else 1.0
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature={temperature} must be a number from 0 on; try 0.7, or 0 for greedy answers.")
    if top_p is not None and not 0 <= top_p <= 1:
        raise InputError(f"--top-p={top_p} must be a number from 0 to 1; try 0.9.")
    refuse_idle(options, temperature > 0, "a --temperature above 0", "top_k", "top_p")
    refuse_idle(options, temperature > 0 or samples == 1, "a --temperature above 0", "samples")
    stops = _stop_tokens(stop_tokens)

    from jaxcp._schema import parse_yaml, validate
    from jaxcp.distributed.launch import DistributedConfig
    from jaxcp.tools.generate import Decoding, Machines, Output, generate
    from jaxcp.tools.generate.questions import Framing, Inputs

    framing = Framing(
        system=system,
        apply_chat_template="auto" if apply_chat_template is None else apply_chat_template,
        chat_template=chat_template,
        chat_template_kwargs=parse_yaml(chat_template_kwargs, "--chat-template-kwargs"),
        parse_special_tokens=_CHOICES[parse_special_tokens],
        prompt_column=prompt_column,
        ignore_columns=ignore_columns.split(",") if ignore_columns else [],
    )
    decoding = Decoding(max_new_tokens, temperature, top_k, top_p, stops, samples, seed or 0, save_every)
    needs_json = as_json or log_probs or bool(files) or len(prompts) > 1 or samples > 1
    launch = validate(DistributedConfig, parse_yaml(distributed, "--distributed"), "--distributed: ")
    generate(
        at_step([model], step)[0],
        Inputs(prompts, texts, files),
        framing,
        decoding,
        Output(output, overwrite, resume, needs_json, log_probs),
        Machines(context, dtype, launch),
    )


def _check_inputs(prompts: list[str], texts: list[str], records: list[str]) -> None:
    if not (prompts or texts or records):
        raise InputError("there is nothing to answer; pass --prompt TEXT, --text FILE or both, or --records FILE.")
    if records and (prompts or texts):
        raise InputError("each of --records holds its whole prompt; remove --prompt and --text, or remove --records.")
    if [*texts, *records].count("-") > 1:
        raise InputError("standard input can be read only once; pass `-` once.")


def _stop_tokens(text: str | None) -> list[int] | None:
    if text is None:
        return None
    return [] if text == "none" else numbers("--stop-tokens", text, int, 0, 2**31 - 1)
