"""The `config.yaml` in a run's folder resumes that run, and trains it again, from any working directory."""

import contextlib
import glob
import json
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
import yaml
from typer.testing import CliRunner

import jaxcp
from jaxcp._errors import InputError
from jaxcp.cli import app
from jaxcp.data.dataset import list_sources
from jaxcp.objectives import Objective
from jaxcp.objectives.rewards import Rewards
from jaxcp.runs.export import export
from jaxcp.runs.history import Choice
from jaxcp.train.config import Config, load_config, with_overrides
from jaxcp.train.config_file import as_yaml, exact_values
from tests.training.helpers import column, read_metrics
from tests.training.test_buckets import FORMAT_1

SHIPPED = sorted(path.name for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"))
TRAPS = ["no", "tRue", "1e-6", "010", "1.5", "null", "~", "", "a # b", "a: b", "x\n y\n", "é😀\x85\u2028\ufeff", "<<"]
REWARDS = "def spread(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The folder's name would be a glob, a comment and a mapping, if it were not kept as text."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "a* #é: b"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "elsewhere").mkdir()
    return Path.cwd()


def elsewhere():
    return contextlib.chdir("../elsewhere")


def written(config):
    file = Path("written.yaml").absolute()
    file.write_text(as_yaml(exact_values(config, Choice.of(config.model), None), ["A comment."]), "utf-8")
    return str(file)


def losses(run):
    return column(read_metrics(Path(run)), "loss")


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def assert_resumes_and_repeats(run, overrides):
    """The run is at step 2 of 4. Its file takes it to step 3, and the user's own config to the end."""
    file = Path(run, "config.yaml").absolute()
    text = file.read_text("utf-8")
    with elsewhere():
        assert jaxcp.train.run(file, ["train.stop_after=3"]) == ("stopped", 3)
        assert jaxcp.train.run(file, ["output_dir=again"]) == ("finished", 4)
        again = losses("again")
    assert jaxcp.train.run("run.yaml", overrides) == ("finished", 4)
    assert losses(run) == again
    assert len(set(again)) == 4
    assert file.read_text("utf-8") == text
    return yaml.safe_load(text)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_comes_back_with_every_key(name, here):
    config = load_config(f"configs/{name}")
    file = written(config)
    with elsewhere():
        found = json.dumps(load_config(file).flat(), ensure_ascii=False)
    assert found.replace(f"{glob.escape(str(here))}/", "").replace(f"{here}/", "") == json.dumps(config.flat())
    values = yaml.safe_load(Path(file).read_text("utf-8"))
    assert values.keys() == Config.model_fields.keys()
    assert values["train"].keys() == dict(config.train).keys()


def test_text_stays_text_and_numbers_stay_numbers():
    kwargs = {trap: trap for trap in TRAPS} | {"values": [1e-7, 1e22, -2, 2.0, True, None]}
    config = load_config("run.yaml")
    config = config.model_copy(update={"data": config.data.model_copy(update={"chat_template_kwargs": kwargs})})
    file = written(config)
    assert json.dumps(load_config(file).data.chat_template_kwargs) == json.dumps(kwargs)
    assert yaml.safe_load(Path(file).read_text("utf-8"))["data"]["chat_template_kwargs"] == kwargs


def test_a_theta_outlasts_overrides_and_the_file():
    config = load_config("run.yaml", ["model.rope_scaling={rope_type: default, rope_theta: 5e5}"])
    assert load_config(written(with_overrides(config, ["seed=1"]))).model.rope_scaling.rope_theta == 5e5


@pytest.mark.parametrize(
    "objective",
    ["name: distill, teacher: run", "name: distill, teacher: run, on_policy: true", "name: grpo, rewards: 'a:b'"],
)
def test_another_objective_on_the_file_has_its_own_defaults(objective):
    change = [f"objective={{{objective}}}"]
    assert load_config(written(load_config("run.yaml")), change).objective == load_config("run.yaml", change).objective


def test_only_a_run_that_samples_chooses_its_number_of_rows():
    with pytest.raises(InputError, match="batch_size=auto is only for a run that samples"):
        load_config("run.yaml", ["data.batch_size=auto"])


def test_what_belongs_to_one_start_and_any_secret_are_left_out():
    launch = "distributed={coordinator: 'node7:1234', processes: 2, process: 0, join_seconds: 9}"
    caches = "train.compile_cache=gs://bucket/x?token=hunter2", "data.cache_dir=https://me:hunter2@cache/x"
    file = written(load_config("run.yaml", [launch, *caches, "train.stop_after=1", "checkpoint.allow_changes=true"]))
    assert "hunter2" not in Path(file).read_text("utf-8")
    config = load_config(file)
    assert config.distributed == load_config("run.yaml", ["distributed.join_seconds=9"]).distributed
    assert (config.train.stop_after, config.checkpoint.allow_changes) == (None, False)


def test_files_and_rewards_are_found_from_another_folder(here):
    Path("checks_of_here").mkdir()
    Path("checks_of_here/inner.py").write_text(REWARDS)
    Path("r.py").write_text(REWARDS)
    Path("../above.txt").write_text("text")
    sources = "data={files: null, sources: [{files: 'b*.txt', weight: 1}, {files: ../above.txt, weight: 1}]}"
    rewards = "[r.py:spread, checks_of_here.inner:spread, configs/samples/who_has.py:correct, json:dumps]"
    file = written(load_config("run.yaml", [sources, f"objective={{name: grpo, rewards: {rewards}}}"]))
    with contextlib.chdir("/"):
        config = load_config(file)
        found = [list(listing.paths) for listing, _ in list_sources(config.data).values()]
        Rewards(config.objective)
    assert found == [[here / "book.txt"], [here.parent / "above.txt"]]
    assert config.objective.rewards[2:] == ("configs/samples/who_has.py:correct", "json:dumps")


def test_a_plain_run():
    overrides = ["output_dir=new", "train.epochs=0.8", "data.files='b*.txt'", "parallel.context=2"]
    jaxcp.train.run("run.yaml", [*overrides, "train.stop_after=2"])
    train = assert_resumes_and_repeats("new", overrides)["train"]
    assert (train["steps"], train["epochs"], train["dtype"]) == (None, 0.8, "float32")
    shutil.move("new", "moved")
    assert Path(load_config("moved/config.yaml").output_dir) == Path("moved").absolute()


@pytest.mark.slow
def test_lora_and_dpo_from_a_run_whose_best_step_moves(here):
    first = ["output_dir=first", "data.held_out={files: held.txt, every: 1}", "checkpoint={every: 1, keep: 4}"]
    Path("held.txt").write_text(Path("book.txt").read_text()[5:])
    jaxcp.train.run("run.yaml", [*first, "train.stop_after=2"])
    write_records("pairs.jsonl", [{"prompt": f"{n} is", "chosen": " a", "rejected": " b"} for n in range(8)])
    overrides = ["output_dir=new", "model={source: first, step: best}", "data.files=pairs.jsonl"]
    overrides += ["lora.rank=2", "objective.name=dpo"]
    jaxcp.train.run("run.yaml", [*overrides, "train.stop_after=2"])
    jaxcp.train.run("run.yaml", first)
    held_out = column(read_metrics(Path("first")), "held_out_loss")
    assert min(held_out) < held_out[1] < held_out[0]
    model = assert_resumes_and_repeats("new", overrides)["model"]
    assert (model["source"], model["step"]) == (str(here / "first"), 2)
    for other in ("model.step=4", "model.step=null", "model.source=run"):
        with pytest.raises(InputError, match=r"holds another run: model\.s"):
            jaxcp.train.run("new/config.yaml", [other])


@pytest.mark.slow
def test_grpo(capsys):
    Path("r.py").write_text(REWARDS)
    write_records("prompts.jsonl", [{"prompt": f"{n} is"} for n in range(8)])
    overrides = ["output_dir=new", "data={files: prompts.jsonl, batch_size: auto, seq_len: 512}"]
    overrides += ["objective={name: grpo, rewards: r.py:spread, samples: 3, prompts_per_step: 2, max_new_tokens: 2}"]
    overrides += ["data.held_out={share: 0.3, every: 1}", "objective.loss_type=dr_grpo", "objective.beta=0.1"]
    jaxcp.train.run("run.yaml", [*overrides, "train.stop_after=2"])
    data = assert_resumes_and_repeats("new", overrides)["data"]
    assert (data["batch_size"], data["seq_len"]) == ("auto", 512)
    assert "not ranked" not in capsys.readouterr().out
    export("new", "out")
    card = Path("out/README.md").read_text("utf-8")
    assert ("The rewards came from `spread`." in card, "held-out reward at this step" in card) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("on_policy", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_distillation_from_a_teacher_that_trains_on(here, on_policy):
    overrides = ["output_dir=new", "objective={name: distill, teacher: run}"]
    if on_policy:
        write_records("prompts.jsonl", [{"prompt": f"{n} is"} for n in range(8)])
        overrides += ["objective={on_policy: true, prompts_per_step: 2, max_new_tokens: 2}", "data.files=prompts.jsonl"]
    jaxcp.train.run("run.yaml", [*overrides, "train.stop_after=2"])
    jaxcp.train.run("run.yaml")
    teacher = assert_resumes_and_repeats("new", overrides)["objective"]["teacher"]
    assert (teacher["source"], teacher["step"]) == (str(here / "run"), 2)
    with pytest.raises(InputError, match=r"another objective\.teacher"):
        jaxcp.train.run("new/config.yaml", ["objective.teacher.step=4"])
    export("new", "out")
    assert "The teacher was step 2 of an earlier run named `run`." in Path("out/README.md").read_text("utf-8")


def test_a_folder_whose_checkpoints_could_not_be_read_is_refused():
    with pytest.raises(InputError, match="square brackets"):
        jaxcp.train.run("run.yaml", ["output_dir='new[1]'"])
    assert not Path("new[1]").exists()


def test_a_users_file_is_never_replaced_and_a_refused_resume_writes_nothing(capsys):
    """The run is of format 1, and its folder holds the user's config."""
    mine = Path(shutil.copy("run.yaml", "run/config.yaml"))
    with pytest.raises(InputError, match="holds another run"):
        jaxcp.train.run(mine, ["seed=1"])
    assert [*Path("run").glob("config*")] == [mine]
    jaxcp.train.Trainer(mine).close()
    assert "config is in config.resolved.yaml" in capsys.readouterr().out

    ours = Path("run/config.resolved.yaml").absolute()
    with elsewhere():
        jaxcp.train.run(ours, ["optimizer.learning_rate=0.01", "checkpoint.allow_changes=true", "train.stop_after=3"])
    assert load_config(str(ours)).optimizer.learning_rate == 0.01
    assert "These settings hold from step 3 on" in ours.read_text("utf-8")

    ours.write_text(edited := ours.read_text("utf-8") + "# my note\n", "utf-8")
    jaxcp.train.Trainer(ours).close()
    assert (mine.read_text(), ours.read_text("utf-8")) == (Path("run.yaml").read_text(), edited)
    assert load_config("run/config.resolved.2.yaml") == load_config(str(ours))


def test_a_run_that_a_program_took_part_in_is_not_trained_without_it():
    parts = {"objective": Objective(lambda log_probs, targets: -jnp.sum(log_probs)), "optimizer": optax.adam(0.1)}
    overrides = ["output_dir=new", "data.long_documents=split", "optimizer=null"]
    with jaxcp.train.Trainer("run.yaml", overrides, **parts) as trainer:
        assert load_config("new/config.yaml").from_python == ("objective", "optimizer")
        trainer.step([{"text": "from memory"}])
    text = Path("new/config.yaml").read_text("utf-8")
    assert "# A Python program gave this run its records" in text
    assert yaml.safe_load(text)["optimizer"] is None
    with pytest.raises(InputError, match=r"its objective; pass it .* set from_python=\[optimizer, records\]"):
        jaxcp.train.Trainer("new/config.yaml", ["output_dir=other"])
    with pytest.raises(InputError, match="its optimizer; pass it"):
        jaxcp.train.Trainer("new/config.yaml", ["output_dir=other"], objective=parts["objective"])
    with pytest.raises(InputError, match="its records; pass them"):
        jaxcp.train.run("new/config.yaml", ["output_dir=other"], **parts)
    assert not Path("other").exists()
    planned = CliRunner().invoke(app, ["plan", "--config=new/config.yaml", "--gpu=h100", "--devices=1", "--json"])
    assert "takes the config's objective and optimizer instead" in planned.stderr and json.loads(planned.stdout)
    with jaxcp.train.Trainer("new/config.yaml", **parts) as trainer:
        assert trainer.steps_done == 1
    export("new", "out")
    card = Path("out/README.md").read_text("utf-8")
    assert [fact for fact in ("named `<lambda>`", "optax", "supplied the records") if fact not in card] == []


def test_a_run_in_a_bucket_resumes_from_the_file_there(gcs):
    url = gcs.upload(Path("run"), "my run")
    jaxcp.train.Trainer("run.yaml", [f"output_dir={url}"]).close()
    with elsewhere():
        assert jaxcp.train.run(f"{url}/config.yaml") == ("finished", 4)
    assert not any(Path("../elsewhere").iterdir())
