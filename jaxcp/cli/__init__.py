"""The `jaxcp` command. Each imports its work late, so that help and bad options do not wait for Flax and Orbax."""

import math
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jaxcp._errors import PREEMPTED, InputError
from jaxcp._terminal import say
from jaxcp.cli import cluster, data
from jaxcp.cli.errors import plain_errors
from jaxcp.cli.options import PLAIN, ConfigFile, Overrides, numbers

app = typer.Typer(no_args_is_help=True, **PLAIN)
app.add_typer(cluster.app)
app.add_typer(data.app, name="data")
train_app = typer.Typer(**PLAIN)

_MAX_TOKENS = 2**30
_MODEL_HELP = (
    "A run, a hub id or a Hugging Face folder; or, in YAML's braces, its source with any of step, name, tokenizer, "
    "rope_scaling and replace_rope_scaling, as in '{source: base, rope_scaling: {rope_type: yarn, factor: 4}}'."
)
Devices = Annotated[int, Option("--context", min=1, metavar="N", help="Devices that split each row.")]


@app.callback()
def _main() -> None:
    """Context parallelism for JAX."""


@app.command()
@train_app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, or resume the run in output_dir."""
    with plain_errors():
        from jaxcp.train import run

        result = run(config, overrides or ())
    if result.outcome == "preempted":
        raise typer.Exit(PREEMPTED)


@app.command()
def verify(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check that the config's layout gives one device's losses and gradients."""
    with plain_errors():
        from jaxcp.train.config import load_config

        settings = load_config(config, overrides or ())
        from jaxcp.eval.verify import verify

        verify(settings)


@app.command()
def export(
    run_dir: Annotated[str, Argument(metavar="RUN_DIR", help="A run's output_dir.")],
    out_dir: Annotated[str, Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    step: Annotated[int | None, Option(min=1, metavar="N", help="By default the newest checkpoint.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], Option(help="Of the weights.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a run as a Hugging Face folder, on the CPU."""
    with plain_errors():
        import jax

        jax.config.update("jax_platforms", "cpu")
        from jaxcp.train.export import export

        say(f"exported {export(run_dir, out_dir, step, dtype, overwrite)} to {out_dir}, in {dtype}")


@app.command()
def compare(
    options: typer.Context,
    ours: Annotated[str, Argument(metavar="RUN_DIR", help=_MODEL_HELP)],
    theirs: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face folder or a hub id, for transformers.")],
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="May be repeated.")] = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A path or glob to take samples from. With no prompt either, Python's source."),
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="Of the records in --text.")] = None,
    samples: Annotated[int, Option(min=1, max=10_000, metavar="N", help="How many to take.")] = 4,
    tokens: Annotated[int, Option(min=2, max=_MAX_TOKENS, metavar="N", help="In each sample.")] = 512,
    tolerance: Annotated[float, Option(metavar="X", help="Exit with 1 if a logit differs by more.")] = 1e-3,
    context: Devices = 1,
) -> None:
    """Check a run's logits against a model in transformers."""
    with plain_errors():
        takes_samples = bool(text or not prompt)
        _refuse_idle(options, takes_samples, "--text", "samples", "tokens")
        _refuse_idle(options, bool(text), "--text", "column")
        if not 0 <= tolerance < math.inf:
            raise InputError(f"--tolerance={tolerance} must be a number from 0 on; try 1e-3.")
        from jaxcp.eval.compare import Samples, compare

        sampling = Samples(text, column or None, samples, tokens) if takes_samples else None
        compare(ours, theirs, prompt or (), sampling, tolerance, context)


@app.command("eval")
def evaluate(
    options: typer.Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=_MODEL_HELP)],
    text: Annotated[list[str] | None, Option(metavar="FILE", help="A path or glob, for loss by position.")] = None,
    tokens: Annotated[
        int | None,
        Option(min=2, max=_MAX_TOKENS, metavar="N", help="In a window. By default the longest model's length."),
    ] = None,
    windows: Annotated[int, Option(min=1, metavar="N", help="To take from each text, one after another.")] = 1,
    bucket: Annotated[int | None, Option(min=1, metavar="N", help="Targets in a point; by default an eighth.")] = None,
    passkey: Annotated[str | None, Option(metavar="N,N,...", help="Lengths for the passkey grid.")] = None,
    depths: Annotated[
        str, Option(metavar="X,X,...", help="Of the key, from 0 at the start to 1.")
    ] = "0,0.25,0.5,0.75,1",
    trials: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Keys for each length and depth.")] = 4,
    special_tokens: Annotated[bool, Option(help="Start each row with BOS, if the tokenizer does.")] = True,
    context: Devices = 1,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="Of activations.")] = "float32",
    output: Annotated[str, Option(metavar="NAME", help="Writes NAME.json and NAME.png.")] = "eval",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Measure loss by position and passkey retrieval, for one or several models."""
    with plain_errors():
        if not text and passkey is None:
            raise InputError("there is nothing to measure; pass --text FILE, --passkey LENGTHS, or both.")
        _refuse_idle(options, bool(text), "--text", "tokens", "windows", "bucket")
        _refuse_idle(options, passkey is not None, "--passkey", "depths", "trials")
        lengths = [] if passkey is None else numbers("--passkey", passkey, int, 1, _MAX_TOKENS)
        shares = numbers("--depths", depths, float, 0, 1)
        from jaxcp.eval.evaluate import Settings, evaluate

        settings = Settings(
            text or (), tokens, windows, bucket, lengths, shares, trials, special_tokens, context, dtype
        )
        evaluate(models, settings, output, overwrite)


def _refuse_idle(options: typer.Context, have_effect: bool, needed: str, *names: str) -> None:
    for name in names:
        source = options.get_parameter_source(name)
        if not have_effect and source and source.name == "COMMANDLINE":
            raise InputError(f"--{name}={options.params[name]} has no effect without {needed}; add that, or remove it.")
