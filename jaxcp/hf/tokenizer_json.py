"""A `tokenizer.json` with the changes that transformers 5 makes to it on loading.

A model should be trained and scored on the tokens that it will be served.
"""

import json
from typing import Any

_ADDED_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def as_transformers_reads(text: str, settings: dict[str, Any]) -> str:
    """`settings` are those of `tokenizer_config.json`. A broken file is left for the library to name."""
    try:
        content = json.loads(text)
        changes = _pipeline(content, settings) | _added_tokens(content, settings)
    except (ValueError, KeyError, TypeError, AttributeError):
        return text
    return json.dumps(content | changes, ensure_ascii=False) if changes else text


def _pipeline(content: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    match str(settings.get("tokenizer_class")).removesuffix("Fast"), content:
        # SmolLM2's. Without the step, the last of the spaces before a number is a token of its own.
        case "GPT2Tokenizer", {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"} as last]}}:
            return {"pre_tokenizer": last}
        # Llama 2's, which as written puts a space after every special token.
        case "LlamaTokenizer", {"normalizer": {"normalizers": [{"type": "Prepend"}, {"type": "Replace"}]}}:
            scheme = (
                "never"
                if settings.get("add_prefix_space") is False
                else "always"
                if settings.get("legacy")
                else "first"
            )
            metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return {"normalizer": None, "pre_tokenizer": metaspace}
    return {}


def _added_tokens(content: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    known = {token["content"] for token in content["added_tokens"]}
    listed = sorted((int(number), token) for number, token in settings.get("added_tokens_decoder", {}).items())
    new = [_ADDED_TOKEN | token | {"id": number} for number, token in listed if token["content"] not in known]
    return {"added_tokens": content["added_tokens"] + new} if new else {}
