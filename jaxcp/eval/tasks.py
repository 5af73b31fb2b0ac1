"""Retrieval tasks, in which numbers are hidden in filler and asked for at the end.

The passkey is Mohtashami and Jaggi's (arXiv 2305.16300). The harder tasks are in the spirit of RULER (Hsieh et al.,
arXiv 2404.06654). A trial passes if each token of the answers is the likeliest one after the true tokens before it. So
one forward pass tells what greedy decoding would have written. `generated` scores the model's own answers instead.

A row is an introduction, filler with facts between its sentences, and questions with their answers. Every answer is a
number of five digits, and only those numbers are scored. The first fact that an answer needs lies at the given depth,
and the other facts are spread evenly from there to the end.
"""

import itertools
import string
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp.eval.subject import Scorer, Subject

HEADINGS = {  # by task
    "passkey": "passkeys found",
    "keys": "all keys found",
    "distractors": "keys found among distractors",
    "chains": "chains followed",
}
_FILLER = " The river runs to the sea.", " The hills are quiet.", " A cart rolls down the lane.", " The day goes on."
_KEYS_HIDDEN, _KEYS_ASKED = 6, 4
_CHAINS, _HOPS = 4, 3
_NUMBERS = range(10_000, 100_000)
_PROMPT = " The pass key for {name} is"
_SENTENCE_END = "Yes."  # what a sentence is tokenised after
_SENTENCES_PER_CALL = 256


class Trial(NamedTuple):
    tokens: np.ndarray  # ends with the answer
    answer: np.ndarray  # the indices of the tokens that are scored


class Problem(NamedTuple):
    """A harder task's text, which does not depend on the tokenizer, the length or the depth."""

    introduction: str
    facts: list[str]  # in the row's order
    questions: Sequence[tuple[str, int | str]]  # each with its answer
    distractors: Iterator[str] | None = None  # endless sentences that replace the plain filler
    at_once: tuple[str, str] | None = None  # one question that asks what several do, with its answer


def _keys(random: Random) -> Problem:
    """Several named keys are hidden, and most of them are asked for in a random order.

    Some are never asked for, since the last answer would otherwise be the only number that is left.
    """
    keys = list(zip(_names(random, _KEYS_HIDDEN), random.sample(_NUMBERS, _KEYS_HIDDEN), strict=True))
    asked = [keys[0], *random.sample(keys[1:], _KEYS_ASKED - 1)]
    random.shuffle(asked)
    leads = [" Now give the pass keys back.", *["."] * (_KEYS_ASKED - 1)]
    names = ", ".join(name for name, _ in asked)
    return Problem(
        "Several pass keys are hidden in this text. Keep them in mind, for you will be asked for them.",
        [_key_sentence(name, key) for name, key in keys],
        [(lead + _PROMPT.format(name=name), key) for lead, (name, key) in zip(leads, asked, strict=True)],
        at_once=(f" What are the pass keys for {names}? They are", ", ".join(str(key) for _, key in asked)),
    )


def _distractors(random: Random) -> Problem:
    """One named key is asked for, and the filler is made of other keys in the same words."""
    name, key = _name(random), random.choice(_NUMBERS)
    others = ((_name(random), random.choice(_NUMBERS)) for _ in itertools.count())
    return Problem(
        "This text lists many pass keys. Keep them in mind, for you will be asked for one of them.",
        [_key_sentence(name, key)],
        [(f" What is the pass key for {name}?{_PROMPT.format(name=name)}", key)],
        (_key_sentence(other, its_key) for other, its_key in others if other != name and its_key != key),
    )


def _chains(random: Random) -> Problem:
    """Several numbers are each handed from variable to variable, and the value of one last variable is asked for.

    The answer names no variable on the way, since teacher forcing would then do the hops for the model. A fact holds
    one hop of every chain in a random order, so position does not tell which assignments belong together.
    """
    names, values = _names(random, _CHAINS * (_HOPS + 1)), random.sample(_NUMBERS, _CHAINS)
    chains = [names[index::_CHAINS] for index in range(_CHAINS)]
    hops = [
        [f" The variable {chain[0]} holds the number {value}." for chain, value in zip(chains, values, strict=True)]
    ]
    hops += [[f" Copy {chain[hop]} into {chain[hop + 1]}." for chain in chains] for hop in range(_HOPS)]
    last = chains[0][-1]
    return Problem(
        "Variables are assigned in this text. Keep track of them, for you will be asked for the value of one.",
        ["".join(random.sample(sentences, _CHAINS)) for sentences in hops],
        [(f" Which of the numbers above was copied into {last}? It was the number", values[0])],
    )


_PROBLEMS: dict[str, Callable[[Random], Problem]] = {"keys": _keys, "distractors": _distractors, "chains": _chains}


def _name(random: Random) -> str:
    return "".join(random.choices(string.ascii_uppercase, k=5))


def _names(random: Random, count: int) -> list[str]:
    """Returns `count` different names."""
    names: dict[str, None] = {}
    while len(names) < count:
        names[_name(random)] = None
    return list(names)


def _key_sentence(name: str, key: int) -> str:
    return f"{_PROMPT.format(name=name)} {key}."


def make_trial(subject: Subject, task: str, length: int, depth: float, key: int, spare: int = 0) -> Trial:
    """Makes a row of exactly `length` tokens, in which the fraction `depth` of the filler precedes the first fact.

    A harder task takes `key` as its seed. Its facts go between sentences, so its depth is right to within a sentence.

    A row for generation has one question, and is shorter by `spare` tokens, which the model may fill with words.
    """
    if task == "passkey":
        return _passkey_trial(subject, length, depth, key, spare)
    problem = _PROBLEMS[task](Random(f"{task} {key}"))
    if spare and problem.at_once:
        problem = problem._replace(questions=[problem.at_once])
    start = np.append(subject.opening, subject.encode(problem.introduction))
    facts = subject.encode_after(_SENTENCE_END, problem.facts)
    ending = _questions_and_answers(subject, problem)
    room = _room_for_filler(length, spare, [start, *facts, ending.tokens], f"the task {task!r}")
    plain = subject.encode_after(_SENTENCE_END, _FILLER)
    sentences = itertools.cycle(plain) if problem.distractors is None else _encoded(subject, problem.distractors)
    pieces = []
    left = room
    while len(sentence := next(sentences)) <= left:
        pieces.append(sentence)
        left -= len(sentence)
    # The end of the plain filler takes up what whole sentences leave over, so that no distractor is cut in two.
    remainder = np.resize(np.concatenate(plain)[::-1], left)[::-1]

    boundaries = np.cumsum([left, *map(len, pieces)])
    indices = np.searchsorted(boundaries, np.linspace(depth * room, room, len(facts), endpoint=False).round())
    for index, fact in zip(indices[::-1], facts[::-1], strict=True):  # from the back, so that no index moves
        pieces.insert(index, fact)
    tokens = np.concatenate([start, remainder, *pieces, ending.tokens])
    return Trial(tokens, ending.answer + len(tokens) - len(ending.tokens))


def _passkey_trial(subject: Subject, length: int, depth: float, key: int, spare: int) -> Trial:
    introduction = "A pass key is hidden somewhere in this text. Keep it in mind, for you will be asked for it."
    fact = f" The pass key is {key}. Remember that {key} is the pass key."
    question = " What is the pass key? The pass key is"
    start = np.append(subject.opening, subject.encode(introduction))
    needle, ending, sentences = subject.encode_after(introduction, [fact, f"{question} {key}", "".join(_FILLER)])
    room = _room_for_filler(length, spare, [start, needle, ending], "the task")
    # The filler repeats outward from the key, so that both meet it at the end of a sentence.
    before = np.resize(sentences[::-1], round(depth * room))[::-1]
    after = np.resize(sentences, room - len(before))
    (answer,) = subject.encode_after(introduction + question, [f" {key}"])
    tokens = np.concatenate([start, before, needle, after, ending])
    return Trial(tokens, np.arange(len(tokens) - len(answer), len(tokens)))


def _questions_and_answers(subject: Subject, problem: Problem) -> Trial:
    text = ""
    answer: list[int] = []
    for question, number in problem.questions:
        (digits,) = subject.encode_after(_SENTENCE_END + text + question, [f" {number}"])
        text += f"{question} {number}"
        (tokens,) = subject.encode_after(_SENTENCE_END, [text])
        answer += range(len(tokens) - len(digits), len(tokens))
    return Trial(tokens, np.array(answer))


def _room_for_filler(length: int, spare: int, parts: Sequence[np.ndarray], task: str) -> int:
    if length < (least := spare + sum(map(len, parts))):
        raise InputError(f"--passkey={length} is too short: {task} alone takes {least} tokens; raise it.")
    return length - least


def _encoded(subject: Subject, sentences: Iterator[str]) -> Iterator[np.ndarray]:
    while True:
        yield from subject.encode_after(_SENTENCE_END, list(itertools.islice(sentences, _SENTENCES_PER_CALL)))


def passkeys(count: int) -> list[int]:
    """Returns keys that are the same for every model, length and depth."""
    return np.random.default_rng(0).integers(_NUMBERS.start, _NUMBERS.stop, count).tolist()


def score_grid(
    subject: Subject, score: Scorer, task: str, lengths: Sequence[int], depths: Sequence[float], trials: int
) -> dict[str, Any]:
    """`accuracy` and `answer_loss` have a row for each length, and a column for each depth."""
    keys = passkeys(trials)
    is_found = np.zeros((len(lengths), len(depths), trials), bool)
    losses = np.zeros(is_found.shape)
    for row, column, number in np.ndindex(is_found.shape):
        trial = make_trial(subject, task, lengths[row], depths[column], keys[number])
        scores = score(trial.tokens, lengths[row])
        is_found[row, column, number] = scores.hits[trial.answer - 1].all()
        losses[row, column, number] = scores.losses[trial.answer - 1].mean()
    grid = {"lengths": list(lengths), "depths": list(depths), "trials": trials}
    return grid | {"accuracy": is_found.mean(axis=2).tolist(), "answer_loss": losses.mean(axis=2).tolist()}
