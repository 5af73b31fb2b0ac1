"""`jaxcp generate` checks all its prompts, loads the model, and answers them in rounds.

A round's answers are written before the next begins, and are those that one `model.generate` on all prompts would draw.
Standard output gets only the answers. All processes of a job do the same work, and process 0 alone reports and writes.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax

from jaxcp import generation
from jaxcp._errors import InputError
from jaxcp._progress import ticking
from jaxcp.data.fields import Fields
from jaxcp.distributed.hosts import Hosts, join
from jaxcp.distributed.launch import DistributedConfig
from jaxcp.eval.subject import Subject
from jaxcp.generation import Answer, PromptError
from jaxcp.generation.request import checked_request
from jaxcp.parallel.mesh import describe
from jaxcp.runtime.model import LanguageModel
from jaxcp.tools.generate.answers import AnswerFile, StandardOutput, answer_fields, sample_fields
from jaxcp.tools.generate.questions import STANDARD_INPUT, Framing, Inputs, Question, tokenised

_TOKENS_IN_A_ROUND = 2**20  # of the prompts; a round ends with the prompt that reaches this


class Decoding(NamedTuple):
    """The options that decide the answers to given ids."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    stop_tokens: Sequence[int] | None
    samples: int
    seed: int
    save_every: int


class Output(NamedTuple):
    file: str | None
    overwrite: bool
    resume: bool
    as_json: bool
    with_log_probs: bool


class Machines(NamedTuple):
    context: int | None
    dtype: str
    distributed: DistributedConfig


def generate(
    model: str, inputs: Inputs, framing: Framing, decoding: Decoding, output: Output, machines: Machines
) -> None:
    with _reporting():
        hosts = join(machines.distributed, lambda: False)
        with hosts.together():
            if hosts.count > 1 and STANDARD_INPUT in (*inputs.texts, *inputs.records):
                raise InputError("a launcher may give standard input to only one process; save it as a file.")
            asked, paths = inputs.read()
            writer = _writer(output, paths) if hosts.is_first else None
        with hosts.together(), ticking("opening the model", hosts.is_first):
            subject = Subject(model, machines.context, machines.dtype, machines=hosts.machines)
        with hosts.together(), ticking("tokenising", hosts.is_first):
            questions = tokenised(asked, subject.tokenizer, framing)
            job = _Job(subject, questions, decoding, output.with_log_probs, hosts)
            finished = writer.count_finished(job.asked_fields()) if writer else 0
        hosts.check_same(job.settings())
        finished = hosts.exchange(finished)[0]
        job.introduce(finished)
    if finished == job.total:
        return

    truncated = 0
    with hosts.explaining_a_loss(), contextlib.ExitStack() as stack:
        with _reporting(), hosts.together(), ticking("loading the weights", hosts.is_first):
            loaded = stack.enter_context(subject.running())
        for records in job.answer(loaded, finished):
            truncated += sum(record["is_truncated"] for record in records)
            with hosts.together():
                if writer:
                    writer.write(records)
    with _reporting():
        job.conclude(job.total - finished, truncated, output.file)


def _writer(output: Output, inputs: Sequence[Path]) -> AnswerFile | StandardOutput:
    if output.file is None:
        return StandardOutput(output.as_json)
    return AnswerFile(output.file, output.overwrite, output.resume, inputs)


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Sends all that is printed to standard error. The libraries of collectives print from C++, past `sys.stdout`."""
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


class _Job:
    """It refuses any prompt that it can without the model's weights."""

    def __init__(
        self, subject: Subject, questions: Sequence[Question], decoding: Decoding, with_log_probs: bool, hosts: Hosts
    ) -> None:
        self._subject = subject
        self._questions = questions
        self._decoding = decoding
        self._with_log_probs = with_log_probs
        self._hosts = hosts
        self.total = len(questions) * decoding.samples  # of the answers
        vocab_size = subject.architecture.vocab_size
        if (largest := max(decoding.stop_tokens or [0])) >= vocab_size:
            raise InputError(f"--stop-tokens has {largest}, but the model's ids end at {vocab_size - 1}; correct it.")
        with _naming_a_bad_prompt(questions):
            request = checked_request(subject.architecture, [each.ids for each in questions], decoding.max_new_tokens)
        self._digest = request.digest().hex()[:16]

    def settings(self) -> Fields:
        """Returns what all processes must agree on."""
        subject = self._subject
        return self._decoding._asdict() | {"model": subject.name, "dtype": subject.dtype, "prompts": self._digest}

    def asked_fields(self) -> Iterator[Fields]:
        """Yields the fields that each answer starts with, in the order of the answers."""
        return (self._asked_fields(index) for index in range(self.total))

    def _asked_fields(self, answer: int) -> Fields:
        """`--resume` compares these, so that one file never mixes the answers of two jobs."""
        decoding = self._decoding
        number, sample = divmod(answer, decoding.samples)
        question = self._questions[number]
        options = {name: x for name, x in decoding._asdict().items() if x is not None and name != "save_every"}
        options["log_probs"] = self._with_log_probs
        prompt = {"prompt_tokens": len(question.ids), "prompt_crc32": zlib.crc32(question.ids.tobytes())}
        job = {"model": self._subject.name, "dtype": self._subject.dtype} | prompt | options
        return question.fields | sample_fields(sample, decoding.samples) | {"generated_with": job}

    def introduce(self, finished: int) -> None:
        subject = self._subject
        say = self._hosts.say
        new_tokens = self._decoding.max_new_tokens
        say(f"{subject.name}, in {subject.dtype} and {subject.tokenizer.name}; {describe(subject.mesh)}")
        longest = max(self._questions, key=lambda question: len(question.ids))
        if subject.architecture.is_past_its_context(len(longest.ids) + new_tokens - 1):
            say(
                f"note: {longest.place} has {len(longest.ids):,} tokens, which with --max-new-tokens={new_tokens} is "
                f"past the model's {subject.architecture.max_position_embeddings:,}; MODEL's rope_scaling extends its "
                "context."
            )
        if finished:
            say(f"{finished:,} of the {self.total:,} answers are there already")

    def answer(self, model: LanguageModel, finished: int) -> Iterator[list[Fields]]:
        """Yields each round's answers as records, but for the first `finished` ones of the job.

        A round that is partly written is run whole, so that a resumed job even rounds as an unbroken one would.
        """
        samples = self._decoding.samples
        for numbers in self._rounds():
            if numbers.stop * samples <= finished:
                continue
            answers = enumerate(self._generate(model, numbers), numbers.start * samples)
            yield [self._record(index, answer) for index, answer in answers if index >= finished]

    def _rounds(self) -> Iterator[range]:
        """Yields the indices of each round's questions. They do not depend on the devices."""
        start = tokens = 0
        for stop, question in enumerate(self._questions, 1):
            tokens += len(question.ids)
            is_full = stop - start == self._decoding.save_every or tokens >= _TOKENS_IN_A_ROUND
            if is_full or stop == len(self._questions):
                yield range(start, stop)
                start = stop
                tokens = 0

    def _generate(self, model: LanguageModel, numbers: range) -> list[Answer]:
        decoding = self._decoding
        questions = self._questions[numbers.start : numbers.stop]
        work = "answering"
        if len(self._questions) > 1:
            work += f" prompts {numbers.start + 1:,} to {numbers.stop:,} of {len(self._questions):,}"
        with _reporting(), ticking(work, self._hosts.is_first) as show, _naming_a_bad_prompt(questions):
            show(f"compiling, and reading {sum(len(question.ids) for question in questions):,} tokens")
            request = checked_request(
                model.architecture,
                [question.ids for question in questions],
                decoding.max_new_tokens,
                temperature=decoding.temperature,
                top_k=decoding.top_k,
                top_p=decoding.top_p,
                key=jax.random.key(decoding.seed),
                stop_tokens=model.stop_tokens if decoding.stop_tokens is None else decoding.stop_tokens,
                samples=decoding.samples,
            )
            return generation.generate(
                model,
                model.parallelism,
                replace(request, first_index=numbers.start),
                lambda done, total: show(f"{done:,} of at most {total:,} new tokens"),
            )

    def _record(self, index: int, answer: Answer) -> Fields:
        prompt = self._questions[index // self._decoding.samples].ids.tolist()
        written = answer.tokens if answer.is_truncated else answer.tokens[:-1]
        text = self._subject.tokenizer.decode_answer(written, after=prompt, special_tokens=True)
        return self._asked_fields(index) | answer_fields(answer, text, self._with_log_probs)

    def conclude(self, count: int, truncated: int, file: str | None) -> None:
        if truncated:
            which = "the answer was" if self.total == 1 else f"{truncated:,} of {count:,} answers were"
            self._hosts.say(f"note: {which} cut off at --max-new-tokens={self._decoding.max_new_tokens}.")
        if file is not None:
            self._hosts.say(f"wrote {file}")


@contextlib.contextmanager
def _naming_a_bad_prompt(questions: Sequence[Question]) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise InputError(f"{questions[error.index].place}: the prompt {error.fault}") from None
