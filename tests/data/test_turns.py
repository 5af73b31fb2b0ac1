"""A conversation is split where its template rewrites earlier turns, and its turns share their prefix."""

import numpy as np
import pytest
import tokenizers

from jaxcp._errors import InputError
from jaxcp.data.batches import Purpose
from jaxcp.data.chat.template import Template
from jaxcp.data.sharing import Sharing
from jaxcp.hf.tokenizer import Bytes, open_tokenizer
from jaxcp.objectives import Objective
from jaxcp.objectives.dpo import dpo
from tests.data.helpers import dataset, documents, marked, trained_answers, write_lines
from tests.data.templates import (
    STYLES,
    bot,
    calling,
    chat_tokenizer,
    one_line,
    result,
    sentencepiece_like,
    untagged,
    user,
)

ASK, OPEN = "<|open|>user\nHello?<|end|>\n", "<|open|>assistant\n"
TWO_TURNS = [user(), bot("One.", reasoning_content="a"), user(), bot("Two.", reasoning_content="b")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    chat_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("turns"))

    def read(template, *records, **settings):
        tokenizer = open_tokenizer(str(folder))
        tokenizer.chat_templates = {"default": untagged(STYLES.get(template, template))}
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        return dataset(write_lines(folder / "chat.jsonl", *records), tokenizer, **settings)

    return read


def test_each_answer_follows_the_empty_reasoning_of_its_prompt(read):
    expected = [
        f"{ASK}{OPEN}<think></think>⟦One.<|end|>⟧\n",
        f"{ASK}{OPEN}One.<|end|>\n{ASK}{OPEN}<think></think>⟦Two.<|end|>⟧\n",
    ]
    data = read("reasoning", TWO_TURNS, chat_template_kwargs={"enable_thinking": False})
    assert marked(data) == expected
    assert any("without reasoning, which the generation prompt rules out" in note for note in data.training[0].notes())
    assert (
        marked(read("reasoning", {"messages": TWO_TURNS, "chat_template_kwargs": '{"enable_thinking": false}'}))
        == expected
    )


def test_reasoning_that_its_own_turn_trains_is_not_reported_as_lost(read):
    assert read("reasoning", TWO_TURNS).training[0].cache.summary["notes"].keys() == {"split_into_turns"}
    assert read("text only", TWO_TURNS).training[0].cache.summary["notes"].keys() == {"cut_by_template"}


def test_reasoning_that_only_the_prompt_opens_is_written_and_closed(read):
    template = STYLES["text only"].replace("assistant{{ '\\n' }}{% endif %}", "assistant{{ '\\n' }}<think>{% endif %}")
    assert marked(read(template, TWO_TURNS[:2], [user(), bot("One.")])) == [
        f"{ASK}{OPEN}<think>⟦a</think>One.<|end|>⟧",
        f"{ASK}{OPEN}<think>⟦</think>One.<|end|>⟧",
    ]


def test_an_answer_ends_with_the_token_that_it_has_as_the_last(read):
    template = STYLES["text only"].replace("<|end|>»", "{{ '<|done|>' if loop.last else '<|end|>' }}»")
    assert [text.split("⟦")[1] for text in marked(read(template, TWO_TURNS))] == ["One.<|done|>⟧\n", "Two.<|done|>⟧\n"]


def test_under_a_template_with_no_stop_token_each_answer_ends_with_eos(read):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert marked(read(template, TWO_TURNS)) == [
        "user:Hello?;assistant:⟦One.;</s>⟧",
        "user:Hello?;assistant:One.;user:Hello?;assistant:⟦Two.;</s>⟧",
    ]


def test_a_prompt_keeps_its_tokens_where_it_would_merge_with_the_answer(tmp_path):
    core = sentencepiece_like()
    core.train_from_iterator(
        ["user:", "Hello?", "assistant:", "One.", "\n"], tokenizers.trainers.BpeTrainer(special_tokens=["</s>"])
    )
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    tokenizer = open_tokenizer(str(tmp_path))
    tokenizer.chat_templates = {
        "default": one_line("""{% for m in messages %}{{ m.role }}: {{ m.content }}
            {{ eos_token if m.role != 'user' else ' ' }}{% endfor %}{{ 'assistant: ' * add_generation_prompt }}""")
    }
    (document,) = documents(dataset(write_lines(tmp_path / "a.jsonl", {"messages": TWO_TURNS[:2]}), tokenizer))
    ((context, answer),) = trained_answers(*document)
    prompt = "user: Hello? assistant: "
    assert context == core.encode(prompt).ids != core.encode(prompt + "One.").ids[: len(context)]
    assert "".join(map(core.id_to_token, answer)) == "One.</s>"
    few, many = (write_lines(tmp_path / f"{n}.jsonl", {"messages": TWO_TURNS[:2] * n}) for n in (3, 70))
    assert [trained_answers(*each)[-1][0] for each in documents(dataset(few, tokenizer))] == [
        tokenizer.encode([f"{prompt}One.</s>" * n + prompt], parse=True)[0].tolist() for n in range(3)
    ]
    (document,) = documents(dataset(many, tokenizer))
    assert [ids for _, ids in trained_answers(*document)] == [answer] * 70


def test_only_the_turns_of_one_conversation_share_unless_more_is_asked_for(read):
    def saved(*records, **settings):
        data = read("reasoning", *records, purpose=Purpose(sharing=Sharing()), **settings)
        return data.purpose.sharing and data.training[0].rows.shared.tolist()

    prompt = len(trained_answers(*documents(read("reasoning", TWO_TURNS))[0])[0][0])
    assert saved(TWO_TURNS, TWO_TURNS) == [0, prompt - 1] * 2
    assert saved(TWO_TURNS[:2], TWO_TURNS[:2]) is None
    assert max(saved(TWO_TURNS[:2], TWO_TURNS[:2], share_prefixes=True)) > prompt
    longest = max(len(ids) for ids, _ in documents(read("reasoning", TWO_TURNS)))
    assert saved(TWO_TURNS, seq_len=longest) == [0, 0]


@pytest.mark.parametrize("sharing", [None, Sharing(only_prompts=True)])
@pytest.mark.parametrize("share_prefixes", ["auto", True])
def test_an_objective_sees_the_turns_of_a_conversation_as_one_sample(read, sharing, share_prefixes):
    def samples(data):
        batch = data.batches(0).read(1)
        targets = {number: batch.targets[(batch.samples == number) & (batch.targets >= 0)] for number in range(4)}
        return [data.tokenizer.decode(ids).replace("<think></think>", "") for ids in targets.values() if ids.size]

    chosen = [calling({}), result(), bot("One.")]
    whole = '<call>{"name": "search", "arguments": {}}</call><|end|>One.<|end|>'
    settings = {"share_prefixes": share_prefixes, "seq_len": 512}
    pair = {"prompt": "Hello?", "chosen": chosen, "rejected": "No."}
    assert samples(read("reasoning", pair, purpose=Purpose(dpo(0.1), sharing), **settings)) == [whole, "No.<|end|>"]
    records = [user(), *chosen], [user(), bot("No.")]
    found = samples(read("reasoning", *records, purpose=Purpose(Objective(sum), sharing), **settings))
    assert sorted(found) == [whole, "No.<|end|>"]
    data = read("reasoning", *records, purpose=Purpose(Objective(sum), sharing), **settings | {"seq_len": 128})
    assert samples(data) == ["No.<|end|>"]
    assert "conversations: 1 left out for being longer than a row" in "\n".join(data.describe())


def test_turns_are_not_trained_where_one_could_read_another(read):
    with pytest.raises(InputError, match="one turn could read its answer from another"):
        read("reasoning", TWO_TURNS, document_mask=False)


@pytest.fixture
def rendered_messages(monkeypatch):
    counts, render = [], Template.render

    def counting(self, messages, *arguments, **options):
        counts.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", counting)
    return counts


@pytest.mark.parametrize("style", ["headers", "reasoning"])
def test_a_long_conversation_is_rendered_a_few_times_or_refused(tmp_path, rendered_messages, style):
    path = write_lines(tmp_path / "a.jsonl", {"messages": TWO_TURNS * 1000})
    tokenizer = Bytes(chat_templates={"default": untagged(STYLES[style])})
    if style == "headers":
        assert np.sum([len(trained_answers(*each)) for each in documents(dataset(path, tokenizer))]) == 2000
    else:
        with pytest.raises(InputError, match="each of its 2,000 answers is stored with all that comes before it"):
            dataset(path, tokenizer)
    assert sum(rendered_messages) < 10 * 4000
