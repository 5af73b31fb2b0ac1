"""Runs the steps of a config until the run is finished or is asked to stop."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import jax
import optax

from jaxcp._errors import Interrupted
from jaxcp.distributed.hosts import Hosts
from jaxcp.objectives import Objective
from jaxcp.runs.folder import RunFolder, checkpoints_of, claim
from jaxcp.runs.saver import best_step
from jaxcp.train import Callback, Result, Step
from jaxcp.train.config import Config
from jaxcp.train.host_memory import set_xlas_limit
from jaxcp.train.job import Job
from jaxcp.train.loop import Loop
from jaxcp.train.program import StateLostError, StepPrograms
from jaxcp.train.start import explaining_failures, join_with_one_config, loop_from, newest_state, prepared
from jaxcp.train.stop import Signals


def train(
    config: Config,
    callbacks: Sequence[Callback],
    signals: Signals,
    objective: Objective | None,
    optimizer: optax.GradientTransformation | None,
) -> Result:
    set_xlas_limit(config.train)
    hosts = join_with_one_config(config, signals)
    try:
        with explaining_failures(config, hosts):
            return _train(prepared(config, objective, optimizer, hosts, signals), callbacks, hosts, signals)
    except Interrupted as interruption:
        hosts.say(str(interruption))
        return Result("preempted", max((each.step for each in checkpoints_of(config.output_dir)), default=0))


def _train(job: Job, callbacks: Sequence[Callback], hosts: Hosts, signals: Signals) -> Result:
    programs = StepPrograms(job, hosts)
    with claim(job.config.output_dir, hosts, signals.at_once) as run, jax.set_mesh(job.stepper.layout.mesh):
        hosts.say("\n".join(job.describe()))
        while True:
            with suppress(StateLostError):
                return _from_newest_state(job, programs, run, callbacks, hosts, signals)
            gc.collect()  # the failed attempt's arrays must leave the devices before they are read again
            hosts.say(
                "note: that step has spoilt the state, so the run goes back to its newest checkpoint or its start."
            )


def _from_newest_state(
    job: Job, programs: StepPrograms, run: RunFolder, callbacks: Sequence[Callback], hosts: Hosts, signals: Signals
) -> Result:
    restored = newest_state(job, run, hosts)
    done = restored.checkpoint.step if restored else 0
    if done >= job.last_step:
        hosts.say(f"{run.stored} is at step {done} already; raise train.steps, or set output_dir to a new folder.")
        return Result("finished" if done >= job.config.train.last_step else "stopped", done)
    with loop_from(restored, job, programs, run, hosts).running(has_bar=True) as loop:
        stops = False
        while not stops and loop.steps_done < job.last_step:
            metrics = loop.step(loop.from_feed())
            event = Step(metrics, partial(loop.model_with, loop.state.weights))
            for callback in callbacks:
                callback(event)
            stops = loop.save_if_due(signals.came or event._stops)
    result = _result(loop, signals)
    if job.config.checkpoint.keep_best and (best := best_step(loop.saver.standings)):
        loss = loop.saver.standings[best].held_out_loss or 0.0
        score = f"reward of {-loss:.4f}" if job.config.objective.is_grpo else f"loss of {loss:.4f}"
        hosts.say(f"the best checkpoint is step {best}, with a held-out {score}")
    hosts.say(f"{result.outcome} at step {result.step}; saved in {run.stored}")
    return result


def _result(loop: Loop, signals: Signals) -> Result:
    step = loop.steps_done
    if step == loop.config.train.last_step:
        return Result("finished", step)
    is_preempted = step < loop.job.last_step and any(loop.hosts.exchange(signals.came))
    return Result("preempted" if is_preempted else "stopped", step)
