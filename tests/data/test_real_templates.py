"""Under real models' templates, each answer follows transformers' generation prompt, and ends with a stop token."""

import itertools
import json
import re

import pytest

from jaxcp._errors import InputError
from jaxcp.hf.tokenizer import open_tokenizer
from tests.data.helpers import dataset, documents, trained_answers, write_lines
from tests.data.real_templates import FOLDER, NAMES, TOOLS, conversations, tokenizer_for
from tests.grids import grid

QUICK = ["qwen3", "gptoss", "gemma4"]
IN_CI = [
    "llama3_1",
    "qwen2_5",
    "qwen3_5_think",
    "qwen3_6_training",
    "glm4_7",
    "mistral_nemo",
    "smollm3",
    "phi3",
    "inkling",
]
# These print only lists of parts, as for images, so a text would be lost.
NEED_PARTS = [name for name in NAMES if re.fullmatch(r"(idefics[23]|llava_next|smolvlm)(_training)?", name)]
# These print a call only beside a null content, which transformers deletes, and they garble a second call.
GARBLE_CALLS = ("deepseek_r1_distill", "deepseekv3_v3")


@pytest.mark.parametrize("name", grid([name for name in NAMES if name not in NEED_PARTS], quick=QUICK, in_ci=IN_CI))
def test_each_answer_follows_its_generation_prompt(tmp_path, name):
    template = (FOLDER / f"{name}.jinja").read_text()
    oracle = tokenizer_for(template)
    oracle.save_pretrained(tmp_path)
    tokenizer = open_tokenizer(str(tmp_path))
    can_switch = re.search(r"{%[^}]*enable_thinking", template)
    checked = 0
    for variables in [{}, {"enable_thinking": False}, {"enable_thinking": True}] if can_switch else [{}]:
        cases = []
        for reasons, tools in itertools.product(
            (False, True), (None,) if name.startswith(GARBLE_CALLS) else (None, TOOLS)
        ):
            cases += [(messages, tools) for messages in conversations(reasons, tools) if takes(oracle, messages, tools)]
        path = write_lines(tmp_path / "a.jsonl", *({"messages": messages, "tools": tools} for messages, tools in cases))
        data = dataset(path, tokenizer, chat_template_kwargs=variables, seq_len=10**5)
        lines = data.training[0].cache.corpus.documents["line"]
        for line, (messages, tools) in enumerate(cases, 1):
            trained = []
            for document in itertools.compress(documents(data), lines == line):
                for context, ids in trained_answers(*document):
                    text = oracle.decode(ids)
                    (number,) = set(re.findall(r"#\d#", text))
                    trained.append(next(at for at, message in enumerate(messages) if number in json.dumps(message)))
                    prompt = oracle.apply_chat_template(
                        messages[: trained[-1]], tools, add_generation_prompt=True, **variables
                    )
                    assert context == prompt["input_ids"]
                    stop = next(at for at, token in enumerate(ids) if token in data.stop_tokens)
                    assert not oracle.decode(ids[stop + 1 :]).strip()
                    around = oracle.decode(context[-8:]) + text
                    assert around.count("<think>") <= around.count("</think>")
            answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            plain = [at for at in answers if messages[at]["content"]]
            assert sorted(trained) in (answers, plain)  # some templates have no way to print a call
            checked += len(trained)
    assert checked >= 2


@pytest.mark.parametrize("name", NEED_PARTS)
def test_a_template_that_would_lose_every_text_is_refused(tmp_path, name):
    tokenizer_for((FOLDER / f"{name}.jinja").read_text()).save_pretrained(tmp_path)
    path = write_lines(tmp_path / "a.jsonl", {"messages": conversations(reasons=False, uses_tools=False)[0]})
    with pytest.raises(InputError, match=r"the chat template (leaves out its text|does not set|refuses it)"):
        dataset(path, open_tokenizer(str(tmp_path)))


def takes(oracle, messages, tools):
    try:
        return bool(oracle.apply_chat_template(messages, tools, tokenize=False))
    except Exception:  # a template may refuse a role in any way
        return False
