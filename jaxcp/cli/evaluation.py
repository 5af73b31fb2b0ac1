"""The options of `jaxcp compare` and `jaxcp eval`."""

import math
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jaxcp._errors import InputError
from jaxcp.cli.options import MAX_TOKENS, MODEL_HELP, Step, at_step, numbers, refuse_idle

Devices = Annotated[int, Option("--context", min=1, metavar="N", help="Devices that split each row.")]


def compare(
    options: typer.Context,
    ours: Annotated[str, Argument(metavar="RUN_DIR", help=MODEL_HELP)],
    theirs: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face folder or a hub id, for transformers.")],
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="May be repeated.")] = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A path or glob to take samples from. By default, Python's own source."),
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The column of the records in --text.")] = None,
    samples: Annotated[int, Option(min=1, max=10_000, metavar="N", help="How many samples to take.")] = 4,
    tokens: Annotated[int, Option(min=2, max=MAX_TOKENS, metavar="N", help="Tokens in each sample.")] = 512,
    tolerance: Annotated[float, Option(metavar="X", help="Exit with 1 if a logit differs by more.")] = 1e-3,
    step: Step = None,
    context: Devices = 1,
) -> None:
    """Check a run's logits against a model in transformers."""
    takes_samples = bool(text or not prompt)
    refuse_idle(options, takes_samples, "--text", "samples", "tokens")
    refuse_idle(options, bool(text), "--text", "column")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance={tolerance} must be a number from 0 on; try 1e-3.")
    from jaxcp.eval.compare import Samples, compare

    sampling = Samples(text, column or None, samples, tokens) if takes_samples else None
    compare(at_step([ours], step)[0], theirs, prompt or (), sampling, tolerance, context)


def evaluate(
    options: typer.Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    text: Annotated[list[str] | None, Option(metavar="FILE", help="A path or glob, for loss by position.")] = None,
    tokens: Annotated[
        int | None,
        Option(min=2, max=MAX_TOKENS, metavar="N", help="Tokens in a window; by default the longest context."),
    ] = None,
    windows: Annotated[int, Option(min=1, metavar="N", help="Consecutive windows to take from each text.")] = 1,
    bucket: Annotated[int | None, Option(min=1, metavar="N", help="Targets in a point; by default an eighth.")] = None,
    longppl: Annotated[
        str | None, Option(metavar="MODEL", help="Add LongPPL, on the key tokens that this model finds in --text.")
    ] = None,
    short: Annotated[int, Option(min=1, max=MAX_TOKENS, metavar="N", help="Tokens in LongPPL's short context.")] = 4096,
    passkey: Annotated[str | None, Option(metavar="N,N,...", help="Lengths for the passkey grid.")] = None,
    tasks: Annotated[
        str, Option(metavar="NAME,...", help="Any of passkey, keys, distractors, chains; each gets a grid.")
    ] = "passkey",
    depths: Annotated[str, Option(metavar="X,X,...", help="Where the key is, from 0 to 1.")] = "0,0.25,0.5,0.75,1",
    trials: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Keys for each length and depth.")] = 4,
    generate: Annotated[
        bool, Option("--generate", help="Score the tasks by the numbers in greedy answers, in any wording.")
    ] = False,
    special_tokens: Annotated[bool, Option(help="Start each row with BOS, if the tokenizer does.")] = True,
    step: Step = None,
    context: Devices = 1,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="The type of the activations.")] = "float32",
    output: Annotated[str, Option(metavar="NAME", help="Writes NAME.json and NAME.png.")] = "eval",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Measure loss by position, LongPPL and retrieval, for one or several models."""
    refuse_idle(options, bool(text), "--text", "longppl", "tokens", "windows", "bucket")
    refuse_idle(options, passkey is not None, "--passkey", "tasks", "depths", "trials", "generate")
    refuse_idle(options, longppl is not None, "--longppl", "short")
    if not text and passkey is None:
        raise InputError("there is nothing to measure; pass --text FILE, --passkey LENGTHS, or both.")
    parsed = {
        "texts": text or [],
        "passkey_lengths": [] if passkey is None else numbers("--passkey", passkey, int, 1, MAX_TOKENS),
        "depths": numbers("--depths", depths, float, 0, 1),
        "tasks": tasks.split(","),
    }
    from jaxcp.eval.evaluate import EvalSettings, evaluate

    evaluate(at_step(models, step), EvalSettings.model_validate(options.params | parsed), output, overwrite)
