"""Every objective reads a record in one way, and a column that may change what is trained is read or refused."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from jaxcp._errors import InputError
from jaxcp.data.batches import Purpose
from jaxcp.data.inspection import show
from jaxcp.hf.tokenizer import open_tokenizer
from jaxcp.objectives import Objective
from jaxcp.objectives.dpo import dpo
from tests.data.helpers import dataset, documents, marked, write_lines
from tests.data.templates import SPECIAL, STYLES, bot, calling, untagged, user

PAIRS = Purpose(dpo(0.1))
WORDS = "Q: When?\nA: The ferry sails. There is none. Fare to Oban: 12 pounds, free today. " * 20
ASKED = "<|open|>user\nWhere?<|end|>\n<|open|>assistant\n"
PARIS, ROME = (f"{ASKED}⟦{city}.<|end|>⟧\n" for city in ("Paris", "Rome"))


@pytest.fixture(scope="module")
def oracle():
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([WORDS], 400, special_tokens=SPECIAL, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(scope="module")
def read(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    oracle.save_pretrained(folder)

    def read(*records, style="headers", kind="jsonl", **settings):
        tokenizer = open_tokenizer(str(folder))
        tokenizer.chat_templates = {"default": untagged(STYLES[style])} if style else {}
        path = folder / f"records.{kind}"
        if kind == "jsonl":
            write_lines(path, *records)
        elif kind == "parquet":
            pq.write_table(pa.Table.from_pylist(list(records)), path)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        return dataset(path, tokenizer, **settings)

    return read


def rendered(oracle, style, *messages, **options):
    options |= {"chat_template": untagged(STYLES[style])}
    text = oracle.apply_chat_template(list(messages), tokenize=False, **options)
    return text, oracle.apply_chat_template(list(messages), **options)["input_ids"]


@pytest.mark.parametrize("parse", ["auto", True])
@pytest.mark.parametrize("style", ["headers", "two stop tokens", "brackets"])
def test_a_rendered_chat_has_transformers_tokens(oracle, read, style, parse):
    text, ids = rendered(oracle, style, user("Where?"), bot("Paris."))
    data = read({"text": text}, {"text": text.removeprefix("<s>")}, style=style, parse_special_tokens=parse)
    assert [found for found, _ in documents(data)] == [ids] * 2
    assert data.stop_tokens == [oracle.convert_tokens_to_ids("</s>" if style == "brackets" else "<|end|>")]


@pytest.mark.parametrize("ending", ["<|end|>\n", "<|end|>", ""])
def test_a_rendered_prompt_is_rendered_once(read, ending):
    paris, rome = (f"{city}.{ending}" for city in ("Paris", "Rome"))
    expected = [PARIS.rstrip(), ROME.rstrip()]
    data = read({"prompt": ASKED, "completion": paris}, {"instruction": ASKED, "output": rome})
    assert marked(data) == expected
    assert documents(data)[0][0].count(SPECIAL.index("<|open|>")) == 2
    assert "1 as prompt and completion that is rendered already" in data.training[0].describe()
    pairs = {"prompt": ASKED, "chosen": paris, "rejected": rome}, {"chosen": ASKED + paris, "rejected": ASKED + rome}
    assert documents(read(*pairs, purpose=PAIRS)) == documents(data) * 2


@pytest.mark.parametrize("style", ["headers", None])
@pytest.mark.parametrize("record", [{"text": "The ferry</s>\n"}, {"prompt": "<s>The", "completion": " ferry"}])
def test_a_special_token_at_the_edge_of_a_text_needs_a_choice(read, record, style):
    with pytest.raises(InputError, match=r"line 1: the text starts or ends with '</?s>'.*parse_special_tokens=true"):
        read(record, style=style)
    ids, _ = documents(read(record, style=style, parse_special_tokens=True))[0]
    assert ids.count(SPECIAL.index("</s>")) == 1
    assert SPECIAL.index("<|open|>") not in ids


def test_show_tells_a_special_token_from_its_spelling(read):
    lines = list(show(read("The <|end|> ferry"), 0, 1))
    assert lines[4] == "| The⟦ \\u003c|end|> ferry</s>⟧"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"chosen": "Q: When?\nA: The ferry sails", "rejected": "Q: When?\nA: There is none"},
            ["Q: When?\nA:⟦ The ferry sails</s>⟧", "Q: When?\nA:⟦ There is none</s>⟧"],
        ),
        (
            {"prompt": "Fare to Oban: ", "chosen": "\n12 pounds", "rejected": "free today"},
            ["Fare to Oban:⟦ \n12 pounds</s>⟧", "Fare to Oban:⟦ free today</s>⟧"],
        ),
        (
            {"prompt": "Hi", "chosen": "Hi there", "rejected": "Hippos"},
            ["Hi⟦Hi there</s>⟧", "Hi⟦Hippos</s>⟧"],
        ),
    ],
)
def test_both_answers_start_no_later_than_their_first_difference(read, record, expected):
    assert marked(read(record, style=None, purpose=PAIRS)) == expected


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", ["prompt", "Prompt", " QUESTION ", "query", "instruction", "Input"])
def test_every_objective_finds_the_prompt(read, name, kind):
    assert marked(read({name: "Where?", "Chosen": "Paris.", "REJECTED": "Rome."}, purpose=PAIRS, kind=kind)) == [
        PARIS,
        ROME,
    ]
    assert marked(read({name: "Where?", "Response": "Paris."}, kind=kind)) == [PARIS]
    assert marked(read({name: "Where?", "Chosen": "Paris.", "Rejected": "Rome."}, kind=kind, column="rejected")) == [
        ROME
    ]
    data = read(
        {name: "Where?", "completion": "Paris.", "Reward": 2},
        kind=kind,
        purpose=Purpose(Objective(sum, columns=["reward"])),
    )
    assert (marked(data), set(data.training[0].rows.corpus.columns.flat)) == ([PARIS], {2})


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_the_columns_beside_a_prompt_in_any_spelling(read, kind):
    found = read({"SystemPrompt": "Be brief.", "instruction": "Translate", "Input": "Oui", "output": "Yes"}, kind=kind)
    system = {"role": "system", "content": "Be brief."}
    assert documents(found) == documents(read({"messages": [system, user("Translate\n\nOui"), bot("Yes")]}))


def test_a_pair_whose_prompt_is_a_conversation(read):
    answers = {"chosen": {"from": "gpt", "value": "Paris."}, "rejected": {"from": "gpt", "value": "Rome."}}
    assert marked(read({"conversations": [{"from": "human", "value": "Where?"}]} | answers, purpose=PAIRS)) == [
        PARIS,
        ROME,
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": None}, "prompt is empty"),
        ({"conversation": [user("Where?")]}, "the column 'conversation' may be a prompt"),
        ({"frage": "Wo ist es?"}, "no prompt, but a column 'frage' that may be one"),
        ({"prompt": "Where?", "context": "Of France."}, "the column 'context' may be a prompt"),
    ],
)
def test_a_pair_is_not_trained_without_its_prompt(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(columns | {"chosen": "It is Paris.", "rejected": "It is Rome."}, purpose=PAIRS)


@pytest.mark.parametrize(
    ("choice", "expected", "said"),
    [("auto", PARIS, "in the chat template"), (False, "Where?⟦Paris.</s>⟧", "with no chat template")],
)
def test_one_key_chooses_the_template_for_every_objective(read, choice, expected, said):
    tuning = read({"prompt": "Where?", "completion": "Paris."}, apply_chat_template=choice)
    pairs = read(
        {"prompt": "Where?", "chosen": "Paris.", "rejected": "Rome."}, purpose=PAIRS, apply_chat_template=choice
    )
    for data in (tuning, pairs):
        assert marked(data)[0] == expected
        assert said in next(line for line in data.describe() if line.startswith("data:"))


def test_a_choice_of_template_that_cannot_be_honoured_is_refused(read):
    with pytest.raises(InputError, match=r"apply_chat_template has no effect on data\.files"):
        read({"messages": [user(), bot()]}, apply_chat_template=False)
    with pytest.raises(InputError, match="there is no chat template"):
        read({"prompt": "a", "completion": "b"}, style=None, apply_chat_template=True)


@pytest.mark.parametrize(
    "record",
    [
        *(
            {"input_ids": [11, 12, 13, 14], name: [0, 0, 1, 1]}
            for name in ("response_mask", "Action Mask", "labelMask")
        ),
        {"input_ids": [11, 12, 13, 14], "prompt_length": 2},
        {"input_ids": [11, 12, 13, 14], "prompt_ids": [11, 12]},
        {"prompt_ids": [11, 12], "completion_ids": [13, 14]},
    ],
    ids=" and ".join,
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_mask_is_read(read, record, kind):
    assert documents(read(record, kind=kind)) == [([11, 12, 13, 14], [False, False, True, True])]


def part(text, **more):
    return {"type": "text", "text": text} | more


CHAT = {"messages": [user("Where?"), bot("Paris.")]}


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "column"),
    [
        (CHAT | {"images": ["a.png"]}, "images"),
        ({"prompt": "Where?", "completion": "Paris.", "Image URL": "a.png"}, "Image URL"),
        (CHAT | {"response_mask": [0, 1]}, "response_mask"),
        (CHAT | {"labels": [-100, 5]}, "labels"),
        ({"input_ids": [11, 12, 13], "prompt_mask": [1, 0, 0]}, "prompt_mask"),
        ({"input_ids": [11, 12, 13], "loss_weights": [0.0, 0.5, 1.0]}, "loss_weights"),
        ({"text": "Paris.", "question": "Where?"}, "question"),
        (CHAT | {"context": "Of France."}, "context"),
        ({"question": "Which?", "options": ["Paris", "Rome"], "answer": "A"}, "options"),
        ({"prompt": "Mend this.", "input": "the cat sat", "completion": "The cat sat."}, "input"),
        ({"prompt": "Name this.", "input": ">>=", "completion": "Bind."}, "input"),
    ],
)
def test_a_column_that_may_matter_is_refused_until_it_is_ignored(read, record, column, kind):
    with pytest.raises(InputError, match=r"(line|row) 1: .*column '.*'.* set data\.ignore_columns=\["):
        read(record, kind=kind)
    without = {name: value for name, value in record.items() if name != column}
    assert documents(read(record, kind=kind, ignore_columns=column)) == documents(read(without))


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_prompt_under_any_other_name_can_be_named(read, kind):
    record = {"Customer Question": "Where?", "Agent Reply": "Paris."}
    with pytest.raises(InputError, match="'Customer Question' may be the prompt that 'Agent Reply' answers"):
        read(record, kind=kind, column="Agent Reply")
    assert marked(read(record, kind=kind, column="Agent Reply", prompt_column="customer question")) == [PARIS]
    with pytest.raises(InputError, match="no column 'Frage'"):
        read(record, kind=kind, column="Agent Reply", prompt_column="Frage")
    pair = {"Frage": "Where?", "chosen": "Paris.", "rejected": "Rome."}
    assert marked(read(pair, kind=kind, prompt_column="Frage", purpose=PAIRS)) == [PARIS, ROME]


def test_a_prompt_in_another_models_template_is_refused(read):
    with pytest.raises(InputError, match="as if another model's chat template had rendered it"):
        read({"prompt": "<|begin_of_text|>Where?<|eot_id|>", "completion": "Paris."})


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_tables_columns_are_checked_though_its_first_row_is_left_out(read, kind):
    rows = ({"prompt": "Where?", "completion": answer, "span_mask": "[0, 1]"} for answer in ("", "Paris."))
    with pytest.raises(InputError, match="the column 'span_mask' may say what is trained"):
        read(*rows, kind=kind)


def test_a_text_that_is_named_stands_alone(read):
    record = {"text": "The ferry", "prompt": "Write.", "image_url": "a.png"}
    assert marked(read(record, column="text")) == ["The⟦ ferry</s>⟧"]


def test_a_blank_answer_is_not_replaced_by_another_column(read):
    blanks = (
        {"instruction": "Where?", "output": "", "text": "Where? "},
        {"prompt": "a", "completion": "", "answer": "b"},
    )
    assert marked(read(*blanks, {"instruction": "Where?", "output": "Paris.", "text": "Where? Paris."})) == [PARIS]


def test_a_table_of_several_forms_has_null_masks(read):
    records = [{"text": None, "input_ids": [5, 6], "completion_mask": [0, 1]}, {"text": "The ferry"}]
    assert len(documents(read(*records, kind="parquet"))) == 2


def test_an_answer_follows_the_conversation_that_waits_for_it(read):
    assert marked(read({"messages": [user("Where?")], "response": "Paris."})) == [PARIS]
    assert marked(read({"messages": [user("Where?")], "chosen": bot("Paris.")}, column="chosen")) == [PARIS]


@pytest.mark.parametrize("parse", ["auto", True])
def test_an_end_token_that_one_answer_has_changes_nothing(read, parse):
    pair = {"prompt": "Where?", "chosen": "Paris.</s>", "rejected": "Rome."}
    assert marked(read(pair, purpose=PAIRS, parse_special_tokens=parse)) == [PARIS, ROME]


def test_a_system_prompt_is_never_dropped_and_renders_nothing_twice(read):
    system = "<|open|>system\nBe brief.<|end|>\n"
    record = {"system": "Be brief.", "prompt": system + ASKED, "completion": "Paris."}
    assert marked(read(record)) == [system + PARIS.rstrip()]
    with pytest.raises(InputError, match="is rendered already, so it has no place for the record's system prompt"):
        read(record | {"prompt": ASKED})
    with pytest.raises(InputError, match="gets no chat template, so it has no place for the record's system prompt"):
        read(record | {"prompt": "Where?"}, apply_chat_template=False)
    with pytest.raises(InputError, match="custom_instructions may be a part of the prompt"):
        read(CHAT | {"chat_template_kwargs": {"custom_instructions": "Be brief.", "enable_thinking": True}})


def test_a_column_that_adds_nothing_is_only_named(read):
    data = read(CHAT | {"prompt": "where ?", "images": [], "source": "a blog"})
    assert (marked(data), data.training[0].notes()) == ([PARIS], ["columns not read: images, prompt, source"])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (bot([part("Um. ", train=False), part("Paris.")]), "only some parts of messages"),
        (bot([part("Paris."), {"type": "image", "text": ""}]), "has a part that is no text"),
        (bot([part("Paris.", image_url="a.png")]), "has 'image_url', but only text is trained"),
        (bot("Paris.", images=["a.png"]), "has 'images', but only text is trained"),
        (bot("Paris.", train_detail=[{"begin_offset": 0, "train": False}]), "may say what is trained"),
        ({"role": "tool", "content": [{"type": "image", "source": {}}]}, "has a part that is no text"),
    ],
)
def test_a_message_with_an_image_or_a_mask_is_refused(read, answer, message):
    with pytest.raises(InputError, match=message):
        read({"messages": [user(), answer, bot()]})


def test_a_message_whose_parts_are_all_marked_is_not_trained(read):
    found = read({"messages": [user(), bot([part("No", train=False)]), user(), bot([part("Yes", Train=True)])]})
    assert documents(found) == documents(read({"messages": [user(), bot("No", train=False), user(), bot("Yes")]}))


@pytest.mark.parametrize("style", ["headers", "null beside a call"])
def test_arguments_that_are_encoded_again_give_the_objects_target(read, style):
    once = json.dumps({"port": 80})
    calls = (calling(each) for each in ({"port": 80}, json.dumps(once), json.dumps(json.dumps(once))))
    first, *others = marked(read(*({"messages": [user(), call]} for call in calls), style=style))
    assert (once in first, others) == (True, [first] * 2)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("as_text", [json.dumps, repr, lambda messages: str(np.array(messages, object))])
def test_messages_that_are_saved_as_text(read, as_text, kind):
    question, paris, rome = user("Where?"), bot("Paris."), bot("Rome.")
    assert marked(read({"prompt": as_text([question]), "completion": as_text([paris])}, kind=kind)) == [PARIS]
    assert marked(read({"messages": as_text([question, paris])}, kind=kind)) == [PARIS]
    assert marked(read({"chat": as_text([question, paris])}, kind=kind, column="chat")) == [PARIS]
    pair = {"chosen": as_text([question, paris]), "rejected": as_text([question, rome])}
    assert marked(read(pair, kind=kind, purpose=PAIRS)) == [PARIS, ROME]


def test_messages_that_cannot_be_parsed_are_not_trained_as_text(read):
    with pytest.raises(InputError, match=r"prompt=.* must be a list; correct it"):
        read({"prompt": "[{'role': 'user', 'content': 'Whe", "completion": "Paris."})


@pytest.mark.parametrize("long_documents", ["auto", "split", "truncate"])
def test_an_objective_sees_whole_samples(read, long_documents):
    records = [{"input_ids": list(range(start, start + 5))} for start in (10, 20)]
    settings = {"seq_len": 8, "batch_size": 2, "packing": "concatenate", "long_documents": long_documents}
    batch = read(*records, purpose=Purpose(Objective(sum)), **settings).batches(0).read(1)
    assert np.unique(batch.samples[batch.targets >= 0], return_counts=True)[1].tolist() == [4, 4]
