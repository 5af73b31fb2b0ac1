"""Texts and conversations get the tokens that transformers gives them."""

import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from jaxcp._errors import InputError
from jaxcp.hf.tokenizer import Bytes, open_tokenizer, text_slices
from tests.data.helpers import dataset, documents, write_lines
from tests.data.templates import sentencepiece_like, tagged, untagged
from tests.hf.helpers import TEXT, tiny_tokenizer

# Between « and » is what the assistant writes. The oracle gets generation tags there, and jaxcp gets none.
TEMPLATES = {
    "headers": """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}
{% if m.role == 'assistant' %}<pad>assistant\n«{{ m.content | trim }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}</s>»{{ '\n' }}
{%- else %}<pad>{{ m.role }}\n{{ m.content | trim }}</s>{{ '\n' }}{% endif %}{% endfor %}""",  # noqa: E501
    "brackets": """{% for m in messages %}{% if m.role == 'assistant' %}«{{ m.content + eos_token }}»
{%- elif m.role == 'user' %}{{ bos_token }}[Q] {{ m.content }} [/Q] {% else %}({{ m.content }})
{%- endif %}{% endfor %}""",
    "plain headers": """{% for m in messages %}### {{ m.role }}: {% if m.role == 'assistant' %}«{{ m.content }}</s>»

{% else %}{{ m.content }}

{% endif %}{% endfor %}""",
}
SYSTEM, QUESTION, ANSWER = (
    {"role": role, "content": content}
    for role, content in [("system", "Be brief."), ("user", "1 and 1?\n\nÇa va?"), ("assistant", "They make 2. 日本")]
)
QUOTES = "<pad>assistant\n or [/Q] or <pad>assistant: or ### assistant: and </s> so on"
CONVERSATIONS = [
    [QUESTION, ANSWER],
    [SYSTEM, QUESTION, ANSWER | {"content": "<think>hm</think>2"}, QUESTION, ANSWER, QUESTION],
    [
        QUESTION | {"content": QUOTES},
        ANSWER | {"content": QUOTES},
        QUESTION | {"content": "a"},
        ANSWER | {"content": "a"},
    ],
]


@pytest.fixture(scope="module")
def oracle():
    return tiny_tokenizer()


@pytest.fixture
def with_template(oracle, tmp_path):
    def open_with(template):
        oracle.chat_template = template
        oracle.save_pretrained(tmp_path / "tokenizer")
        return open_tokenizer(str(tmp_path / "tokenizer"))

    return open_with


def in_transformers(oracle, template, messages, **options):
    result = oracle.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True, **options)
    return result["input_ids"], [bool(x) for x in result["assistant_masks"]]


@pytest.mark.parametrize("ours", [untagged, tagged])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_has_transformers_tokens_and_mask(oracle, with_template, tmp_path, name, ours):
    path = write_lines(tmp_path / "chat.jsonl", *({"messages": messages} for messages in CONVERSATIONS))
    expected = [in_transformers(oracle, tagged(TEMPLATES[name]), messages) for messages in CONVERSATIONS]
    assert documents(dataset(path, with_template(ours(TEMPLATES[name])))) == expected


def test_answers_that_follow_one_another_with_no_header(oracle, with_template, tmp_path):
    messages, template = [QUESTION, ANSWER, ANSWER], TEMPLATES["brackets"]
    data = dataset(write_lines(tmp_path / "chat.jsonl", {"messages": messages}), with_template(untagged(template)))
    assert documents(data) == [in_transformers(oracle, tagged(template), messages)]


def test_tools_and_their_calls(oracle, with_template, tmp_path):
    tools, call = [{"name": "añadir"}], {"role": "assistant", "content": None, "tool_calls": [{"name": "<add>"}]}
    messages = [QUESTION, call, {"role": "tool", "content": "2"}, ANSWER]
    path = write_lines(tmp_path / "chat.jsonl", {"messages": messages, "tools": json.dumps(tools)})
    expected = in_transformers(oracle, tagged(TEMPLATES["headers"]), messages, tools=tools)
    assert documents(dataset(path, with_template(untagged(TEMPLATES["headers"])))) == [expected]


def test_every_form_gives_the_same_conversation(oracle, with_template, tmp_path):
    system, question, answer = (message["content"] for message in (SYSTEM, QUESTION, ANSWER))
    shared = [
        {"from": "system", "value": system},
        {"from": "human", "value": question},
        {"from": "gpt", "value": answer},
    ]
    records = [
        {"conversations": shared},
        {"conversations": shared[1:], "system": system, "messages": None},
        {"messages": json.dumps([SYSTEM, QUESTION, ANSWER]), "prompt": question},
        {"messages": [SYSTEM, QUESTION, ANSWER | {"content": [{"type": "text", "text": answer}], "name": None}]},
        {"system": system, "instruction": "1 and 1?", "input": "Ça va?", "output": answer, "text": "left alone"},
        {"system": system, "instruction": question, "input": "", "output": answer},
        {"system": system, "prompt": question, "completion": answer},
        {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
    ]
    path = write_lines(tmp_path / "chat.jsonl", *records, {"prompt": question, "completion": answer})
    template = TEMPLATES["headers"]
    long, short = (in_transformers(oracle, tagged(template), [*start, QUESTION, ANSWER]) for start in ([SYSTEM], []))
    assert documents(dataset(path, with_template(untagged(template)))) == [long] * len(records) + [short]
    assert long[0].count(oracle.bos_token_id) == 1


def targets_as_text(data):
    return [data.tokenizer.decode(np.array(ids)[is_target]) for ids, is_target in documents(data)]


@pytest.mark.parametrize("ours", [untagged, tagged])
def test_answers_in_a_prompt_or_of_weight_zero_are_no_targets(with_template, tmp_path, ours):
    last = ANSWER | {"content": "last"}
    path = write_lines(
        tmp_path / "chat.jsonl",
        {"prompt": [QUESTION, ANSWER, QUESTION], "completion": [last]},
        {"messages": [QUESTION, ANSWER | {"weight": 0}, QUESTION, last]},
        {"instruction": "Q", "output": "last", "history": [["Q", "first"]]},
    )
    data = dataset(path, with_template(ours(TEMPLATES["headers"])))
    assert targets_as_text(data) == ["last</s>", "last</s>", "first</s>last</s>"]


def test_what_is_not_trained_of_a_conversation_is_counted(with_template, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "add_up"}], "content": "so"}
    conversations = [
        [QUESTION, ANSWER | {"content": " "}, QUESTION, ANSWER],
        [{"role": "ai", "content": "two"}, QUESTION, ANSWER],
        [QUESTION, call],
        [QUESTION, ANSWER | {"reasoning": "one and one"}],
    ]
    path = write_lines(tmp_path / "chat.jsonl", *({"chat": json.dumps(each)} for each in conversations))
    data = dataset(path, with_template(untagged(TEMPLATES["brackets"])), column="chat")
    assert targets_as_text(data)[0].count("</s>") == 1
    notes = {kind: (count, first[1]) for kind, (count, first) in data.training[0].cache.summary["notes"].items()}
    assert notes == {"blank_answer": (1, 1), "unusual_role": (1, 2), "cut_by_template": (2, 3)} | {
        "lost_answer": (1, 3),
        "no_targets": (1, 3),
    }


def test_a_tables_nulls_do_not_get_into_tool_calls(with_template, tmp_path):
    calls = [ANSWER | {"content": "", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "ab"]
    pq.write_table(pa.Table.from_pylist([{"messages": [QUESTION, call]} for call in calls]), tmp_path / "a.parquet")
    data = dataset(tmp_path / "a.parquet", with_template(untagged(TEMPLATES["headers"])))
    assert targets_as_text(data) == ['{"name": "f", "arguments": {"KEY": 1}}</s>'.replace("KEY", key) for key in "ab"]


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_spaces_and_tokens_that_only_the_settings_list(tmp_path, settings):
    core, text = sentencepiece_like(), "<s>1 and</s>1 and <end> 2"
    core.train_from_iterator(TEXT.split(), tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"]))
    core.save(str(tmp_path / "tokenizer.json"))
    listed = {0: "<unk>", 1: "<s>", 2: "</s>", core.get_vocab_size(): "<end>"}
    added = {"added_tokens_decoder": {n: {"content": token, "special": True} for n, token in listed.items()}}
    settings = settings | added | {"tokenizer_class": "LlamaTokenizer", "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, oracle = open_tokenizer(str(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode([text], False, parse=True)[0].tolist() == oracle(text, add_special_tokens=False).input_ids
    assert ours.end_of_text == oracle.eos_token_id


def test_a_conversation_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcp.data.encode.MAX_MARKED", 5)
    with pytest.raises(InputError, match="line 1: over 5 characters, the limit for a conversation"):
        dataset(write_lines(tmp_path / "a.jsonl", {"prompt": "one", "completion": "two"}))


def test_with_no_template_a_completion_follows_its_prompt(oracle, with_template, tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", {"prompt": "Ça et 1", "completion": " make é."})
    data = dataset(path, with_template(None))
    assert documents(data)[0][0] == [*oracle("Ça et 1 make é.").input_ids, oracle.eos_token_id]
    assert targets_as_text(data) == [" make é.</s>"]
    assert targets_as_text(dataset(path)) == [" make é."]


def test_bos_and_eos_come_once(oracle, with_template, tmp_path):
    path, tokenizer = write_lines(tmp_path / "a.jsonl", "1 and 1", "<s>1 and 1</s>"), with_template(None)
    expected = [*oracle("1 and 1").input_ids, oracle.eos_token_id]
    assert [ids for ids, _ in documents(dataset(path, tokenizer, parse_special_tokens=True))] == [expected] * 2
    spelled = documents(dataset(path, tokenizer, parse_special_tokens=False))[1][0]
    assert [spelled.count(token) for token in (oracle.bos_token_id, oracle.eos_token_id)] == [1, 1]
    assert tokenizer.decode(np.array(spelled)) == "<s><s>1 and 1</s></s>"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ raise_exception('no system turn') }}", None, r"line 1: the chat template refuses it \(no system turn\)"),
        ("{{ messages.append(1) }}", None, "refuses it .*unsafe"),
        ("\n{% if %}", None, "the chat template, line 2"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", None, "does not set the assistant's turns apart"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", None, "cannot be told from the rest"),
        (TEMPLATES["headers"], [SYSTEM, QUESTION], "has no targets"),
        (TEMPLATES["headers"], [{"from": "narrator", "value": "a"}], r"messages\[0\] is from 'narrator'; use one of"),
        (TEMPLATES["headers"], [QUESTION, ANSWER | {"role": "Assistant"}], "has role 'Assistant'.*write 'assistant'"),
        (TEMPLATES["headers"], [{"role": "user", "text": "a"}], "must have role and content, or from and value"),
        (TEMPLATES["headers"], ["a", "b"], r"messages\[0\]='a' must have role"),
        (TEMPLATES["headers"], [QUESTION | {"content": [{"type": "image"}]}], "has a part that is no text"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_conversation_that_cannot_be_used_is_named(with_template, tmp_path, template, messages, message):
    path = write_lines(tmp_path / "chat.jsonl", {"messages": messages or [QUESTION, ANSWER]})
    with pytest.raises(InputError, match=message):
        dataset(path, with_template(untagged(template)))


def test_a_given_template_is_saved_with_the_tokenizer(with_template, tmp_path):
    (tmp_path / "own.jinja").write_bytes("own é\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    for tokenizer in (Bytes(), with_template({"default": "theirs", "tool_use": "tools"})):
        tokenizer.use_chat_template(str(tmp_path / "own.jinja"))
        (folder := tmp_path / type(tokenizer).__name__).mkdir()
        tokenizer.save(folder, 64)
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved.apply_chat_template([SYSTEM], tools=[{}], tokenize=False) == "own é\nBe brief."
        assert open_tokenizer(str(folder)).behaviour == tokenizer.behaviour


def digits_in_threes():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}| ?[^\d\s]+|\s+(?!\S)"), "isolated")
    return core


@pytest.mark.parametrize("make", [sentencepiece_like, digits_in_threes])
def test_a_long_text_is_cut_without_a_change_to_its_tokens(tmp_path, monkeypatch, make):
    rng = random.Random(0)
    runs = [
        "a" * 3001,
        " " * 2000,
        "".join(rng.choices("123", k=3000)),
        "".join(rng.choices("日本語", k=3000)),
        "\n" * 999,
    ]
    text = "".join(part for run in runs for part in (TEXT, run))
    core = make()
    core.train_from_iterator(re.findall("(?s).{1,60}", text), tokenizers.trainers.BpeTrainer(vocab_size=300))
    core.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr("jaxcp.hf.tokenizer.SLICE_CHARACTERS", 700)
    assert open_tokenizer(str(tmp_path)).encode([text])[0].tolist() == core.encode(text).ids
    marked = text.replace("\n\n", "\n<|turn|>\n").replace("  ", " <|turn|> ", 400)
    core.add_special_tokens(["<|turn|>"])
    core.save(str(tmp_path / "tokenizer.json"))
    found = open_tokenizer(str(tmp_path)).encode_with_offsets([marked, "", text], parse=True)
    for (ids, offsets), whole in zip(found, core.encode_batch([marked, "", text]), strict=True):
        assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (whole.ids, whole.offsets)
    assert len(list(text_slices(text, lambda texts: [core.encode(each).ids for each in texts]))) > 25


@pytest.mark.slow
def test_smollm2s_own_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = write_lines(tmp_path / "chat.jsonl", *({"messages": messages} for messages in CONVERSATIONS))
    data, oracle = dataset(path, open_tokenizer(name)), transformers.AutoTokenizer.from_pretrained(name)
    assert [ids for ids, _ in documents(data)] == [
        oracle.apply_chat_template(each)["input_ids"] for each in CONVERSATIONS
    ]
    assert targets_as_text(data) == [
        "".join(m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant") for messages in CONVERSATIONS
    ]
