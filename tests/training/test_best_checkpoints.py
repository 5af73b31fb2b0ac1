"""`checkpoint.keep_best`, on a disk and in an emulated bucket."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxcp
from jaxcp._errors import InputError
from jaxcp._schema import parse_yaml
from jaxcp.cli import app
from jaxcp.cli.options import at_step
from jaxcp.data.dataset import list_sources
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.saver import UNSCORED, Standing, best_step, held_out_digest, standings_in, steps_to_keep
from jaxcp.train.config import load_config
from jaxcp.train.inputs import dataset_of, source_of
from tests.training.helpers import read_metrics
from tests.training.test_buckets import FORMAT_1
from tests.training.test_saving import folder, restored_step, saver_in, state_at, steps_in  # noqa: F401


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "here"))
    Path("held.txt").write_text("ZQXJ#@ZQXJ#@%&ZQXJ#@" * 2)


@pytest.mark.parametrize(
    ("standings", "config", "kept"),
    [
        pytest.param(
            {5: ("a", 1.0), 10: ("a", 2.0), 15: ("a", 3.0), 20: ("a", 3.0)}, {}, {5, 15, 20}, id="an early best"
        ),
        pytest.param({5: ("a", 1.0), 10: ("a", 2.0), 15: ("a", 3.0)}, {"keep_best": 0}, {10, 15}, id="none"),
        pytest.param(
            {1: ("a", 2.0), 2: ("a", 3.0), 3: ("a", 0.0), 4: ()}, {"keep": 1, "keep_best": 2}, {1, 3, 4}, id="two"
        ),
        pytest.param({1: ("a", 1.0), 2: ("a", 1.0), 3: ()}, {"keep": 1}, {1, 3}, id="a tie"),
        pytest.param({10: (), 20: (), 21: ("a", 2.0, True), 22: ("a", 1.0, True)}, {}, {10, 20, 22}, id="extra saves"),
        pytest.param({1: ("a", 1.0), 2: ("b", 5.0), 3: ("b", 6.0), 4: ()}, {"keep": 1}, {1, 2, 4}, id="another set"),
    ],
)
def test_which_steps_are_kept(standings, config, kept):
    standings = {step: Standing(*fields) for step, fields in standings.items()}
    assert steps_to_keep(standings, CheckpointConfig(**config)) == kept


def test_the_best_step_is_that_of_the_latest_set():
    standings = {1: Standing("a", 1.0), 2: Standing("b", 5.0), 3: Standing("b", 6.0)}
    assert best_step(standings) == best_step(standings | {4: UNSCORED}) == 2
    assert best_step(standings | {4: Standing("a")}) == 1
    assert best_step({1: UNSCORED}) is None


def test_the_best_checkpoint_outlives_restarts_until_a_better_one_is_complete(folder):  # noqa: F811
    for step, loss, kept in [(1, 2.0, [1]), (2, 3.0, [2, 1]), (3, None, [3, 1]), (4, 1.0, [4])]:
        saver = saver_in(folder, keep=1)
        standing = Standing("a", loss)
        assert saver.is_among_best(step, standing) == (step in (1, 4))
        saver.save(step, state_at(step), standing)
        saver.wait()
        assert steps_in(folder) == kept
    assert restored_step(folder) == 4


def test_a_damaged_checkpoint_is_not_the_best(tmp_path):
    saver = saver_in(tmp_path)
    for step in (1, 2):
        saver.save(step, state_at(step), Standing("a", step))
    saver.wait()
    (tmp_path / "1/_CHECKPOINT_METADATA").write_text("cut")
    assert best_step(standings_in(tmp_path)) == 2


def test_losses_compare_only_on_the_same_rows_and_objective(here):
    def digest(*overrides, beta=0.1):
        config = load_config("run.yaml", ["output_dir=new", "data.held_out.files=held.txt", *overrides])
        dataset = dataset_of(config, source_of(config), list_sources(config.data))
        return held_out_digest(dataset.held_out_batches(), {"objective.beta": beta, "seed": config.seed})

    shutil.copy("held.txt", "moved.txt")
    Path("other.txt").write_text(Path("held.txt").read_text().replace("Z", "Y", 1))
    same = ["seed=1", "data.batch_size=1", "data.held_out.every=7", "data.held_out.files=moved.txt"]
    assert {digest(each) for each in same} == {digest()}
    different = ["data.held_out.rows=1", "data.seq_len=8", "data.held_out.files=other.txt"]
    assert len({digest(), digest(beta=0.2), *map(digest, different)}) == 5


def test_several_best_checkpoints_need_a_held_out_set():
    with pytest.raises(InputError, match=r"keep_best=2 has no effect without data\.held_out"):
        load_config("configs/llama_cp4.yaml", ["checkpoint.keep_best=2", "data.held_out=null"])


@pytest.mark.slow
def test_a_run_keeps_a_best_step_that_is_no_checkpoints_and_ranks_a_new_set_afresh(here, capsys):
    """Training on the book makes the held-out text, which has other letters, less likely from step 4 on."""
    run = (
        "output_dir=new",
        "train.steps=12",
        "checkpoint={every: 5, keep: 1}",
        "data.held_out={files: held.txt, every: 2}",
    )
    jaxcp.train.run("run.yaml", [*run, "train.stop_after=7"])
    losses = {line["step"]: line["held_out_loss"] for line in read_metrics(Path("new")) if "held_out_loss" in line}
    assert min(losses, key=losses.get) == 4
    assert steps_in(Path("new/checkpoints")) == [7, 4]
    assert f"the best checkpoint is step 4, with a held-out loss of {losses[4]:.4f}" in capsys.readouterr().out

    jaxcp.train.run("run.yaml", [*run, "data.held_out.rows=1"])
    later = {line["step"]: line["held_out_loss"] for line in read_metrics(Path("new"))[7::2]}
    assert min(later, key=later.get) == 8
    assert later[8] > losses[4]
    assert steps_in(Path("new/checkpoints")) == [12, 8, 4]
    output = capsys.readouterr().out
    assert "later losses are not ranked against step 4's" in output
    assert "the best checkpoint is step 8" in output
    assert "exported new at step 8" in CliRunner().invoke(app, ["export", "new", "out", "--step", "best"]).output

    def embedding(source, **options):
        return jax.tree.leaves(jaxcp.hf.load(source, **options).weights())[0]

    np.testing.assert_array_equal(embedding("new", step="best"), embedding("out"))
    assert not np.array_equal(embedding("new", step=4), embedding("out"))
    assert source_of(load_config("run.yaml", ["output_dir=next", "model={source: new, step: best}"])).step == 8
    answer = CliRunner().invoke(app, ["generate", "new", "--step", "best", "--prompt", "a", "--max-new-tokens", "1"])
    assert "new at step 8" in answer.output


def test_the_step_option_goes_to_each_run_that_has_none(here):
    models = ["org/base", "run", "{source: run, step: 2}", "{source: run, name: 'no'}"]
    assert [parse_yaml(model, "") for model in at_step(models, "best")] == [
        "org/base",
        {"source": "run", "step": "best"},
        {"source": "run", "step": "2"},
        {"source": "run", "name": "no", "step": "best"},
    ]
    with pytest.raises(InputError, match="--step=3 has no effect"):
        at_step(models[::2], 3)


@pytest.mark.parametrize(
    ("source", "step", "message"),
    [("run", 0, "from 1 on"), ("run", True, "from 1 on"), ("run", 1, "use one of"), ("run/model", 2, "remove step=2")],
)
def test_a_step_that_a_source_lacks_is_not_loaded(here, source, step, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(source, step=step)


@pytest.mark.parametrize(("step", "message"), [("best", "none is the best"), ("0", "must be a step"), ("x", "must be")])
def test_a_step_that_a_run_lacks_is_not_exported(here, step, message):
    result = CliRunner().invoke(app, ["export", "run", "out", "--step", step])
    assert (result.exit_code, message in result.output, Path("out").exists()) == (2, True, False)
