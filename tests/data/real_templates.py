"""The chat templates that the TRL package ships, and what transformers shows a model under them at inference."""

import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

from tests.hf.helpers import TEXT

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]{1,40}>|<\w+\|>|</?(?:start_of|end_of|SPECIAL_|extra_id)\w+>|\[/?[A-Z_]{4,}\]|</s>"
)
_ORDINARY_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

WEATHER = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": WEATHER}}]


def tokenizer_for(template):
    """Returns a tokenizer with the template's special tokens, which merges line breaks as real ones do."""
    special = sorted({"<s>", "</s>", *_TOKEN.findall(template)})
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = tokenizers.Regex(r" ?\w+| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    bytes_alone = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Split(words, "isolated"), bytes_alone]
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=bytes_alone.alphabet(), show_progress=False
    )
    core.train_from_iterator([TEXT, "a\n\nb Answer Reason >\n" * 50], trainer)
    core.add_tokens(_ORDINARY_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def conversations(reasons, uses_tools):
    """Each answer holds its own number, by which it is found again."""

    def user(text):
        return {"role": "user", "content": text}

    def answer(number, **fields):
        reasoning = dict.fromkeys(("reasoning_content", "thinking"), f"Reason {number}.") if reasons else {}
        return {"role": "assistant", **(fields or {"content": f"Answer #{number}#."}), **reasoning}

    def use(number):
        function = {"name": "weather", "arguments": {"city": f"City #{number}#"}}
        call = {"id": f"call0000{number}", "type": "function", "function": function}
        result = {"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": "Rain."}
        return answer(number, content="", tool_calls=[call]), result

    if uses_tools:
        return [
            [user("One?"), *use(1), *use(2), answer(3), user("Two?"), *use(4), answer(5)],
            [user("One?"), use(1)[0]],
        ]
    turns = [message for number in range(1, 5) for message in (user(f"Question {number}?"), answer(number))]
    return [turns[:2], [{"role": "system", "content": "Be brief."}, *turns]]
