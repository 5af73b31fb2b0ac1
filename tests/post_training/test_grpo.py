"""GRPO's arithmetic, its settings, its reward functions and its prompts. Nothing here runs a model."""

import math
import signal
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxcp._errors import InputError, RunError
from jaxcp.data.dataset import list_sources
from jaxcp.data.inspection import show, stats
from jaxcp.objectives import Targets, evaluate
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.objectives.grpo import Columns, advantages, grpo, token_weights
from jaxcp.objectives.rewards import Rewards
from jaxcp.train.config import load_config, with_steps
from jaxcp.train.inputs import dataset_of, source_of
from jaxcp.train.rows import with_rows_for_groups
from tests.post_training.helpers import write

GRPO = "objective={name: grpo, rewards: r.py:f, max_new_tokens: 4, samples: 3, prompts_per_step: 2}"
IN_WORKERS = """
import concurrent.futures, multiprocessing
def length(text):
    return len(text)
def lengths(completions):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(length, completions))
"""
FORKED = """
import multiprocessing, time
from jaxcp.train.stop import Signals
context = multiprocessing.get_context("fork")
has_started = context.Event()
with Signals().caught() as signals:
    child = context.Process(target=lambda: (has_started.set(), time.sleep(30)))
    child.start()
    has_started.wait()
    child.terminate()
    child.join()
print(child.exitcode, signals.came)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "run.yaml").write_text("{output_dir: run, model: {source: models/llama_tiny.yaml}, train: {steps: 9}}")


def objective(**keys):
    return ObjectiveConfig(**{"name": "grpo", "rewards": "r.py:f"} | keys)


def loss_and_gradient(config, lengths, is_masked=False):
    """The step has two samples, with the advantages 1 and -1."""
    weights = token_weights(np.array(lengths) * (not is_masked), config)
    ones = np.ones(sum(lengths))
    columns = Columns(np.repeat([1.0, -1.0], lengths), np.repeat(weights, lengths), ones, 0 * ones, -ones)
    targets = Targets(jnp.asarray(ones > 0), jax.tree.map(jnp.asarray, columns._asdict()), -99 * ones, None, 2)
    return jax.value_and_grad(lambda x: evaluate(grpo(config), x, targets)[0])(jnp.asarray(-ones))


@pytest.mark.parametrize(("loss_type", "expected"), [("dapo", 0.75), ("grpo", 0), ("dr_grpo", 0.375)])
def test_each_loss_has_its_own_divisor(loss_type, expected):
    loss, gradient = loss_and_gradient(objective(loss_type=loss_type, max_new_tokens=8), [1, 7])
    assert loss == pytest.approx(expected, abs=1e-7)
    assert gradient[0] == {"dapo": -1 / 8, "grpo": -1 / 2, "dr_grpo": -1 / 16}[loss_type]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_masked_samples_give_no_loss_and_no_gradient(loss_type):
    loss, gradient = loss_and_gradient(objective(loss_type=loss_type, beta=0.1), [1, 7], is_masked=True)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_and_missing_ones_give_exactly_no_advantage(scale):
    rewards = np.array([[1000.1] * 7, [math.nan] * 7, [math.nan] * 6 + [3], [0.1, math.nan] + [0.1] * 5])
    assert not advantages(rewards, objective(scale_rewards=scale)).any()


def test_advantages_keep_small_differences_and_leave_out_missing_rewards():
    np.testing.assert_allclose(advantages(np.array([[256.0, 257]]), objective()), [[-0.7070, 0.7070]], atol=5e-5)
    found = advantages(np.array([[1, math.nan, 0, 0]]), objective())
    np.testing.assert_allclose(found, [[1.1545, 0, -0.5773, -0.5773]], atol=5e-5)


def test_the_defaults_follow_the_objective():
    config = load_config("run.yaml", [GRPO])
    assert (config.objective.beta, config.optimizer.learning_rate, config.data.share_prefixes) == (0, 1e-6, True)
    assert load_config("run.yaml", [GRPO, "lora={}"]).optimizer.learning_rate == 1e-5
    assert load_config("run.yaml", [GRPO, "optimizer.learning_rate=3e-4"]).optimizer.learning_rate == 3e-4
    dpo = load_config("run.yaml", ["objective.name=dpo"])
    assert dpo.objective.as_settings() == {"objective.name": "dpo", "objective.beta": 0.1}
    assert dpo.optimizer.learning_rate == 3e-4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective.name=grpo"], "objective.rewards is missing"),
        (["objective={name: dpo, samples: 4}"], "objective.samples=4 has no effect without objective.name=grpo"),
        (["objective={name: dpo, beta: 0}"], "leaves DPO nothing to learn"),
        ([GRPO, "objective.num_generations=4"], "write objective.samples"),
        ([GRPO, "objective.samples=1"], "objective.samples=1 leaves GRPO no answers to compare"),
        ([GRPO, "objective.temperature=0"], "objective.temperature='0' should be greater than 0"),
        ([GRPO, "objective.reward_weights=[1, 2]"], "one weight for each of the 1 in"),
        ([GRPO, "objective.use_bias_correction_kl=false"], "has no effect with objective.beta=0"),
        ([GRPO, "data.long_documents=truncate"], "would cut prompts"),
        ([GRPO, "data.packing=concatenate"], "has no effect with objective.name=grpo"),
        ([GRPO, "data={files: a.csv, column: text}"], "name the prompt's column in prompt_column"),
        ([GRPO, "data.document_mask=false"], "set data.document_mask=true"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("run.yaml", overrides)


@pytest.mark.parametrize(
    ("overrides", "fsdp", "expected"),
    [
        ([], 1, (1, 80)),  # two trees of 19 + 3 x 5 tokens, rounded up
        ([], 2, (2, 48)),
        (["data.batch_size=2"], 1, (2, 48)),
        (["data.share_prefixes=false"], 1, (1, 144)),
        (["data.seq_len=30"], 1, (1, 30)),
    ],
)
def test_rows_are_no_larger_than_the_groups_can_fill(overrides, fsdp, expected):
    config = load_config("run.yaml", [GRPO, *overrides])
    sizes = {"data": 1, "fsdp": fsdp, "pipeline": 1, "sequence": 1}
    data = with_rows_for_groups(config, source_of(config).architecture, sizes, longest_prompt=20).data
    assert (data.batch_size, data.seq_len) == expected


def rewards_of(tmp_path, code, *names, **keys):
    (tmp_path / "r.py").write_text(textwrap.dedent(code))
    return Rewards(objective(rewards=[f"r.py:{name}" for name in names or ["f"]], **keys))


def test_rewards_are_weighted_and_summed_and_asynchronous_ones_run_together(tmp_path):
    code = """
        import asyncio
        import numpy as np
        both = asyncio.Barrier(2)
        def plain(completions, log_metric, log_extra):
            log_metric("seen", 1), log_metric("seen", 2), log_extra("upper", map(str.upper, completions))
            return np.array([1, np.nan, np.nan], np.float32)
        async def first(answer, **_):
            await asyncio.wait_for(both.wait(), 60)
            return [x == "a" or None for x in answer]
        async def second(**_):
            await asyncio.wait_for(both.wait(), 60)
            return (None, 2, None)
    """
    rewards = rewards_of(tmp_path, code, "plain", "first", "second", reward_weights=[0.5, 10, -1])
    for _ in range(2):  # the barrier is bound to the loop of its first use
        found = rewards({"completions": list("xyz"), "answer": list("abc")}, ["here"] * 3)
        np.testing.assert_array_equal(found.totals, [10.5, -2, math.nan])
        assert (found.metrics, found.extras) == ({"seen": 1.5}, {"upper": list("XYZ")})
        assert list(found.by_function) == ["plain", "first", "second"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{}['key']", r"raised KeyError \('key'\) at line 2 of \S+r.py, in the call for line 4; line 9\."),
        ("exit(3)", r"raised SystemExit \(3\)"),
        ("[1, 2]", "returned 2 values in place of one for each of its 3 completions, in the call for line 4; line 9"),
        ("1.5", "returned 1.5 in place of one for each"),
        ("None", "returned None in place of one for each"),
        ("[1, 2, -1e999]", "returned -inf for a completion of line 9, but"),
        ("[1, '2', 3]", "returned '2' for a completion of line 4, but"),
        ("[1, 2, [3]]", r"returned \[3\] for a completion of line 9, but"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_function_that_fails_is_named_with_the_record(tmp_path, kind, body, message):
    rewards = rewards_of(tmp_path, f"{kind} f(**_):\n    return {body}")
    with pytest.raises(RunError, match=f"the reward function r.py:f {message}"):
        rewards({}, ["line 4", "line 4", "line 9"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("r.py", "must be file.py:function or module:function"),
        ("absent.py:f", "'absent.py' does not exist"),
        ("absent_module:f", "importing absent_module raised ModuleNotFoundError"),
        ("broken.py:f", r"importing broken.py raised ZeroDivisionError \(division by zero\) at line 2 of"),
        ("r.py:g", "r.py has no function 'g'; use one of f"),
        ("r.py:f", r"r.py:f cannot be called \(missing a required argument: 'solution'\).* answer; correct"),
    ],
)
def test_a_reward_function_that_cannot_be_used_is_refused(tmp_path, entry, message):
    (tmp_path / "r.py").write_text("def f(completions, solution): ...")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    with pytest.raises(InputError, match=message):
        Rewards(objective(rewards=entry)).check_keywords(["answer"])


def test_rewards_come_from_modules_and_from_the_shipped_samples(tmp_path):
    (tmp_path / "my_own_rewards.py").write_text("def correct(answer, **_): return map(len, answer)")
    rewards = Rewards(objective(rewards=["my_own_rewards:correct", "configs/samples/who_has.py:correct"]))
    found = rewards({"completions": [" Bob, Ann", " Ann."], "answer": ["Ann", "Ann"]}, ["here"] * 2)
    assert found.by_function == {"my_own_rewards:correct": [3, 3], "configs/samples/who_has.py:correct": [0, 1]}


def test_a_file_of_rewards_can_hand_its_functions_to_new_processes(tmp_path):
    (tmp_path / "in_workers.py").write_text(IN_WORKERS)
    found = Rewards(objective(rewards="in_workers.py:lengths"))({"completions": ["a", "bcd"]}, ["here"] * 2)
    assert found.totals == [1, 3]
    (tmp_path / "math.py").write_text("def f(**_): return [7]")
    assert Rewards(objective(rewards="math.py:f"))({}, ["here"]).totals == [7] and sys.modules["math"] is math


def test_a_process_that_is_forked_during_a_run_can_be_terminated():
    result = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == [str(-signal.SIGTERM), "False"], result.stderr


def prompts_of(*overrides):
    config = load_config("run.yaml", [GRPO, "data.seq_len=16", *overrides])
    return dataset_of(config, source_of(config), list_sources(config.data))


def drawn(prompts, steps, seed=0):
    return [each.content for step in steps for each in prompts.round_of(step, seed, prompts.start)[0]]


RECORDS = [{"prompt": f"{n} + {n} =", "Right Answer": str(2 * n)} for n in range(6)]


def test_every_format_gives_the_same_prompts_with_all_their_columns(tmp_path):
    write(tmp_path / "a.jsonl", RECORDS)
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    (tmp_path / "a.csv").write_text("prompt,Right Answer\n" + "".join(f"{n} + {n} =,{2 * n}\n" for n in range(6)))
    sets = [prompts_of(f"data.files=a.{suffix}").prompts[0] for suffix in ("jsonl", "parquet", "csv")]
    for prompts in sets:
        assert (bytes(prompts[5].ids.tolist()), prompts[5].columns) == (b"5 + 5 =", {"Right Answer": "10"})
        assert prompts.fingerprint == sets[0].fingerprint
    write(tmp_path / "a.jsonl", [*RECORDS[:5], RECORDS[5] | {"Right Answer": "11"}])
    assert prompts_of("data.files=a.jsonl").prompts[0].fingerprint != sets[0].fingerprint


def test_each_epoch_has_every_prompt_once_in_an_order_that_follows_the_seed(tmp_path):
    write(tmp_path / "a.jsonl", RECORDS)
    prompts = prompts_of("data.files=a.jsonl")
    orders = drawn(prompts, [1, 2, 3]), drawn(prompts, [4, 5, 6]), drawn(prompts, [1, 2, 3], seed=1)
    assert all(sorted(order) == [record["prompt"] for record in RECORDS] for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert drawn(prompts_of("data.files=a.jsonl", "objective.num_iterations=2"), [2, 3, 6]) == orders[0]
    config = load_config("run.yaml", [GRPO, "train.epochs=1.5", "objective.num_iterations=2"])
    assert with_steps(config, 6, (0, 0)).train.steps == 10
    assert f"| {orders[0][2]}" in show(prompts, 0, 2)
    assert "6 prompts of 7 to 7 tokens" in "".join(stats(prompts))


def test_sources_have_their_shares_and_held_out_prompts_are_not_trained(tmp_path):
    write(tmp_path / "a.jsonl", RECORDS)
    write(tmp_path / "b.jsonl", [{"question": "Why?"}])
    write(tmp_path / "held.jsonl", RECORDS[:2])
    sources = "data.sources=[{files: a.jsonl, weight: 3}, {files: b.jsonl, weight: 1, prompt_column: question}]"
    prompts = prompts_of(sources, "data.held_out=held.jsonl")
    order = drawn(prompts, range(1, 9))
    assert {text: order.count(text) for text in order} == {"Why?": 4} | {x["prompt"]: 3 for x in RECORDS[2:]}
    assert [each.content for each in prompts.scored()] == [x["prompt"] for x in RECORDS[:2]]
    shared = prompts_of("data={files: a.jsonl, held_out: {share: 0.4}}")
    held = [each.content for each in shared.scored()]
    assert held and sorted({*drawn(shared, range(1, 9))} ^ {*held}) == [x["prompt"] for x in RECORDS]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "x" * 13}, ": a prompt of 13 tokens leaves no room for objective.max_new_tokens=4 in data.seq_len"),
        ({"prompt": ""}, ": the prompt is empty"),
        ({"prompt_ids": []}, ": the prompt is empty"),
        ({"prompt_ids": [1, 256]}, " has token 256, but the model has vocab_size=256"),
        ({"text": "x"}, ": no column prompt"),
    ],
)
def test_a_prompt_that_cannot_be_answered_is_refused_by_its_record(tmp_path, record, message):
    write(tmp_path / "a.jsonl", [{"prompt": "x" * 12}, record])
    with pytest.raises(InputError, match=f"'a.jsonl', line 2{message}"):
        prompts_of("data.files=a.jsonl")


def test_a_long_prompt_is_dropped_only_on_request_and_prompts_must_be_named(tmp_path):
    write(tmp_path / "a.jsonl", [{"prompt": "x" * 12}, {"prompt": "x" * 13}])
    prompts = prompts_of("data={files: a.jsonl, long_documents: drop}")
    assert (
        prompts.sizes == [1]
        and "1 dropped for being too long; the first is 'a.jsonl', line 2" in prompts.describe()[-1]
    )
    with pytest.raises(InputError, match=r"data\.files is missing, but objective\.name=grpo needs prompts"):
        prompts_of()


def test_a_choice_of_the_chat_template_needs_prompts_that_are_texts(tmp_path):
    write(tmp_path / "a.jsonl", [{"prompt_ids": [5]}])
    with pytest.raises(InputError, match="apply_chat_template has no effect"):
        prompts_of("data={files: a.jsonl, apply_chat_template: false}")
