"""Whatever a conversation says, its answers are the targets, and what is not trained is counted."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jaxcp._errors import InputError
from jaxcp.hf.tokenizer import open_tokenizer
from tests.data.helpers import dataset, documents, trained_answers, write_lines
from tests.data.templates import (
    SPECIAL,
    STYLES,
    answers_in_transformers,
    as_generated,
    bot,
    calling,
    chat_tokenizer,
    one_line,
    result,
    tagged,
    untagged,
    user,
)

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def oracle():
    return chat_tokenizer()


@pytest.fixture(scope="module")
def read(oracle, tmp_path_factory):
    """Prepares records under a template. A list stands for a record with those messages."""
    oracle.save_pretrained(folder := tmp_path_factory.mktemp("chat"))

    def read(template, *records, **options):
        (folder / "own.jinja").write_text(untagged(STYLES.get(template, template)))
        tokenizer = open_tokenizer(str(folder))
        tokenizer.use_chat_template(str(folder / "own.jinja"))
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        path = options.pop("path", None) or write_lines(folder / "chat.jsonl", *records)
        return dataset(path, tokenizer, **options)

    return read


def trained(data):
    """Returns the text of each span of targets, for each document."""

    def target_spans(ids, is_target):
        edges = np.flatnonzero(np.diff([False, *is_target, False])).reshape(-1, 2)
        return [data.tokenizer.decode(np.array(ids[start:end])) for start, end in edges]

    return [target_spans(*document) for document in documents(data)]


def notes(data):
    return {kind: count for kind, (count, _) in data.training[0].cache.summary["notes"].items()}


PHRASES = [
    "Yes.",
    "search",
    "assistant\n",
    " ",
    "\n\n",
    "日本語",
    "𠀀𠀁",
    'a "b" \\',
    "[/Q]",
    "[/R]",
    "</call>",
    "<think>",
]
TEXTS = st.lists(st.sampled_from([*PHRASES, *SPECIAL]), min_size=1, max_size=4).map("".join).filter(str.strip)
ARGUMENTS = st.dictionaries(TEXTS, TEXTS | st.integers(0, 99) | st.lists(TEXTS, max_size=2), max_size=2)
ANSWERS = st.builds(bot, TEXTS) | st.builds(bot, TEXTS, reasoning_content=TEXTS)
USES = st.lists(st.tuples(st.builds(calling, ARGUMENTS), st.builds(result, TEXTS)), max_size=2)
EXCHANGES = st.builds(lambda question, uses, answer: [user(question), *sum(uses, ()), answer], TEXTS, USES, ANSWERS)
SYSTEMS = st.lists(st.fixed_dictionaries({"role": st.just("system"), "content": TEXTS}), max_size=1)
CONVERSATIONS = st.builds(lambda *parts: sum(parts[1], parts[0]), SYSTEMS, st.lists(EXCHANGES, min_size=1, max_size=3))


def with_arguments_as_text(message):
    if "tool_calls" not in message:
        return message
    return calling(json.dumps(message["tool_calls"][0]["function"]["arguments"], ensure_ascii=False))


def as_the_template_wants(style, message):
    return with_arguments_as_text(message) if style == "null beside a call" else message


@pytest.mark.parametrize("ours", [untagged, tagged])
@pytest.mark.parametrize("style", STYLES)
@settings(derandomize=True, database=None, deadline=None, max_examples=8, phases=[Phase.generate])
@given(st.lists(CONVERSATIONS, min_size=5, max_size=5), st.booleans())
def test_each_answer_is_wholly_trained_or_counted(oracle, read, style, ours, conversations, is_a_log):
    saved = [list(map(with_arguments_as_text, each)) if is_a_log else each for each in conversations]
    data = read(ours(STYLES[style]), *({"messages": each, "tools": TOOLS} for each in saved))

    expected, with_a_lost_answer = [], 0
    for messages in conversations:
        wanted = [as_the_template_wants(style, message) for message in messages]
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        shown = [index for index in answers if style != "text only" or "tool_calls" not in messages[index]]
        expected += [as_generated(oracle, STYLES[style], wanted[: index + 1], tools=TOOLS) for index in shown]
        with_a_lost_answer += shown != answers
    found = [(context, oracle.decode(ids)) for each in documents(data) for context, ids in trained_answers(*each)]
    assert sorted(found) == sorted(expected)
    assert notes(data).get("lost_answer", 0) == with_a_lost_answer


def test_a_stop_token_after_the_generation_block_is_trained(read):
    template = STYLES["text only"].replace("<|end|>»", "»<|end|>")
    assert trained(read(tagged(template), [user(), bot()])) == [["Yes.<|end|>"]]


def test_where_the_next_header_ends_a_turn_it_is_trained_after_every_answer(read):
    template = one_line("""{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}¶
        {{ m.content }}{% endfor %}{% if add_generation_prompt %}<|bot|>¶{% endif %}""")
    data = read(template, [user(), bot("One."), user(), bot("Two.")])
    assert trained(data) == [["One.<|user|>", "Two.<|user|>"]]
    assert notes(data) == {}
    assert data.stop_tokens == [SPECIAL.index("<|user|>")]


@pytest.mark.parametrize("ours", [untagged, tagged])
def test_an_answer_that_is_marked_as_bad_is_not_trained(read, ours):
    def messages(**mark):
        return [user(), bot("Bad.", **mark), user(), bot("Good.")]

    marks = [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"train": False}, {"masked": True}, {"loss": "false"}]
    records = [messages(**mark) for mark in marks]
    records += [{"messages": messages(), "loss_mask": mask} for mask in ([0, 0, 0, 1], [False, True])]
    data = read(ours(STYLES["headers"]), *records)
    assert trained(data) == [["Good.<|end|>"]] * len(records)
    assert notes(data) == {"marked_answer": len(records)}


def test_ktos_bad_examples_are_left_out(read):
    pairs = [{"prompt": "Q", "completion": text, "label": text == "Good."} for text in ("Good.", "Bad.")]
    data = read("headers", *pairs, {"messages": [user(), bot("Bad.")], "label": False})
    assert (trained(data), notes(data)) == ([["Good.<|end|>"]], {"marked_record": 2})


def test_an_unknown_key_of_a_message_is_named(read):
    assert "keys of messages not read: is_bad" in read("headers", [user(), bot(is_bad=True)]).training[0].notes()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([user(), bot(weight=0.5)], r"messages\[1\] has weight=0.5; use 0 or 1"),
        ({"messages": [user(), bot()], "loss_mask": [0, 1, 1]}, "for each of the 2 messages, or for each of the 1"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(read, record, message):
    with pytest.raises(InputError, match=message):
        read("headers", record)


@pytest.mark.parametrize("packing", ["best_fit", "concatenate"])
def test_no_answer_is_trained_without_its_prompt(read, packing):
    long = [user("The password is 7431."), bot("Noted."), user("So " * 20 + "what is the password?"), bot("7431")]
    data = read("headers", [user(), bot()], long, [user(), bot()], seq_len=64, packing=packing)
    rows = data.training[0].rows
    targets = np.concatenate([rows[row].targets for row in range(len(rows))])
    assert sorted(data.tokenizer.decode(targets[targets >= 0]).split("<|end|>")) == ["", "Noted.", "Yes.", "Yes."]
    assert not rows.pieces.offset.any()
    lost = len(documents(data)[1][0]) - 64
    assert f"no answer is trained without its prompt, which loses {lost} tokens" in data.training[0].notes()[0]
    asked = read("headers", long, seq_len=64, long_documents="split")
    assert "1 split between rows, so an answer may be trained without its prompt" in "".join(asked.training[0].notes())


def test_a_call_that_the_template_drops_trains_no_empty_answer(read):
    messages = [user("Please search for whales"), calling({"for": "whales"}, content=""), result(), bot()]
    data = read("text only", messages)
    assert (trained(data), notes(data)["lost_answer"]) == ([["Yes.<|end|>"]], 1)
    with pytest.raises(InputError, match=r"(?s)has no targets.*leaves out its text or its tool call"):
        read("text only", messages[:2])


def test_dropped_text_is_counted_whatever_it_says(read):
    reasoned = [user(), bot("The answer is 4.", reasoning_content="The answer is")]
    in_chinese = [{"role": "system", "content": "你是一个助手"}, user("你是一个助手吗"), bot()]
    assert notes(read("text only", reasoned, in_chinese, [user(), bot()])) == {"cut_by_template": 2}


def test_arguments_in_a_string_give_the_target_that_the_object_gives(read):
    data = read("headers", *([user(), calling(each)] for each in ({"port": 80}, '{"port":80}')))
    assert trained(data) == [['<call>search {"port": 80}</call><|end|>']] * 2


@pytest.mark.parametrize("style", ["headers", "null beside a call"])
def test_blank_arguments_are_an_empty_object_and_broken_ones_are_not_trained(read, style):
    assert documents(read(style, [user(), calling("")])) == documents(read(style, [user(), calling({})]))
    data = read(style, [user(), calling('{"port": '), result(), bot()])
    assert (trained(data)[0][0][:4], notes(data)) == ("Yes.", {"broken_arguments": 1})


def test_tools_in_strings_and_a_result_that_is_data_get_transformers_tokens(oracle, read):
    messages = [user(), calling({}), result([{"id": 7, "text": "<|end|>"}]), calling({}), result({"n": 2}), bot()]
    data = read("two stop tokens", messages), read("headers", {"messages": messages, "tools": [json.dumps(TOOLS[0])]})
    for ours, style, tools in zip(data, ("two stop tokens", "headers"), (None, TOOLS), strict=True):
        (ids, is_target), expected = (
            documents(ours)[0],
            answers_in_transformers(oracle, STYLES[style], messages, tools=tools),
        )
        assert (ids, set(np.flatnonzero(is_target))) == (expected[0], set().union(*expected[1]))


def test_a_token_between_two_calls_is_no_stop(read):
    template = one_line("""{% for m in messages %}{% if m.role != 'assistant' %}<|user|>{{ m.content }}
        {% elif m.tool_calls %}<|bot|>{% for call in m.tool_calls %}{{ call.function | tojson }}<|done|>{% endfor %}
            {% if m.tool_calls[1:] %}</s>{% endif %}
        {% else %}<|bot|>{{ m.content }}</s>{% endif %}{% endfor %}""")
    one, call = calling({}), '{"name": "search", "arguments": {}}<|done|>'
    data = read(template, [user(), one | {"tool_calls": one["tool_calls"] * 2}], [user(), one])
    assert (trained(data), notes(data)) == ([[f"{call}{call}</s>"], [f"{call}</s>"]], {})
    assert data.stop_tokens == [SPECIAL.index("</s>")]


def test_an_answer_of_reasoning_alone_is_trained_to_its_end(read):
    template = one_line("""{% for m in messages %}{% if m.role != 'assistant' %}<|user|>{{ m.content }}<|end|>
        {% else %}<|bot|>{% if m.thinking %}thought:{{ m.thinking }}<|end|><|bot|>{% endif %}said:{{ m.content }}
            {{ '<|done|>' if loop.last else '<|end|>' }}{% endif %}{% endfor %}""")
    data = read(template, [user(), bot("", thinking="Hm.")])
    assert trained(data) == [["thought:Hm.<|end|><|bot|>said:<|done|>"]]
    assert data.stop_tokens == [SPECIAL.index("<|done|>")]


def test_a_template_may_compare_messages_and_look_names_up(read):
    template = one_line("""{% set questions = messages | selectattr('role', 'eq', 'user') | list %}
        {% for m in messages %}{% if m == questions[-1] %}[tools]{% endif %}<|open|>{{ m.role }}¶{{ m.content or '' }}
            {% for call in m.tool_calls %}{% if call.function.name in builtin %}<|wait|>{% endif %}
            {{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}""")
    messages = [user("yes"), bot(), user("yes"), calling({"for": "whales"})]
    data = read(template, messages, chat_template_kwargs={"builtin": ["search"]})
    assert trained(data) == [["Yes.<|end|>", '<|wait|>{"name": "search", "arguments": {"for": "whales"}}<|end|>']]


def test_generation_blocks_are_matched_to_answers_by_their_place(read):
    template = STYLES["text only"].replace("«{{ m.content or '' }}<|end|>»", "«{{ m.content }}»«<|end|>»")
    assert trained(read(tagged(template), [user(), bot("Bad.", weight=0), user(), bot()])) == [["Yes.<|end|>"]]


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("brackets", '[C]{"name": "search", "arguments": {"n": 1}}</s>'),
        ("null beside a call", '<|wait|>search:{"n": 1}</s>'),
    ],
)
def test_calls_and_the_answers_after_results_are_trained_in_each_spelling(read, style, call):
    turns = [("human", "Hello?"), ("function_call", '{"name": "search", "arguments": {"n": 1}}')]
    turns += [("observation", "42"), ("gpt", "Yes.")]
    records = [[user(), calling({"n": 1}, content=content), result(), bot()] for content in (None, "")]
    data = read(style, *records, {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]})
    assert trained(data) == [[call, "Yes.</s>"]] * 3
    assert documents(data) == documents(data)[:1] * 3


def test_a_quoted_end_marker_does_not_end_the_turn(read):
    data = read("reasoning", [user(), calling({"a": "<|end|> b"}), result(), bot(reasoning_content="Is <|end|> it?")])
    call = '<call>{"name": "search", "arguments": {"a": "<|end|> b"}}</call><|end|>'
    assert trained(data) == [[f"<think></think>{call}"], ["<think>Is <|end|> it?</think>Yes.<|end|>"]]


def test_tool_conversations_through_datasets_parquet_have_the_tokens_of_the_json_lines(read, tmp_path):
    import datasets

    conversations = [[user(), calling(arguments), result(), bot()] for arguments in ({"a": 1}, {"b": ["x"], "a": "y"})]
    lines = write_lines(tmp_path / "a.jsonl", *({"messages": each, "tools": TOOLS} for each in conversations))
    datasets.Dataset.from_json(str(lines), cache_dir=str(tmp_path)).to_parquet(tmp_path / "a.parquet")
    assert "json" in str(pq.read_schema(tmp_path / "a.parquet").types)
    assert documents(read("headers", path=tmp_path / "a.parquet")) == documents(read("headers", path=lines))


def test_a_templates_variables_are_honoured_or_refused(oracle, read):
    messages = [user(), bot()]
    assert trained(read("reasoning", messages)) == [["<think></think>Yes.<|end|>"]]
    # The generation prompt then holds the empty reasoning, so the model does not write it.
    assert trained(read("reasoning", messages, chat_template_kwargs={"enable_thinking": False})) == [["Yes.<|end|>"]]

    template = "{{ persona }}" + STYLES["headers"]
    expected, _ = answers_in_transformers(oracle, template, messages, persona="A guide.")
    assert documents(read(template, messages, chat_template_kwargs={"persona": "A guide."}))[0][0] == expected
    with pytest.raises(InputError, match=r"chat_template_kwargs\.person is not a variable .* one of persona, tools"):
        read(template, messages, chat_template_kwargs={"person": "A guide."})
