"""`Trainer` on records from memory, against the same steps in PyTorch and against `run` on a file."""

import copy
import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxcp
from jaxcp._errors import InputError, RunError
from jaxcp.objectives import Objective
from jaxcp.runs.export import export
from jaxcp.runs.folder import checkpoints_of
from jaxcp.train import Trainer, program, remat
from jaxcp.train.loop import Loop
from tests.data.templates import bot, user
from tests.grids import grid
from tests.post_training.helpers import (
    assert_same_weights,
    random_pairs,
    saved_model,
    settings,
    sgd,
    torch_dpo,
    torch_log_probs,
    weights_of,
    write,
)
from tests.post_training.test_sharing import TEMPLATE
from tests.training.helpers import column, read_metrics
from tests.training.test_auto_remat import running_out
from tests.training.test_hosts import ends, processes

CONFIG = "configs/llama_cp4.yaml"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder, saved_model(folder)


@pytest.fixture
def make(base, tmp_path):
    """Makes a trainer of the pretrained model, with two rows of 64 tokens and no data of its own."""

    def make(*overrides, **options):
        paths = f"output_dir={tmp_path}/run", "data.files=null"
        return Trainer(CONFIG, settings(base[0], *paths, *overrides), **options)

    return make


def texts(*lengths):
    rng = np.random.default_rng(sum(lengths))
    return [{"input_ids": rng.integers(4, 256, length)} for length in lengths]


def groups(count, prompt_length=5):
    """Each prompt has three answers, and a group fills more than half a row."""
    rng = np.random.default_rng(count)
    prompts = rng.integers(4, 256, (count, prompt_length))
    return [
        {"prompt_ids": prompt, "completion_ids": rng.integers(4, 256, size), "gain": rng.normal(size=size)}
        for prompt in prompts
        for size in (9, 12, 15)
    ]


def gains(log_probs, targets):
    return -(targets.columns["gain"] * log_probs).mean(where=targets.is_target)


GAINS = Objective(gains, columns=["gain"], temperature=0.7)


def torch_mean_loss(model, records):
    return -torch.cat([torch_log_probs(model, each["input_ids"]) for each in records]).mean()


def torch_answers(model, records):
    ids = [np.append(each["prompt_ids"], each["completion_ids"]) for each in records]
    return [torch_log_probs(model, x, 0.7)[len(each["prompt_ids"]) - 1 :] for x, each in zip(ids, records, strict=True)]


def torch_gains(model, records):
    gain = torch.tensor(np.concatenate([each["gain"] for each in records]))
    return -(gain * torch.cat(torch_answers(model, records))).mean()


def in_torch(model, loss_of, steps):
    trained = copy.deepcopy(model)
    remaining = iter(steps)
    return sgd(trained, lambda: loss_of(trained, next(remaining)), len(steps)), trained


def saved_steps(folder):
    return [each.step for each in checkpoints_of(str(folder / "run"))]


def test_steps_of_any_size_are_pytorchs_and_the_live_model_follows_them(base, make, tmp_path):
    steps = [texts(7), texts(60, 20, 30), texts(*[40] * 5), texts(*[50] * 7, 3)]
    expected, trained = in_torch(base[1], torch_mean_loss, steps)
    tokens = steps[0][0]["input_ids"][None]
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    options = dict(jax.config.values)
    with make("train.steps=9", "parallel.context=2", f"train.compile_cache={tmp_path}/compiled") as trainer:
        stale = trainer.model
        stale.log_probs(tokens)
        metrics = []
        for index, records in enumerate(steps):
            with jax.no_tracing(index % 2 == 1):
                metrics.append(trainer.step(records))
            assert len(jnp.ones(3).devices()) == 1
            assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
        with jax.no_tracing():
            live = trainer.model.log_probs(tokens)
        pointers = [x.addressable_data(0).unsafe_buffer_pointer() for x in jax.tree.leaves(trainer.model.weights())]
        held = jax.tree.leaves(trainer._loop.state.weights)
        assert pointers == [x.addressable_data(0).unsafe_buffer_pointer() for x in held]
        with pytest.raises(RuntimeError, match=r"take trainer\.model anew"):
            stale.log_probs(tokens)
        assert saved_steps(tmp_path) == []
    assert dict(jax.config.values) == options
    assert metrics == read_metrics(tmp_path / "run")
    assert column(metrics, "rows") == [1, 2, 5, 7]
    assert column(metrics, "tokens") == [6, 107, 195, 345]
    np.testing.assert_allclose(column(metrics, "loss"), expected, rtol=1e-5)
    np.testing.assert_allclose(live[0, 1:], torch_log_probs(trained, tokens[0]).detach(), atol=1e-4)
    np.testing.assert_array_equal(trainer.model.log_probs(tokens), live)
    export(str(tmp_path / "run"), str(tmp_path / "exported"))
    assert_same_weights(weights_of(tmp_path / "exported"), trained.state_dict(), base[1].state_dict())
    with pytest.raises(RunError, match="the trainer is closed"):
        trainer.step(steps[0])
    with pytest.raises(InputError, match=r"data\.files is missing"):  # it was not trained on the default corpus
        jaxcp.train.run(CONFIG, [f"model.source={tmp_path}/run", f"output_dir={tmp_path}/next"])


LAYOUTS = {
    "data": ("parallel={data: 2, context: 1}",),
    "pipeline": ("parallel={pipeline: 2, tensor: 2, context: 1}",),
    "microbatches": ("parallel={fsdp: 2, context: 2, order: dealt}", "data.batch_size=4", "train.microbatches=2"),
    "dynamic": ("parallel={context: 2, dynamic: true, strategy: auto, tokens_per_device: 40}",),
}


@pytest.mark.parametrize("layout", grid(LAYOUTS, quick=["data"]))
def test_an_objective_on_trees_that_need_more_rows_is_pytorchs_in_any_layout(base, make, tmp_path, layout):
    steps = [groups(5), groups(7)]
    expected, trained = in_torch(base[1], torch_gains, steps)
    with make("data.share_prefixes=true", *LAYOUTS[layout], objective=GAINS) as trainer:
        metrics = [trainer.step(records) for records in steps]
        records = [{name: each[name] for name in ("prompt_ids", "completion_ids")} for each in groups(6)]
        records.insert(2, {"prompt_ids": [5, 6], "completion_ids": []})
        with trainer._working():
            found = trainer._loop.scorer.log_probs(records)
    np.testing.assert_allclose(column(metrics, "loss"), expected, atol=1e-5)
    # A prompt's last token has another target in each answer, so it alone is repeated.
    assert column(metrics, "processed_tokens") == [count * (4 + 3 + 36) for count in (5, 7)]
    assert_same_weights(weights_of(tmp_path / "run"), trained.state_dict(), base[1].state_dict())
    for ours, theirs in zip(found, torch_answers(trained, records), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4, strict=True)


@pytest.mark.exhaustive
def test_dpo_on_pairs_from_memory_is_pytorchs(base, make):
    steps = [random_pairs(), random_pairs([(20, 9, 7)] * 5)]
    expected, _ = in_torch(base[1], lambda model, pairs: torch_dpo(model, base[1], pairs, 0.1)[0], steps)
    with make("objective.name=dpo") as trainer:
        with pytest.raises(InputError, match=r"records\[1\] has 76 tokens"):
            trainer.step(random_pairs([(5, 5, 5), (30, 9, 7)]))
        np.testing.assert_allclose([trainer.step(pairs)["loss"] for pairs in steps], expected, rtol=1e-5)


@pytest.mark.parametrize("extra", grid(["seed=0", "lora={rank: 2}"], quick=["seed=0"]))
def test_records_of_every_form_train_as_a_file_of_them_does(base, make, tmp_path, extra):
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    records = [
        {"text": "A text."},
        {"prompt": "Two?", "completion": "Yes."},
        {"messages": ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": np.str_("Hello")})},
        {"input_ids": jnp.arange(5, 11), "labels": torch.tensor([-100, -100, 7, 8, 9, 10])},
        {"input_ids": np.arange(20, 26, dtype=np.uint16), "loss_mask": np.arange(6) > 2},
        {"prompt_ids": [np.int64(4), 5], "completion_ids": range(30, 34)},
    ]
    as_json = json.dumps(records, default=lambda x: x.tolist() if hasattr(x, "tolist") else list(x))
    file = write(tmp_path / "data.jsonl", json.loads(as_json))
    shared = extra, f"data.chat_template={tmp_path}/chat.jinja", "data.seq_len=48", "data.batch_size=2"
    jaxcp.train.run(CONFIG, settings(base[0], *shared, f"data.files={file}", f"output_dir={tmp_path}/file"))
    with make(*shared) as trainer:
        metrics = [trainer.step(records) for _ in range(3)]
    expected = read_metrics(tmp_path / "file")
    assert column(metrics, "rows") == [2] * 3
    assert column(metrics, "tokens") == column(expected, "tokens")
    np.testing.assert_allclose(column(metrics, "loss"), column(expected, "loss"), rtol=1e-5)
    assert_same_weights(weights_of(tmp_path / "run"), weights_of(tmp_path / "file"), base[1].state_dict(), 1e-5)


@pytest.mark.exhaustive
def test_turns_share_their_prefix_as_in_a_file(base, make, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    records = [{"messages": [user(), bot("One.", reasoning_content="a"), user(), bot("Two.")]}]
    file = write(tmp_path / "data.jsonl", records)
    shared = f"data.chat_template={tmp_path}/chat.jinja", "data={seq_len: 128, batch_size: 1}", "parallel.context=2"
    jaxcp.train.run(CONFIG, settings(base[0], *shared, f"data.files={file}", f"output_dir={tmp_path}/file"))
    with make(*shared) as trainer:
        metrics = [trainer.step(records), trainer.step(records)]
        assert trainer.step(texts(9))["tokens"] == 8
    expected = read_metrics(tmp_path / "file")[:2]
    assert column(metrics, "processed_tokens") == column(expected, "processed_tokens")
    np.testing.assert_allclose(column(metrics, "loss"), column(expected, "loss"), rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["deepseek_tiny", "qwen3_next_tiny"])
def test_more_rows_give_the_step_of_a_larger_batch_with_experts_and_mtp(make, tmp_path, model):
    def steps(rows):
        shared = f"model={{source: models/{model}.yaml, mtp_depth: 1}}", "parallel={context: 2, expert: 2}"
        with make(*shared, f"data.batch_size={rows}", f"output_dir={tmp_path}/{rows}") as trainer:
            metrics = [trainer.step(texts(40, 50, 60, 7)) for _ in range(2)]
        return [[each["loss"], each["grad_norm"], each["mtp_loss"]["1"]] for each in metrics]

    np.testing.assert_allclose(steps(1), steps(3), rtol=1e-4)


def test_a_refused_step_leaves_the_trainer_as_it_was(base, make, tmp_path, capsys):
    good = groups(1)
    refusals = [
        ([*good, good[0] | {"completion_ids": [777] * 9}], r"records\[3\] has token 777, but .* vocab_size=300"),
        ([good[0], {"prompt_ids": [4], "completion_ids": [5]}], r"records\[1\]: no column 'gain'"),
        ([good[0] | {"gain": np.float32("nan")}], r"records\[0\]: gain=nan must be a finite number"),
        ([*good, {"input_ids": range(4, 69), "gain": 1}], r"records\[3\] has 65 tokens, but .* data\.seq_len=64"),
        ([good[0], 7], r"records\[1\]: 7 is no record"),
        ([{"input_ids": [4], "gain": 1}], r"(?s)none of the 1 records has a target.*records\[0\]"),
        ([], "none of the 0 records"),
        (None, "the config names no data"),
    ]
    expected, _ = in_torch(base[1], torch_gains, [good, good])
    with make("train.steps=2", objective=GAINS) as trainer:
        for records, message in refusals:
            with pytest.raises(InputError, match=message):
                trainer.step(records)
        with pytest.raises(TypeError, match="must be a list of records"):
            trainer.step(good[0])
        first = trainer.step([{"input_ids": [4], "gain": 1}, *good])
        with pytest.raises(RunError, match=r"step 2 is not finite.* Step 1 is saved\. To go on"):
            trainer.step([each | {"gain": 3e38} for each in good])
        second = trainer.step(iter(good))
        with pytest.raises(InputError, match=r"train\.steps=2; make a new Trainer with more"):
            trainer.step(good)
    np.testing.assert_allclose([first["loss"], second["loss"]], expected, atol=1e-5)
    assert (first["records_left_out"], "records_left_out" in second) == (1, False)
    assert "1 left out for having no target" in capsys.readouterr().out
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2]


def test_after_an_exception_and_after_ctrl_c_a_new_trainer_goes_on_exactly(base, make, tmp_path, monkeypatch):
    """Steps from memory and from the config's data alternate, and none of the data's batches is passed over."""
    file = write(tmp_path / "data.jsonl", [{"input_ids": list(range(4, size))} for size in range(40, 46)])
    shared = f"data.files={file}", "train.steps=6", "optimizer.name=adamw", "checkpoint={every: 4, keep: 9}"
    steps = [None, texts(9), None, texts(12), texts(5), None]
    with make(*shared, f"output_dir={tmp_path}/unbroken") as trainer:
        expected = [trainer.step(records) for records in steps]
    assert sum(column(expected, "tokens")) == sum(range(35, 41)) + 8 + 11 + 4

    with pytest.raises(ZeroDivisionError), make(*shared) as trainer:
        trainer.step(steps[0])
        trainer.save()
        assert saved_steps(tmp_path) == [1]
        with pytest.raises(InputError, match="in use by another trainer"):
            make(*shared)
        trainer.step(steps[1])
        raise ZeroDivisionError
    usual_step = Loop._step

    def interrupted(*arguments):
        result = usual_step(*arguments)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), make(*shared) as trainer:
        patch.setattr(Loop, "_step", interrupted)
        trainer.step(steps[trainer.steps_done])
    signal.signal(signal.SIGINT, handler)
    trainer = make(*shared)
    assert trainer.steps_done == 3
    for records in steps[3:]:
        trainer.step(records)
    assert saved_steps(tmp_path) == [6, 4, 3, 2, 1]
    del trainer  # outside a `with` block, that unlocks the folder too
    with make(*shared) as trainer:
        assert trainer.steps_done == 6
    assert column(read_metrics(tmp_path / "run"), "loss") == column(expected, "loss")


@pytest.mark.exhaustive
def test_held_out_files_need_no_training_files(base, make, tmp_path):
    held_out = [{"input_ids": list(range(4, 30))}]
    file = write(tmp_path / "held.jsonl", held_out)
    _, trained = in_torch(base[1], torch_mean_loss, [texts(9)])
    with make(
        f"data.held_out={{files: {file}, every: 1}}", "data.column=ids", "data.held_out.column=input_ids"
    ) as trainer:
        metrics = trainer.step([{"ids": texts(9)[0]["input_ids"]}])
    expected = [torch_mean_loss(model, held_out).item() for model in (base[1], trained)]
    np.testing.assert_allclose([metrics["initial_held_out_loss"], metrics["held_out_loss"]], expected, rtol=1e-5)
    with pytest.raises(InputError, match=r"held_out\.share is a share of data\.files"):
        make("data.held_out.share=0.1")
    with pytest.raises(InputError, match=r"train\.epochs=1 counts passes over data\.files"):
        make("train.epochs=1", f"output_dir={tmp_path}/other")


@pytest.mark.exhaustive
def test_a_step_that_runs_out_of_memory_is_made_again_or_says_where_the_trainer_is(base, make, monkeypatch):
    monkeypatch.setattr(remat, "memory_stats", lambda *_: [2**40])
    monkeypatch.setattr(program, "memory_stats", lambda *_: [0])
    running_out(monkeypatch, [1, 3])
    steps = [texts(9), texts(12), texts(5)]
    expected, _ = in_torch(base[1], torch_mean_loss, steps)
    with make() as trainer:
        losses = [trainer.step(steps[0])["loss"]]
        trainer.save()
        trainer.step(steps[1])
        with pytest.raises(RunError, match=r"step 3 ran out of memory .* gone back to step 1"):
            trainer.step(steps[2])
        losses += [trainer.step(records)["loss"] for records in steps[trainer.steps_done :]]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


TWO_PROCESSES = """
import json, sys, jax, pytest
from jaxcp.train import Trainer

steps, overrides = json.loads(sys.argv[1]), sys.argv[2:]
with Trainer("configs/llama_cp4.yaml", overrides) as trainer:
    is_second = jax.process_index() == 1
    with pytest.raises(ValueError, match="but process 1 has 1 records with the digest"):
        trainer.step([{"input_ids": [4, 5 + is_second]}])
    with pytest.raises(ValueError, match="777"):
        trainer.step([{"input_ids": [4, 777 if is_second else 5]}])
    for records in steps:
        trainer.step(records)
    assert len(trainer._hosts._client.key_value_dir_get("jaxcp/")) <= 4  # of the last exchange and the next
    if is_second:
        raise ZeroDivisionError
    trainer.step(steps[0])
"""


@pytest.mark.slow
def test_two_processes_compare_their_records_and_save_when_one_of_them_fails(base, tmp_path):
    steps = [texts(*[40] * 3), texts(*[50] * 5)]
    expected, _ = in_torch(base[1], torch_mean_loss, steps)
    overrides = settings(base[0], f"output_dir={tmp_path}/run", "data.files=null", "parallel.data=2")
    command = "-c", TWO_PROCESSES, json.dumps(steps, default=np.ndarray.tolist), *overrides
    with processes(tmp_path, command, command) as started:
        (_, first, _), (_, second, _) = ends(started)
    assert "process 1 has closed its trainer, so all have saved step 2" in first, first
    assert "ZeroDivisionError" in second
    assert saved_steps(tmp_path) == [2]
    np.testing.assert_allclose(column(read_metrics(tmp_path / "run"), "loss"), expected, rtol=1e-5)
