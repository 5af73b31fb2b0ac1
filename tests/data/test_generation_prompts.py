"""Compares the ids of a record's prompt, and the text of an answer, with those of transformers."""

import pytest
import tokenizers
import transformers

from jaxcp.data.config import Reading
from jaxcp.data.fields import RecordError
from jaxcp.data.generation_prompts import PromptReader
from jaxcp.hf.tokenizer import Bytes, open_tokenizer
from tests.data.templates import STYLES, bot, calling, chat_tokenizer, result, tagged, untagged, user

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The tokenizer starts a plain text with BOS and ends it with EOS, and neither may come from it in a chat."""
    folder = tmp_path_factory.mktemp("tokenizer")
    oracle = chat_tokenizer()
    framing = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 1)])
    oracle.backend_tokenizer.post_processor = framing
    oracle.save_pretrained(folder)
    return oracle, str(folder)


def reader_of(saved, style="two stop tokens", system=None, variables=None, **reading):
    tokenizer = open_tokenizer(saved[1])
    tokenizer.chat_templates = {"default": tagged(STYLES[style])} if style else {}
    return PromptReader(tokenizer, Reading(**reading), variables or {}, system)


def in_transformers(saved, messages, style="two stop tokens", **options):
    options |= {"chat_template": untagged(STYLES[style]), "add_generation_prompt": True, "return_dict": False}
    return saved[0].apply_chat_template(messages, **options)


@pytest.mark.parametrize("style", STYLES)
def test_each_form_of_a_prompt_gets_the_ids_of_transformers(saved, style):
    turns = [user("1 and 1?"), bot("2"), user("And 2 ü?")]
    shared = [{"from": "human", "value": "1 and 1?"}, {"from": "gpt", "value": "2"}]
    for record, messages in [
        ("Why?", [user("Why?")]),
        ({"Prompt": "Why?", "answer": "Because."}, [user("Why?")]),
        ({"question": "Why?", "system": "Be brief."}, [SYSTEM, user("Why?")]),
        ({"instruction": "Add.", "input": "1 2"}, [user("Add.\n\n1 2")]),
        ({"messages": turns, "prompt": "1 and 1?"}, turns),
        ({"prompt": turns}, turns),
        ({"prompt": "And 2 ü?", "history": [["1 and 1?", "2"]]}, turns),
        ({"conversations": [*shared, {"from": "human", "value": "And 2 ü?"}]}, turns),
    ]:
        prompt = reader_of(saved, style).read(record)
        assert prompt.ids == in_transformers(saved, messages, style)
        assert prompt.passed_over == []


def test_tools_calls_and_variables_reach_the_template(saved):
    record = {"messages": [user(), calling('{"q": 1}'), result()], "tools": TOOLS}
    expected = in_transformers(saved, [user(), calling({"q": 1}), result()], "headers", tools=TOOLS)
    assert reader_of(saved, "headers").read(record).ids == expected

    off = {"enable_thinking": False}
    expected = in_transformers(saved, [user()], "reasoning", **off)
    assert expected != in_transformers(saved, [user()], "reasoning")
    assert reader_of(saved, "reasoning", variables=off).read("Hello?").ids == expected
    assert reader_of(saved, "reasoning").read({"prompt": "Hello?", "chat_template_kwargs": off}).ids == expected


def test_a_system_prompt_serves_the_records_that_have_none(saved):
    expected = in_transformers(saved, [SYSTEM, user()])
    assert reader_of(saved, system="Be brief.").read("Hello?").ids == expected
    assert reader_of(saved, system="Other.").read({"messages": [SYSTEM, user()]}).ids == expected


def test_a_text_outside_the_template_gets_one_bos_and_no_eos(saved):
    expected = saved[0]("1 and 1 make").input_ids[:-1]
    assert reader_of(saved, None).read("1 and 1 make").ids == expected
    assert reader_of(saved, apply_chat_template=False).read("1 and 1 make").ids == expected
    assert reader_of(saved, None, parse_special_tokens=True).read("<s>1 and 1 make").ids == expected


def test_a_rendered_prompt_and_ready_ids_are_left_as_they_are(saved):
    ids = in_transformers(saved, [user()])
    for record in (saved[0].decode(ids), saved[0].decode(ids[1:]), {"prompt_ids": ids, "prompt": "Other."}):
        assert reader_of(saved).read(record).ids == ids


def test_a_column_that_may_belong_to_the_prompt_is_named(saved):
    record = {"prompt": "Say why.", "question": "why", "choices": ["a", "b"], "image": "a.png", "level": 3}
    assert reader_of(saved).read(record).passed_over == ["choices", "image"]
    assert reader_of(saved, ignore_columns=["image"]).read(record).passed_over == ["choices"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [user(), bot()]}, "messages ends with the assistant's answer"),
        ({"prompt": [user(), bot()]}, "prompt ends with the assistant's answer"),
        ({"messages": []}, "is empty"),
        ({"prompt": " "}, "is empty"),
        ({"prompt_ids": [1, -1]}, "outside any vocabulary"),
        ({"text": "Why?"}, "no column prompt, messages or prompt_ids, but it has 'text'"),
        ({"prompt": "Why?", "tools": TOOLS}, "does not show the model its tools"),
        (3, "3 is no record"),
    ],
)
def test_a_bad_record_is_refused(saved, record, message):
    with pytest.raises(RecordError, match=message):
        reader_of(saved, "text only").read(record)


def test_an_answer_is_decoded_as_in_transformers_whatever_its_ids(saved):
    oracle, tokenizer = saved[0], open_tokenizer(saved[1])
    ids = [*oracle.encode("a <|end|>€", add_special_tokens=False)[:-1], 10**6]
    assert tokenizer.decode_answer(ids) == oracle.decode(ids, skip_special_tokens=True) == "a \ufffd"
    assert tokenizer.decode_answer(ids, special_tokens=True) == "a <|end|>\ufffd"
    assert Bytes().decode_answer([104, 300, 195]) == "h\ufffd"


def test_an_answer_keeps_the_space_that_joins_it_to_its_prompt(tmp_path):
    core = tokenizers.SentencePieceBPETokenizer()
    core.train_from_iterator(["one two"], show_progress=False)
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()))
    oracle.save_pretrained(tmp_path)
    one, two = oracle.encode("one"), oracle.encode("two")
    tokenizer = open_tokenizer(str(tmp_path))
    assert (tokenizer.decode_answer(two), tokenizer.decode_answer(two, after=one)) == ("two", " two")
