"""Makes a step's line of `metrics.jsonl`."""

from jax.sharding import Mesh

from jaxcp._errors import InputError
from jaxcp.parallel.sharded_model import StepMetrics
from jaxcp.train.config import WatchConfig
from jaxcp.train.step import Outcome
from jaxcp.train.watch import Metrics, peak_memory_bytes, peak_tflops


def step_metrics(outcome: Outcome, seconds: float, waited: float, watch: WatchConfig, mesh: Mesh) -> Metrics:
    """`outcome` is on the host. The step took `seconds`, of which it `waited` some for its batch."""
    tflops = outcome.flops.item() / seconds / 1e12
    peak = peak_tflops(watch, mesh)
    return {
        **({} if outcome.is_finite else {"skipped": True}),
        "loss": outcome.loss.item(),
        "grad_norm": outcome.grad_norm.item(),
        **({} if outcome.learning_rate is None else {"learning_rate": outcome.learning_rate.item()}),
        "tokens": outcome.tokens.item(),
        "tokens_per_second": outcome.tokens.item() / seconds,
        "processed_tokens": outcome.processed_tokens.item(),
        "processed_tokens_per_second": outcome.processed_tokens.item() / seconds,
        "seconds": seconds,
        "data_wait_seconds": waited,
        "tflops": tflops,
        **({"mfu": tflops / peak} if peak else {}),
        "peak_memory_bytes": peak_memory_bytes(mesh),
        **_mtp_and_moe_metrics(outcome.metrics),
    }


def with_objective_metrics(metrics: Metrics, outcome: Outcome) -> Metrics:
    added = outcome.metrics.objective_metrics
    if taken := [name for name in added if name in metrics or name == "skipped" or "held_out" in name]:
        raise InputError(f"the objective has a metric {taken[0]!r}, which is a name of the trainer's; rename it.")
    return metrics | {name: x.item() for name, x in added.items()}


def _mtp_and_moe_metrics(figures: StepMetrics) -> Metrics:
    metrics: Metrics = {}
    if len(figures.losses) > 1:
        by_name = {"mtp_loss": figures.losses, "mtp_acceptance": figures.acceptance, "mtp_tokens": figures.targets}
        for name, values in by_name.items():
            metrics[name] = {str(depth): value for depth, value in enumerate(values.tolist()) if depth}
    if figures.counts:
        metrics["expert_imbalance"] = max((x.max(-1) / x.mean(-1).clip(1e-9)).max().item() for x in figures.counts)
    return metrics
