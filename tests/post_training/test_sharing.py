"""Shared prefixes and preference records: what the rows hold, and that sharing changes no loss or gradient."""

from collections import Counter

import numpy as np
import pytest

from jaxcp.data.batches import Purpose, Rows
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus, ids_of
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.data.inspection import show, stats
from jaxcp.data.sharing import Sharing, tree_labels
from jaxcp.eval.verify import verify
from jaxcp.hf.tokenizer import Bytes
from jaxcp.models.visibility import LocalSpan
from jaxcp.objectives import Objective
from jaxcp.objectives.dpo import dpo
from jaxcp.train.config import load_config
from tests.data.templates import one_line
from tests.grids import grid
from tests.post_training.helpers import assert_same_weights, saved_model, train, weights_of, write
from tests.training.helpers import column

# Like Qwen3's, it prints reasoning only after the last question.
TEMPLATE = one_line("""
    {% set last = namespace(user=0) %}
    {% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
    {% for m in messages %}<{{ m.role }}>
        {% if m.reasoning_content and loop.index > last.user %}({{ m.reasoning_content }}){% endif %}{{ m.content }}</>
    {% endfor %}
    {% if add_generation_prompt %}<assistant>{% endif %}""")
PAIRS = Purpose(dpo(0.1))


def branching_documents(rng, count, longest):
    documents = [rng.integers(4, 256, longest)]
    while len(documents) < count:
        start = documents[rng.integers(len(documents))]
        start = start[: rng.integers(len(start) // 2, len(start) + 1) * (rng.random() < 0.9)]
        documents.append(np.append(start, rng.integers(4, 6, rng.integers(0 if len(start) > 1 else 2, 12))))
    return [np.where(np.arange(len(ids)) < min(5, len(ids) - 1), ~ids, ids) for ids in documents]


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_of_trees_hold_each_targets_own_context_once_for_each_document(seed):
    rng = np.random.default_rng(seed)
    corpus, window = Corpus.of(branching_documents(rng, 25, 40)), int(rng.integers(1, 30))
    config = DataConfig(seq_len=int(rng.integers(90, 200)), packing=["best_fit", "concatenate"][seed % 2])
    rows = Rows(corpus, config, np.ones(25, bool), Purpose(sharing=Sharing((LocalSpan(window),), mtp_depth=seed % 3)))
    found = Counter()
    for row in map(rows.__getitem__, range(len(rows))):
        index = np.arange(len(row.tokens))
        for token in np.flatnonzero(row.targets >= 0):
            (path,) = np.nonzero((index <= token) & (token < index + row.tree.subtree))
            assert row.positions[path].tolist() == list(range(len(path)))
            assert set(row.segment_ids[path]) == {row.segment_ids[token]}
            assert token - row.tree.windows[LocalSpan(window)][token] == path[-window:][0]
            found[*row.tokens[path], row.targets[token]] += row.tree.copies[token]
    documents = np.split(corpus.tokens, corpus.documents["end"][:-1])
    assert found == Counter(tuple(ids_of(x[: end + 1])) for x in documents for end in np.flatnonzero(x >= 0))
    assert rows.shared.any()


CASES = {
    "a window": ("gemma2", "parallel={context: 2, order: dealt, strategy: ring}"),
    "experts and MTP": ("qwen3_moe", "model.mtp_depth=2", "train.expert_balancing=0.1"),
    "dynamic": ("deepseek_v3", "parallel={context: 2, dynamic: true}"),
    "learned positions": ("gpt2",),
}


@pytest.mark.filterwarnings("ignore:.*MTP modules")
@pytest.mark.parametrize("case", grid(CASES, in_ci=["a window"]))
def test_sharing_changes_no_loss_and_no_weight(case, tmp_path):
    (variant, *overrides), ids = CASES[case], np.random.default_rng(0).integers(4, 256, (4, 30))
    ids[1, :25], ids[2:, :19] = ids[0, :25], ids[0, :19]
    start = saved_model(tmp_path, variant, max_position_embeddings=128).state_dict()
    write(tmp_path / "data.jsonl", [{"input_ids": each.tolist()} for each in ids])
    held_out = write(tmp_path / "held.jsonl", [{"input_ids": each.tolist()} for each in ids - 1])
    common = "data={seq_len: 128, batch_size: 1}", f"data.held_out={held_out}", *overrides
    apart, shared = (train(tmp_path, *common, f"data.share_prefixes={flag}", name=flag) for flag in ("false", "true"))
    assert shared[0]["processed_tokens"] < 0.7 * apart[0]["processed_tokens"]
    for name in ("loss", "tokens", "grad_norm"):
        np.testing.assert_allclose(column(shared, name), column(apart, name), rtol=1e-5)
    assert shared[-1]["held_out_loss"] == pytest.approx(apart[-1]["held_out_loss"], abs=1e-5)
    assert_same_weights(weights_of(tmp_path / "true"), weights_of(tmp_path / "false"), start, 1e-5)


@pytest.mark.slow
def test_verify_checks_dpo_lora_and_sharing_and_sees_a_wrong_tree(monkeypatch, capsys):
    overrides = "objective.name=dpo", "lora.rank=4", "data={share_prefixes: true, seq_len: 61}", "parallel.context=2"
    verify(config := load_config("configs/llama_cp4.yaml", overrides))
    assert "this layout matches one device" in capsys.readouterr().out

    def unbounded(*arguments):
        labels = tree_labels(*arguments)
        return labels._replace(subtree=labels.subtree + 61)

    monkeypatch.setattr("jaxcp.data.batches.tree_labels", unbounded)
    with pytest.raises(RuntimeError, match="does not match one device"):
        verify(config)


def dataset(tmp_path, records, purpose=PAIRS, **keys):
    path = records if not isinstance(records, list) else write(tmp_path / "data.jsonl", records)
    config = DataConfig(files=str(path), cache_dir=str(tmp_path / "cache"), **{"seq_len": 200} | keys)
    return Dataset(config, list_sources(config), Bytes(chat_templates={"default": TEMPLATE}), 256, purpose=purpose)


def texts(data):
    """Each document, with its targets in capitals."""
    corpus = data.training[0].cache.corpus
    documents = np.split(corpus.tokens, corpus.documents["end"][:-1])
    return ["".join(chr(x).upper() if x >= 0 else chr(~x) for x in each) for each in documents]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, YES, NO = turn("user", "ok?"), turn("assistant", "yes"), turn("assistant", "no")
AS_CHAT = ["<user>ok?</><assistant>YES</>", "<user>ok?</><assistant>NO</>"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "ok?", "chosen": "yes", "rejected": "no"}, AS_CHAT),
        ({"chosen": "sky is blue", "rejected": "sky is green"}, ["sky is BLUE", "sky is GREEN"]),
        ({"chosen": "a: yes", "rejected": "a: yes, yes"}, ["a: yeS", "a: yeS, YES"]),
        ({"chosen_ids": [97, 98, 99], "rejected_ids": [97, 98, 100]}, ["abC", "abD"]),
        ({"prompt_ids": [97, 98], "chosen_ids": [99], "rejected_ids": [100, 101]}, ["abC", "abDE"]),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, AS_CHAT),
        ({"prompt": [ASK], "chosen": "yes", "rejected": "no"}, AS_CHAT),
        ({"prompt": "ok?", "chosen": [YES], "rejected": [NO]}, AS_CHAT),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, AS_CHAT),
        ({"prompt": "ok?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]}, AS_CHAT),
        ({"chosen": [ASK, NO, ASK, YES], "rejected": [ASK, NO, ASK, NO]}, [AS_CHAT[1].lower() + x for x in AS_CHAT]),
    ],
)
def test_each_form_of_a_preference(record, expected, tmp_path):
    assert texts(dataset(tmp_path, [record])) == expected


def test_a_bad_pair_is_counted_and_left_out_whole(tmp_path):
    good = {"prompt": "p", "chosen": "a", "rejected": "b"}
    blank = {"prompt": [ASK], "chosen": [YES], "rejected": [turn("assistant", " ")]}
    equal = {"chosen": [ASK, YES], "rejected": [ASK, YES]}
    bad = [good | {"rejected": "a"}, equal, good | {"chosen": None}, {"prompt": "p", "chosen": "a"}, blank]
    data = dataset(tmp_path, [*bad, good | {"chosen": "a" * 198}, good], apply_chat_template=False)
    described = "\n".join(data.describe())
    for note in ("2 left out for having two equal", "3 left out for lacking", "pairs: 1 left out for being longer"):
        assert note in described
    row = data.batches(0).read(1)
    assert (bytes(row.tokens[row.segment_ids >= 0].tolist()), row.samples[row.targets >= 0].tolist()) == (
        b"papb",
        [0, 1],
    )


@pytest.mark.parametrize("answers", [("yes", "no"), ([YES], [NO])])
def test_a_prompt_under_another_name_is_not_passed_over(answers, tmp_path):
    with pytest.raises(ValueError, match="line 1: no prompt, and the two answers have no common beginning"):
        dataset(tmp_path, [{"task": "ok?", "chosen": answers[0], "rejected": answers[1]}])


def test_a_column_that_an_objective_asks_for_marks_no_record_as_bad(tmp_path):
    records = [{"input_ids": [1, 2, 3], "label": label, "old": [0.5, 0.25]} for label in (True, False)]
    row = dataset(tmp_path, records, Purpose(Objective(sum, columns=["label", "old"]))).batches(0).read(1)
    assert [row.columns[name][row.targets >= 0].tolist() for name in ("label", "old")] == [
        [1, 1, 0, 0],
        [0.5, 0.25] * 2,
    ]


def test_a_table_of_pairs_with_a_column_of_numbers(tmp_path):
    (path := tmp_path / "pairs.csv").write_text('prompt,chosen,rejected,margin\r\n"a, b",c,d,0.5\r\n', "utf-8-sig")
    purpose = Purpose(Objective(sum, on_pairs=True, columns=["margin"]))
    row = dataset(tmp_path, path, purpose, apply_chat_template=False).batches(0).read(1)
    assert row.columns["margin"][row.targets >= 0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], "has 2 numbers, but must have one for each of the 4 tokens"),
        ("high", "must be a finite number"),
        (float("nan"), "finite"),
    ],
)
def test_a_bad_column(value, message, tmp_path):
    record = {"input_ids": [1, 2, 3, 4], "loss_mask": [0, 1, 1, 1], "x": value}
    with pytest.raises(ValueError, match=f"line 1: x.*{message}"):
        dataset(tmp_path, [record], Purpose(Objective(sum, columns=["x"])))


def test_each_turn_is_trained_on_what_the_model_will_see(tmp_path):
    question = turn("user", "a rather long first question")
    first, second, third = (turn("assistant", text, reasoning_content=f"why {text}") for text in ("x", "y", "z"))
    record = {"messages": [question, first, turn("tool", "t"), second, ASK, third]}
    data = dataset(tmp_path, [record], Purpose(sharing=Sharing()), share_prefixes=True, seq_len=300)
    start = "<user>a rather long first question</><assistant>"
    assert texts(data) == [
        f"{start}(WHY X)X</><tool>t</><assistant>(WHY Y)Y</>",
        f"{start}x</><tool>t</><assistant>y</><user>ok?</><assistant>(WHY Z)Z</>",
    ]
    assert f"tokens: {len(start) - 1} saved by sharing prefixes" in "\n".join(stats(data))
    assert any(
        line.startswith("    -- ") and f"shares the {len(start) - 1} before" in line for line in show(data, 0, 1)
    )
    assert texts(dataset(tmp_path, [record], Purpose(), share_prefixes=False)) == texts(data)
    recurrent = Purpose(obstacle_to_sharing="recurrent layers")
    assert "cannot share a prefix" in "\n".join(dataset(tmp_path, [record], recurrent).describe())


def test_a_held_out_share_takes_whole_records_out_of_training(tmp_path):
    records = [{"prompt": f"{n:02}", "chosen": "a", "rejected": "b"} for n in range(20)]
    data = dataset(tmp_path, records, held_out={"share": 0.25})
    trained, held = (Counter(part.rows.pieces.document // 2) for part in (*data.training, *data.held_out))
    assert (len(held), trained + held) == (6, dict.fromkeys(range(20), 2))
    with pytest.raises(ValueError, match="has only one"):
        dataset(tmp_path, records[:1], held_out={"share": 0.25})
