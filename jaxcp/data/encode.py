"""Turns documents into tokens.

`Drafter` decides whether the chat template applies, and runs it. `Encoder` then tokenises many drafts at once, and
marks the targets.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxcp.data.chat import ChatTemplate
from jaxcp.data.chat.markers import Markers
from jaxcp.data.chat.turns import Turns
from jaxcp.data.config import Reading
from jaxcp.data.corpus import TOKEN, ids_of
from jaxcp.data.documents import Completion, Continuation, Conversation, Document, Draft, Instruction, Span, TokenIds
from jaxcp.data.fields import Fields, RecordError
from jaxcp.hf.tokenizer import Tokenizer

MAX_MARKED = 2**24  # a draft with spans is tokenised in one call, which takes up to 200 bytes for each character
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_A_TEMPLATES_TAG = re.compile(r"\s*(?:<s>|<bos>)?\s*(<\|\w+\|>|<start_of_turn>|\[INST\])")
_EDGE = 256  # characters

# These say what was done with a record of texts, after the names of its columns.
IN_TEMPLATE = " in the chat template"
JOINED = " with no chat template"
RENDERED = " that is rendered already"


class Drafted(NamedTuple):
    """One sample, such as a text or a prompt with its answer. A conversation may need several drafts."""

    drafts: Sequence[Draft | TokenIds]
    treatment: str = ""
    remarks: Collection[str] = ()
    prompt: str | None = None  # where only the template could tell which part of a text that is


class SpecialTokens:
    """Finds a special token that a text starts or ends with. One in the middle is taken to be a mention."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spellings = list(tokenizer.spelled_out.values())
        self._firsts = {each[0] for each in self._spellings}
        self._lasts = {each[-1] for each in self._spellings}

    def at_an_edge(self, text: str) -> str | None:
        text = text.strip()
        if text[:1] not in self._firsts and text[-1:] not in self._lasts:  # a tokenizer may have thousands of them
            return None
        return next((each for each in self._spellings if text.startswith(each) or text.endswith(each)), None)


class Drafter:
    def __init__(self, tokenizer: Tokenizer, reading: Reading, template_variables: Fields) -> None:
        self._tokenizer = tokenizer
        self._parses = reading.parse_special_tokens
        self._applies_template = reading.apply_chat_template
        self._variables = template_variables
        self._specials = SpecialTokens(tokenizer)
        self._template = lru_cache(self._compiled)
        self.stops: set[str] = set()  # the tokens that ended the trained answers so far
        self.unread_keys: set[str] = set()  # the keys of messages that nothing has read so far

    def as_it_stands(self, text: str) -> Draft | None:
        """A shortcut for `draft`. It returns None if the text may need more than the tokenizer."""
        if not text or text.isspace() or self._specials.at_an_edge(text):
            return None
        return None if _has_half_a_character(text) else Draft(text, is_rendered=False)

    def draft(self, document: Document) -> Drafted:
        if isinstance(document, TokenIds):
            return Drafted([document])
        if isinstance(document, str):
            drafted = self._draft_text(document)
        elif isinstance(document, Completion):
            drafted = self._draft_completion(document)
        else:
            drafted = self._draft_conversation(document)
        drafts = [draft for draft in drafted.drafts if isinstance(draft, Draft)]
        if not any(_has_half_a_character(draft.text) for draft in drafts):
            return drafted
        mended = [draft._replace(text=_HALF_A_CHARACTER.sub("\ufffd", draft.text)) for draft in drafts]
        return drafted._replace(drafts=mended, remarks={*drafted.remarks, "mended"})

    def draft_prompt(self, document: Completion | Conversation) -> Draft:
        """Returns what a model is shown before it writes the document's last answer, which is left out."""
        if isinstance(document, Conversation):
            asked = document._replace(messages=document.messages[:-1])
            template = self._template_for(asked)
            if asked.tools and not template.markers.shows_tools:
                raise RecordError(
                    "the chat template does not show the model its tools; use one that does, or set "
                    "data.ignore_columns=[tools]."
                )
            draft = Draft(template.generation_prompt(asked))
        else:
            draft = self._draft_text_prompt(document)
        return draft._replace(text=_HALF_A_CHARACTER.sub("\ufffd", draft.text))

    def _draft_text_prompt(self, document: Completion) -> Draft:
        prompt = document.prompt
        markers = self._markers_if_rendered(prompt)
        if not markers and self._takes_the_template(document):
            return self.draft_prompt(_as_conversation(document, ""))
        _refuse_what_has_no_place(document, is_rendered=bool(markers))
        if markers and self._parses is not False:
            return Draft(prompt if prompt.lstrip().startswith(markers.bos) else markers.bos + prompt)
        self._refuse_if_unclear(self._special_at_an_edge(prompt))
        return Draft(prompt, is_rendered=False)

    def _draft_text(self, text: str) -> Drafted:
        special = self._special_at_an_edge(text)
        if special and (markers := self._markers_if_rendered(text)):
            return Drafted([Draft(self._completed(text, markers))], RENDERED, prompt=markers.prompt_of(text))
        self._refuse_if_unclear(special)
        return Drafted([Draft(text, is_rendered=False)])

    def _draft_completion(self, document: Completion) -> Drafted:
        """The prompt decides what is done, so that both answers of a pair are treated alike."""
        prompt, completion, _ = document
        text = prompt + completion
        _check_length(text)
        markers = self._markers_if_rendered(text)
        if not markers and self._takes_the_template(document):
            return self._in_the_template(document)
        _refuse_what_has_no_place(document, is_rendered=bool(markers))
        has_answer = bool(completion.strip())
        if markers and self._parses is not False:
            text = self._completed(text.rstrip(), markers)
            start = len(prompt) + (0 if prompt.lstrip().startswith(markers.bos) else len(markers.bos))
            draft = Draft(text, [(start, len(text))] if has_answer else [])
            return Drafted([draft], RENDERED, prompt=markers.prompt_of(text))
        self._refuse_if_unclear(self._special_at_an_edge(text))
        return Drafted([Draft(text, [(len(prompt), len(text))] if has_answer else [], is_rendered=False)], JOINED)

    def _takes_the_template(self, document: Completion) -> bool:
        if isinstance(document, Continuation):
            if self._applies_template is True:
                raise RecordError("apply_chat_template=true needs the prompt in a column of its own; add one.")
            return False
        if self._applies_template != "auto":
            return self._applies_template
        special = self._special_at_an_edge(document.prompt)  # such a prompt is in a format of its own
        self._refuse_if_unclear(special)
        if not special and self._tokenizer.chat_templates and (tag := _A_TEMPLATES_TAG.match(document.prompt)):
            raise RecordError(
                f"the prompt starts with {tag[1]!r}, as if another model's chat template had rendered it; save it as "
                "messages, or set data.apply_chat_template to say whether this model's template applies."
            )
        needs_template = isinstance(document, Instruction) or document.conversation is not None
        return not special and (bool(self._tokenizer.chat_templates) or needs_template)

    def _in_the_template(self, document: Completion) -> Drafted:
        """The template ends the answer, so an end token that the record has added is taken off."""
        answer = document.completion
        special = self._special_at_an_edge(answer)
        if special and answer.rstrip().endswith(special):
            answer = answer.rstrip().removesuffix(special)
        return self._draft_conversation(_as_conversation(document, answer))._replace(treatment=IN_TEMPLATE)

    def _special_at_an_edge(self, text: str) -> str | None:
        return None if self._parses is False else self._specials.at_an_edge(text)

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        templates = self._tokenizer.chat_templates
        name = "tool_use" if conversation.tools and "tool_use" in templates else "default"
        if name not in templates:
            raise RecordError(
                f"a conversation, but there is no chat template in {self._tokenizer.name}; set data.chat_template to "
                "a Jinja file, or data.tokenizer to the model's instruction-tuned sibling."
            )
        template = self._template(name, "{}")
        if conversation.variables:
            template = self._template(name, _taken_variables(conversation.variables, template))
        return template

    def _draft_conversation(self, conversation: Conversation) -> Drafted:
        template = self._template_for(conversation)
        _check_length(*(str(message.get("content")) for message in conversation.messages))
        turns = Turns(template, self._tokenizer, conversation)
        texts = turns.texts()
        _check_length(texts[-1].text if texts else "")
        self.stops |= turns.stops
        self.unread_keys |= template.unread_keys(conversation)
        return Drafted(texts or [Draft("", [])], remarks=turns.remarks)

    def _compiled(self, name: str, record_variables: str) -> ChatTemplate:
        variables = self._variables | json.loads(record_variables)
        return ChatTemplate(self._tokenizer.chat_templates[name], self._tokenizer, variables)

    def _markers_if_rendered(self, text: str) -> Markers | None:
        if "default" not in self._tokenizer.chat_templates:
            return None
        markers = self._template("default", "{}").markers
        return markers if markers.is_rendered(text) else None

    def _completed(self, rendered: str, markers: Markers) -> str:
        """Gives a rendered chat the BOS token and the last stop token of the template, where they were taken off."""
        text = rendered if rendered.lstrip().startswith(markers.bos) else markers.bos + rendered
        ends_in_a_token = text[-_EDGE:].rstrip().endswith(tuple(self._tokenizer.added_tokens.values()))
        has_a_stop = ends_in_a_token and markers.stops_in(text[-_EDGE:])
        text += "" if has_a_stop or markers.ends_with_a_header(text) else markers.last_stop or ""
        self.stops |= markers.stops_in(text)
        return text

    def _refuse_if_unclear(self, special: str | None) -> None:
        if special and self._parses == "auto":
            raise RecordError(
                f"the text starts or ends with {special!r}, which spells a special token. If it means that token, set "
                "data.parse_special_tokens=true. If it is ordinary text, set that to false."
            )


def _as_conversation(document: Completion, answer: str) -> Conversation:
    last = {"role": "assistant", "content": answer}
    if document.conversation:
        return document.conversation._replace(messages=[*document.conversation.messages[:-1], last])
    return Conversation([{"role": "user", "content": document.prompt}, last])


def _refuse_what_has_no_place(document: Completion, is_rendered: bool) -> None:
    """Refuses a system prompt, a history or tools beside a prompt that the chat template does not render."""
    if document.conversation and not (is_rendered and _adds_nothing(document.conversation, document.prompt)):
        how = "is rendered already" if is_rendered else "gets no chat template"
        raise RecordError(
            f"the prompt {how}, so it has no place for the record's system prompt, history or tools; put them "
            "into it, or name their column in data.ignore_columns."
        )


def _adds_nothing(conversation: Conversation, prompt: str) -> bool:
    """Returns whether a rendered prompt has all the earlier messages in it already."""
    return all(str(message.get("content")).strip() in prompt for message in conversation.messages[:-1])


def _taken_variables(variables: Fields, template: ChatTemplate) -> str:
    """Returns as JSON those of a record's variables that the template takes. Any other may only be a switch."""
    for name, value in variables.items():
        if name not in template.inputs and value and not isinstance(value, bool):
            raise RecordError(
                f"chat_template_kwargs.{name} may be a part of the prompt, but the chat template does not take it; use "
                "one that does, or set data.ignore_columns=[chat_template_kwargs]."
            )
    return json.dumps({name: variables[name] for name in sorted(variables.keys() & template.inputs)}, default=str)


def _check_length(*texts: str) -> None:
    if sum(map(len, texts)) > MAX_MARKED:
        raise RecordError(f"over {MAX_MARKED:,} characters, the limit for a conversation or a completion; split it.")


def _has_half_a_character(text: str) -> bool:
    """JSON can hold half of a surrogate pair, as it often does when a text was cut in the middle of an emoji."""
    return not text.isascii() and bool(_HALF_A_CHARACTER.search(text))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer = tokenizer
        self._parses = reading.parse_special_tokens is True  # in a text that is not rendered
        closing = list(tokenizer.closing)
        if tokenizer.end_of_text is not None and tokenizer.end_of_text not in closing:
            closing.append(tokenizer.end_of_text)
        self._opening = ~np.array(tokenizer.opening, np.int32)
        self._closing = np.array(closing, np.int32)

    def encode(self, drafts: Sequence[Draft | TokenIds]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens of all drafts as a `Corpus` stores them, and the length of each draft.

        Texts of one kind go to the tokenizer in one call, which it spreads over the cores.
        """
        texts = {kind: [x for x in drafts if isinstance(x, Draft) and x.is_rendered == kind] for kind in (False, True)}
        plain = {kind: self._plain(texts[kind], kind or self._parses) for kind in texts}
        marked = {kind: self._marked(texts[kind], kind or self._parses) for kind in texts}

        def parts_of(draft: Draft | TokenIds) -> tuple[np.ndarray, ...]:
            if isinstance(draft, TokenIds):
                return (np.where(draft.is_target, draft.ids, ~draft.ids),)
            stored = next((plain if draft.spans is None else marked)[draft.is_rendered])
            return (stored,) if draft.is_rendered else self._framed(stored, draft.spans is None or (stored >= 0).any())

        documents = list(map(parts_of, drafts))
        tokens = np.concatenate([part for parts in documents for part in parts], dtype=TOKEN)
        return tokens, np.array([sum(map(len, parts)) for parts in documents])

    def encode_prompt(self, draft: Draft) -> np.ndarray:
        """Returns the ids of a text that the model goes on from, and so gets no closing token."""
        (ids,) = self._plain([draft], draft.is_rendered or self._parses)
        if draft.is_rendered:
            return ids
        opening, _, _ = self._framed(ids, ends_with_target=False)
        return np.append(ids_of(opening), ids)

    def _plain(self, drafts: Sequence[Draft], parses: bool) -> Iterator[np.ndarray]:
        texts = [draft.text for draft in drafts if draft.spans is None]
        yield from self._tokenizer.encode(texts, special_tokens=False, parse=parses)

    def _marked(self, drafts: Sequence[Draft], parses: bool) -> Iterator[np.ndarray]:
        drafts = [draft for draft in drafts if draft.spans is not None]
        firsts = [draft.text[: min(draft.cuts, default=None)] for draft in drafts]
        for draft, first in zip(drafts, self._tokenizer.encode_with_offsets(firsts, parses), strict=True):
            parts = [first]
            for start, end in itertools.pairwise([*draft.cuts, len(draft.text)]):
                ids, offsets = self._tokenizer.encode_continuation(draft.text[start:end])
                parts.append((ids, offsets + start))
            ids, offsets = map(np.concatenate, zip(*parts, strict=True)) if draft.cuts else first
            yield np.where(_overlaps(offsets, draft.spans or ()), ids, ~ids)

    def _framed(self, stored: np.ndarray, ends_with_target: bool | np.bool) -> tuple[np.ndarray, ...]:
        """Adds the tokens that start and end a text. A text that spells out its BOS or EOS does not get a second."""
        opening = self._opening
        closing = self._closing if ends_with_target else ~self._closing
        if self._parses and np.array_equal(ids_of(stored[: len(opening)]), ids_of(opening)):
            opening = opening[:0]
        if self._parses and self._is_closed(ids_of(stored[-len(closing) - 2 :])):
            closing = closing[:0]
        return opening, stored, closing

    def _is_closed(self, last_ids: np.ndarray) -> bool:
        """Returns whether a text ends with the closing tokens, which a line break may follow."""
        while last_ids.size and not self._tokenizer.decode(last_ids[-1:]).strip():
            last_ids = last_ids[:-1]
        return np.array_equal(last_ids[len(last_ids) - len(self._closing) :], self._closing)


def _overlaps(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Returns whether each token has a character in one of the spans, which must be in order."""
    starts, ends = np.array([*(span for span in spans if span[0] < span[1]), (2**62, 2**62)]).T
    # A tokenizer that trims offsets gives a token of spaces an empty range, at its end.
    first = np.minimum(offsets[:, 0], offsets[:, 1] - 1)
    return starts[np.searchsorted(ends, first, side="right")] < offsets[:, 1]
