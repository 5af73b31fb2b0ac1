"""The `jaxcp` command and its options.

Each command imports its work only when it runs, so that help and errors in options do not wait for JAX and Orbax.
"""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from jaxcp._errors import PREEMPTED, InputError, Interrupted, RunError
from jaxcp._terminal import say
from jaxcp.cli.errors import PlainErrors
from jaxcp.cli.evaluation import compare, evaluate
from jaxcp.cli.generation import generate
from jaxcp.cli.options import MAX_DEVICES, DevicesPerHost, Overrides, Step, config_on_cpu, numbers
from jaxcp.cli.planning import plan

if TYPE_CHECKING:
    from jaxcp.data.dataset import Dataset
    from jaxcp.train.config import Config

app = typer.Typer(
    cls=PlainErrors,
    help="Context parallelism for JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(no_args_is_help=True, help="Prepare and inspect a config's data.")
app.add_typer(data_app, name="data")

ConfigFile = Annotated[str, Option("--config", metavar="FILE", help="A YAML file, such as configs/llama_cp4.yaml.")]
DType = Literal["bfloat16", "float16", "float32"]


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, or resume the run in output_dir."""
    from jaxcp.train import run

    if run(config, overrides or ()).outcome == "preempted":
        raise typer.Exit(PREEMPTED)


@app.command()
def verify(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check that the config's layout gives one device's losses and gradients."""
    from jaxcp.train.config import load_config

    settings = load_config(config, overrides or ())
    from jaxcp.eval.verify import verify

    verify(settings)


@app.command()
def export(
    run_dir: Annotated[str, Argument(metavar="RUN_DIR", help="A run's output_dir, or a PEFT adapter to merge.")],
    out_dir: Annotated[str, Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    step: Step = None,
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], Option(help="The type of the weights.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    adapter: Annotated[bool, Option("--adapter", help="Write LoRA's adapters as a folder for PEFT.")] = False,
) -> None:
    """Write a run as a Hugging Face folder, on the CPU."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    from jaxcp.runs.export import export
    from jaxcp.train.stop import Signals

    try:
        with Signals().caught() as signals, signals.at_once():
            exported = export(run_dir, out_dir, step, dtype, overwrite, adapter)
    except Interrupted:
        raise RunError(f"a signal stopped the export to {out_dir!r} before it was whole; run it again.") from None
    say(f"exported {exported} to {out_dir}, in {dtype}")


app.command()(generate)
app.command()(compare)
app.command("eval")(evaluate)
app.command()(plan)


@app.command()
def schedule(
    config: ConfigFile,
    overrides: Overrides = None,
    step: Annotated[int, Option(min=1, max=2**31 - 1, metavar="N", help="The step to draw and start from.")] = 1,
    steps: Annotated[int, Option(min=1, max=10_000, metavar="N", help="How many steps to estimate.")] = 20,
    gpu: Annotated[str, Option(metavar="NAME", help="The card to estimate for, or cpu.")] = "h100",
    devices: Annotated[
        int | None, Option(min=1, max=MAX_DEVICES, metavar="N", help="The total, if one of the sizes is auto.")
    ] = None,
    devices_per_host: DevicesPerHost = 8,
    output: Annotated[str, Option(metavar="NAME", help="Writes NAME.png.")] = "schedule",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Draw a step in static and in dynamic groups, and estimate the gain on the config's data."""
    settings = config_on_cpu(config, overrides)
    from jaxcp.tools.schedule import Machine, compare_schedules

    compare_schedules(settings, Machine(gpu, devices, devices_per_host), step, steps, output, overwrite)


@app.command()
def doctor(
    tune: Annotated[bool, Option("--tune", help="Time tile sizes too, and keep the fastest for auto.")] = False,
    dims: Annotated[str, Option(metavar="N,N/N,...", help="Head dims; 192/128 has values of 128.")] = "128",
    dtype: Annotated[DType, Option(help="The type of q, k and v.")] = "bfloat16",
    timeout: Annotated[int, Option(min=1, max=10**6, metavar="SECONDS", help="The limit for each check.")] = 300,
) -> None:
    """Show versions and devices, and check each kernel against dense attention."""
    pairs = [numbers("--dims", part.replace("/", ","), int, 1, 4096) for part in dims.split(",")]
    if max(map(len, pairs)) > 2:
        raise InputError(f"--dims={dims!r} has more than a key's and a value's dim in one entry; try 64,192/128.")
    from jaxcp.attn.kernels.backend import Needs
    from jaxcp.tools.doctor import doctor

    doctor([Needs(dtype, pair[0], pair[-1]) for pair in pairs], tune, timeout)


@app.command()
def bench(
    quick: Annotated[bool, Option("--quick", help="Three rounds, and by default one length and two masks.")] = False,
    lengths: Annotated[str | None, Option(metavar="N,N,...", help="Tokens in the row.")] = None,
    masks: Annotated[str | None, Option(metavar="NAME,...", help="Any of causal, full, window, packed.")] = None,
    kernels: Annotated[str | None, Option(metavar="NAME,...", help="By default all that suit the card.")] = None,
    heads: Annotated[int | None, Option(min=1, metavar="N", help="By default 32, or 8 on a CPU.")] = None,
    key_heads: Annotated[int | None, Option(min=1, metavar="N", help="KV heads; by default a quarter as many.")] = None,
    dim: Annotated[int | None, Option(min=1, metavar="N", help="By default 128, or 64 on a CPU.")] = None,
    dtype: Annotated[DType | None, Option(help="By default bfloat16, or float32 on a CPU.")] = None,
    devices: Annotated[int | None, Option(min=1, metavar="N", help="By default all, or 4 on a CPU.")] = None,
    output: Annotated[str, Option(metavar="NAME", help="Writes NAME.json and NAME.png.")] = "bench",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Time the kernels beside cuDNN or PyTorch, and the strategies beside each other."""
    sizes = None if lengths is None else numbers("--lengths", lengths, int, 2, 2**24)
    mask_names, kernel_names = (None if text is None else text.split(",") for text in (masks, kernels))
    from jaxcp.tools.bench import BenchSettings, bench

    settings = BenchSettings(sizes, mask_names, heads, key_heads, dim, dtype, devices, kernel_names, quick)
    bench(settings, output, overwrite)


@data_app.command()
def prepare(config: ConfigFile, overrides: Overrides = None) -> None:
    """Tokenise the files into the cache, ahead of training."""
    _, dataset = _open_data(config, overrides)
    say("\n".join(dataset.describe()))
    for key, part in dataset.parts.items():
        say(f"{key} is ready in {part.cache.folder}")
    if not dataset.parts:
        say("The prompts are checked. They are not cached, so each start of the run tokenises them again.")


@data_app.command()
def stats(config: ConfigFile, overrides: Overrides = None) -> None:
    """Show the documents' lengths, the padding, and how much context the tokens get."""
    _, dataset = _open_data(config, overrides)
    from jaxcp.data.inspection import stats

    say("\n".join(stats(dataset)))


@data_app.command()
def show(
    config: ConfigFile,
    overrides: Overrides = None,
    step: Annotated[int, Option(min=1, max=2**31 - 1, metavar="N", help="As in metrics.jsonl.")] = 1,
) -> None:
    """Print a step's batch as text, with its boundaries and targets marked."""
    settings, dataset = _open_data(config, overrides)
    from jaxcp.data.inspection import show

    say("\n".join((*dataset.describe(), "")))
    for line in show(dataset, settings.seed, step):
        say(line)


def _open_data(file: str, overrides: Overrides) -> tuple["Config", "Dataset"]:
    config = config_on_cpu(file, overrides)
    from jaxcp.data.dataset import list_sources

    files = list_sources(config.data)
    from jaxcp.train.inputs import dataset_of, source_of
    from jaxcp.train.record import as_first_written
    from jaxcp.train.teacher import teacher_of

    config = as_first_written(config)
    return config, dataset_of(config, source_of(config), files, teacher=teacher_of(config))
