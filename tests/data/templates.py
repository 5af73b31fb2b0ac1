"""Chat templates in each common style, written for these tests, and what transformers makes of them.

What the assistant writes stands between « and ». jaxcp gets a template without those marks.
"""

import itertools
import re

import tokenizers
import transformers

from tests.hf.helpers import TEXT

SPECIAL = ["<pad>", "</s>", "<s>", "<|open|>", "<|end|>", "<|wait|>", "<|user|>", "<|bot|>", "<|result|>", "<|done|>"]


def one_line(text):
    return re.sub(r"\n *", "", text).replace("¶", "{{ '\\n' }}")


STYLES = {
    # This follows Qwen2.5's. A call's arguments go through `tojson`.
    "headers": one_line("""
        {% if tools %}<|open|>tools¶{{ tools | tojson }}<|end|>¶{% endif %}
        {% for m in messages %}<|open|>{{ m.role }}¶
            {% if m.role != 'assistant' %}{{ m.content }}<|end|>
            {% else %}«{{ m.content or '' }}
                {% for call in m.tool_calls %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}
                </call>{% endfor %}<|end|>»
            {% endif %}¶
        {% endfor %}
        {% if add_generation_prompt %}<|open|>assistant¶{% endif %}"""),
    # This follows Llama 3.1's. Texts are trimmed, and a call ends with a token of its own.
    "two stop tokens": one_line("""
        {{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}¶¶
            {% if m.role == 'tool' %}{{ m.content | tojson }}<|end|>
            {% elif m.role != 'assistant' %}{{ m.content | trim }}<|end|>
            {% elif m.tool_calls %}«{{ m.content | trim }}{{ m.tool_calls | map(attribute='function') | list | tojson }}
                <|wait|>»
            {% else %}«{{ m.content | trim }}<|end|>»
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt %}<|open|>assistant¶¶{% endif %}"""),
    # This follows Mistral's. The assistant has no header, so an answer starts where another's turn ends.
    "brackets": one_line("""
        {{ bos_token }}{% for m in messages %}
            {% if m.role == 'tool' %}[R]{{ m.content }}[/R]
            {% elif m.role != 'assistant' %}[Q]{{ m.content }}[/Q]
            {% else %}«{{ m.content or '' }}
                {% for call in m.tool_calls %}[C]{{ call.function | tojson }}{% endfor %}{{ eos_token }}»
            {% endif %}
        {% endfor %}"""),
    # This follows DeepSeek's. A call needs a null content and text arguments, and no header follows a tool's result.
    "null beside a call": one_line("""
        {% set state = namespace(after_tool=false) %}{{ bos_token }}
        {% for m in messages %}
            {% if m.role == 'tool' %}<|result|>{{ m.content }}
            {% elif m.role != 'assistant' %}{% if state.after_tool %}<|done|>{% endif %}<|user|>{{ m.content }}
            {% elif m.content is none %}<|bot|>«
                {% for call in m.tool_calls %}{{ '<|wait|>' + call.function.name + ':' + call.function.arguments }}
                {% endfor %}{{ eos_token }}»
            {% else %}{{ '<|done|>' if state.after_tool else '<|bot|>' }}«{{ m.content + eos_token }}»
            {% endif %}
            {% set state.after_tool = m.role == 'tool' %}
        {% endfor %}
        {% if state.after_tool %}<|done|>{% elif add_generation_prompt %}<|bot|>{% endif %}"""),
    # This follows Qwen3's. Only the last answer keeps its reasoning, which may also stand in its content.
    "reasoning": one_line("""
        {% for m in messages %}<|open|>{{ m.role }}¶
            {% if m.role != 'assistant' %}{{ m.content }}<|end|>
            {% else %}«
                {% if loop.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}
                {{ (m.content or '').split('</think>')[-1] }}
                {% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>»
            {% endif %}¶
        {% endfor %}
        {% if add_generation_prompt %}<|open|>assistant¶
            {% if enable_thinking is false %}<think></think>{% endif %}
        {% endif %}"""),
    # This follows SmolLM2's and Gemma's. It leaves out tools, calls, reasoning and here also the system prompt.
    "text only": one_line("""
        {% for m in messages if m.role != 'system' %}<|open|>{{ m.role }}¶
            {% if m.role == 'assistant' %}«{{ m.content or '' }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}¶
        {% endfor %}
        {% if add_generation_prompt %}<|open|>assistant¶{% endif %}"""),
}


def user(text="Hello?"):
    return {"role": "user", "content": text}


def bot(text="Yes.", **more):
    return {"role": "assistant", "content": text} | more


def calling(arguments, name="search", content=None):
    return bot(content, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def result(text="42"):
    return {"role": "tool", "content": text}


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}{{ '' }}")


def untagged(template):
    return template.replace("«", "").replace("»", "{{ '' }}")


def chat_tokenizer(eos_token="</s>"):
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([TEXT], 300, special_tokens=SPECIAL, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), bos_token="<s>", eos_token=eos_token
    )


def sentencepiece_like():
    """Like Llama 2's, this tokenizer puts a space before the text, and then treats the text as one word."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    return core


def as_generated(oracle, template, messages, **options):
    """Returns the tokens of the last message's generation prompt, and the text that is marked as its answer."""
    template = template.replace("m.content is none", "m.content is undefined")  # transformers deletes a null content
    prompt = oracle.apply_chat_template(
        messages[:-1], chat_template=untagged(template), add_generation_prompt=True, **options
    )
    whole = oracle.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    return prompt["input_ids"], re.split("[«»]", whole)[-2]


def answers_in_transformers(oracle, template, messages, **options):
    """Returns the tokens, and for each of the assistant's messages the indices of the tokens that it wrote."""
    template = template.replace("m.content is none", "m.content is undefined")  # transformers deletes a null content
    marked = oracle.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    ids = oracle.apply_chat_template(messages, chat_template=untagged(template), **options)["input_ids"]
    parts = re.split("[«»]", marked)
    edges = list(itertools.accumulate(map(len, parts)))
    offsets = oracle("".join(parts), add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    spans = zip(edges[:-1:2], edges[1::2], strict=True)
    return ids, [{n for n, (a, b) in enumerate(offsets) if a < end and b > start} for start, end in spans]
