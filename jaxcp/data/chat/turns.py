"""Makes the texts that train a conversation, so that each answer follows the very tokens that generation shows it.

When a model writes an answer, it sees the earlier messages and the generation prompt, and it ends with a stop token.
Most templates print a finished conversation in just that way, and then one text trains all its answers. Others print an
answer differently once another turn follows:

    <user>A?</s><assistant><think>a</think>1</s>                                    the first turn, as it is written
    <user>A?</s><assistant>1</s><user>B?</s><assistant><think>b</think>2</s>        the whole conversation

The whole conversation then trains only the answers that it shows as they were written. Each other answer gets a shorter
text that ends with it. If even that text differs from the generation prompt, the answer is joined to the prompt itself.
"""

import bisect
import re
from collections.abc import Hashable, Sequence

from jaxcp.data.chat import Answer, ChatTemplate, Rendered
from jaxcp.data.documents import Conversation, Draft
from jaxcp.data.fields import Fields, RecordError
from jaxcp.data.messages import REASONING
from jaxcp.hf.tokenizer import Tokenizer

MAX_IN_TURNS = 2**28  # the characters of all the texts that one conversation may become
_MOST_MERGES = 64  # up to this many answers get a text of their own only because they merge with their prompts
_CHARACTERS_PER_MESSAGE = 256  # stands for the time that a message takes to render, apart from its text

_OPENS_REASONING = re.compile(r"<(\w*(?:think|thought|reason)\w*)>\s*$")
_CLOSES_REASONING = re.compile(r"</\w*(?:think|thought|reason)\w*>")


class Turns:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, conversation: Conversation) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._whole = template.render(conversation)
        self._conversation = self._whole.conversation
        self._messages = self._conversation.messages
        self.remarks = set(self._whole.remarks)
        self.stops: set[str] = set()  # the tokens that end the trained answers

    def texts(self) -> list[Draft]:
        """Returns the texts in the order of their last answers. Each trained answer is in exactly one."""
        if not self._whole.answers:
            return [Draft(self._whole.text, [])]
        pending = list(self._whole.answers)
        if pending[-1] < len(self._messages) - 1:  # the messages after the last answer are kept if they change nothing
            as_written = self._as_written(self._whole, pending)
            if len(as_written) == len(pending):
                return [self._marked(self._whole.text, as_written)]
        texts = []
        while pending:
            text, trained = self._ending_with(pending.pop(), pending)
            texts += [text] if trained else []
            pending = [index for index in pending if index not in trained]
            self._check_size(texts, pending if len(texts) == 1 else ())
        if len(texts) > 1:
            self.remarks.add("split_into_turns")
        return texts[::-1]

    def _ending_with(self, last: int, earlier: Sequence[int]) -> tuple[Draft, dict[int, Answer]]:
        """Returns the text that ends with the answer `last`, and all the answers that it trains."""
        rendered = self._render(last, self._messages[last])
        prompt = self._prompt(rendered, last) if last in rendered.answers else None
        if prompt and not rendered.text.startswith(prompt) and self._rules_out_reasoning(rendered, last, prompt):
            rendered = self._render(last, _without_reasoning(self._messages[last]))
            self.remarks.add("reasoning_off")
        if last not in rendered.answers:
            self.remarks.add("lost_answer")
            return Draft(rendered.text, []), {}

        answer = rendered.answers[last]
        text = rendered.text
        if prompt is not None and text.startswith(prompt):
            answer = _starting_at(answer, len(prompt))
        elif prompt is not None:
            text, answer = _joined(prompt, rendered.text, answer, self._messages[last])
        text, answer = self._with_a_stop(text, answer, self._messages[last])

        common = _common_length(text, rendered.text)
        unmoved = [index for index in earlier if index in rendered.answers and rendered.answers[index].end <= common]
        trained = self._as_written(rendered._replace(text=text), unmoved)
        trained[last] = answer._replace(merges=prompt is not None and self._merges(text, answer.start))
        is_the_first_of_several = len(trained) > len(earlier) and rendered is not self._whole
        if is_the_first_of_several and "cut_by_template" not in rendered.remarks:
            self.remarks.discard("cut_by_template")  # the whole conversation lacks only what the shorter texts train
        return self._marked(text, trained), trained

    def _render(self, index: int, answer: Fields) -> Rendered:
        if index == len(self._messages) - 1 and answer is self._messages[index]:
            return self._whole
        return self._template.render(self._conversation._replace(messages=[*self._messages[:index], answer]))

    def _as_written(self, rendered: Rendered, indices: Sequence[int]) -> dict[int, Answer]:
        """Returns those of the answers that the text shows as the model would write them.

        Checking an answer renders all that comes before it. To keep the time linear, only the first and the last answer
        of each kind are checked, and they stand for those between them.
        """
        if not indices:
            return {}
        found = {}
        for group in self._kinds(rendered, indices):
            last = self._checked(rendered, group[-1])
            if last is None:
                continue
            first = self._checked(rendered, group[0]) if len(group) > 1 else last
            found[group[-1]] = last
            if first is not None:
                shift = first.start - rendered.answers[group[0]].start
                answers = {index: rendered.answers[index] for index in group[:-1]}
                found |= {index: _starting_at(answer, answer.start + shift) for index, answer in answers.items()}
        must_stop = self._template.markers.ending(is_call=False) is not None
        return self._without_merges(rendered.text, {at: x for at, x in found.items() if x.stop or not must_stop})

    def _without_merges(self, text: str, answers: dict[int, Answer]) -> dict[int, Answer]:
        """Leaves out the answers whose first token is another once they are part of a later prompt.

        That is so for one that starts with white space. If there are many, each is kept with the tokens that the model
        would write, since a text for each would take quadratic time.
        """
        merging = {index for index, answer in answers.items() if self._merges(text, answer.start)}
        if len(merging) <= _MOST_MERGES:
            return {index: answer for index, answer in answers.items() if index not in merging}
        self.remarks.add("many_merges")
        return {index: answer._replace(merges=index in merging) for index, answer in answers.items()}

    def _kinds(self, rendered: Rendered, indices: Sequence[int]) -> list[list[int]]:
        """Groups the answers by everything that a template's treatment of one is known to depend on."""
        messages = rendered.conversation.messages
        last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
        shapes = tuple(map(self._shape, messages))
        groups: dict[Hashable, list[int]] = {}
        for index in indices:
            neighbours = shapes[max(index - 2, 0) : index + 2]
            groups.setdefault((index > last_question, neighbours), []).append(index)
        return list(groups.values())

    def _shape(self, message: Fields) -> Hashable:
        content = str(message.get("content"))
        filled_keys = frozenset(key for key, value in message.items() if value)
        sought = frozenset(text for text in self._template.sought if text in content)
        return message["role"], filled_keys, sought, content[:1].isspace()

    def _checked(self, rendered: Rendered, index: int) -> Answer | None:
        """Returns the answer from the end of its generation prompt on, or None if the text shows it otherwise."""
        answer = rendered.answers[index]
        prompt = self._prompt(rendered, index)
        if prompt is not None and not rendered.text.startswith(prompt):
            return None
        if index < len(rendered.conversation.messages) - 1:
            written = self._template.text_of(rendered.conversation, index + 1)
            shown = rendered.text[: answer.end]
            lacks_only_the_stop = written and shown.removesuffix(answer.stop or "").rstrip() == written.rstrip()
            if written and not written.startswith(shown) and not lacks_only_the_stop:
                return None
        return answer if prompt is None else _starting_at(answer, len(prompt))

    def _merges(self, text: str, at: int) -> bool:
        if not self._template.markers.gives_prompts:
            return False
        return not self._tokenizer.keeps_boundary(text[max(at - 256, 0) : at], text[at : at + 256])

    def _prompt(self, rendered: Rendered, index: int) -> str | None:
        """Returns the generation prompt of an answer, or None if the template has none to give."""
        if not self._template.markers.gives_prompts:
            return None
        return self._template.text_of(rendered.conversation, index, opens_answer=True)

    def _rules_out_reasoning(self, rendered: Rendered, index: int, prompt: str) -> bool:
        """Returns whether the answer has reasoning, although its prompt ends with an empty block of that."""
        message = self._messages[index]
        if _without_reasoning(message) == message or _OPENS_REASONING.search(prompt[-64:]):
            return False
        prompted = self._template.markers.prompted(self._messages[index - 1]["role"])
        is_prompted = bool(prompted) and prompt.endswith(prompted)
        return is_prompted and not rendered.text.endswith(prompted, 0, rendered.answers[index].start)

    def _with_a_stop(self, text: str, answer: Answer, message: Fields) -> tuple[str, Answer]:
        ending = self._template.markers.ending(is_call=bool(message.get("tool_calls")))
        if answer.stop or ending is None:
            return text, answer
        text = text[: answer.end] + "".join(ending)
        spans = [(start, min(end, answer.end)) for start, end in answer.spans if start < answer.end]
        return text, Answer(answer.start, len(text), ending[1], [*spans, (answer.end, len(text))])

    def _marked(self, text: str, answers: dict[int, Answer]) -> Draft:
        for index, answer in answers.items():
            # Some templates join answers that follow one another, and end only the last.
            if answer.stop is None and self._role_after(index) != "assistant":
                self.remarks.add("no_stop")
            elif answer.stop and self._template.markers.ends_generation(answer.stop):
                self.stops.add(answer.stop)
        spans = sorted(span for answer in answers.values() for span in answer.spans)
        return Draft(text, spans, sorted(answer.start for answer in answers.values() if answer.merges))

    def _role_after(self, index: int) -> str | None:
        return self._messages[index + 1]["role"] if index + 1 < len(self._messages) else None

    def _check_size(self, texts: Sequence[Draft], pending: Sequence[int]) -> None:
        """Refuses too much text. It expects one more text for each `pending` answer that a question follows."""
        followed = [index for index in pending if self._role_after(index) == "user"]
        expected = sum(self._whole.answers[index].end + index * _CHARACTERS_PER_MESSAGE for index in followed)
        if expected + sum(len(each.text) for each in texts) > MAX_IN_TURNS:
            raise RecordError(
                f"the chat template rewrites earlier turns, so each of its {len(self._whole.answers):,} answers is "
                f"stored with all that comes before it, which would take over {MAX_IN_TURNS:,} characters. Split the "
                "conversation, mark some answers with `train: false`, or use a template that keeps earlier turns."
            )


def _common_length(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    return bisect.bisect(range(1, len(second) + 1), False, key=lambda length: not first.startswith(second[:length]))


def _starting_at(answer: Answer, start: int) -> Answer:
    """Moves an answer's start to the end of its generation prompt. All that follows the prompt is the model's to write.

    Only generation tags that leave out some of the message's own text, such as its reasoning, keep their later start.
    """
    spans = [(max(first, start), last) for first, last in answer.spans if last > start]
    if spans and answer.spans[0][0] <= answer.start:
        spans[0] = start, spans[0][1]
    return answer._replace(start=start, spans=spans)


def _joined(prompt: str, text: str, answer: Answer, message: Fields) -> tuple[str, Answer]:
    """Returns the prompt, followed by the answer as `text` shows it."""
    written = text[answer.start : answer.end]
    head = prompt
    opened = _OPENS_REASONING.search(prompt[-64:])
    if opened and f"</{opened[1]}>" not in written:  # the template prints no reasoning, but the model must end it
        head += f"{_reasoning_of(message).removeprefix(f'<{opened[1]}>').lstrip()}</{opened[1]}>"
    shift = len(head) - answer.start
    clipped = [(max(first, answer.start), min(last, answer.end)) for first, last in answer.spans]
    spans = [(len(prompt), len(head)), *((first + shift, last + shift) for first, last in clipped)]
    return head + written, Answer(len(prompt), answer.end + shift, answer.stop, [x for x in spans if x[0] < x[1]])


def _reasoning_of(message: Fields) -> str:
    in_content = _CLOSES_REASONING.split(message.get("content") or "")[:-1]
    return next(filter(None, (*map(message.get, REASONING), *in_content)), "").lstrip()


def _without_reasoning(message: Fields) -> Fields:
    kept = {key: value for key, value in message.items() if key not in REASONING}
    *reasoning, answer = _CLOSES_REASONING.split(message.get("content") or "")
    return kept | {"content": answer.lstrip()} if reasoning else kept
