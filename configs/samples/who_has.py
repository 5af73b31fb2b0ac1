"""A small task with a checkable answer: three people have one thing each, and the model must say who has which.

`correct` is the reward function of configs/smollm2_grpo.yaml. Run as a script, this file prints who_has.jsonl.
"""

import json
import random
import re

NAMES = "Ann", "Tom", "Bob", "Sam", "Kim", "Joe"
THINGS = "cat", "dog", "fish", "bird", "book", "ship", "hat", "ball", "cup", "key", "map", "pen"


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Gives 1 if the first name in a completion is the right one. `answer` is a column of the records."""
    found = (re.search("|".join(NAMES), completion) for completion in completions)
    return [float(bool(name and name[0] == right)) for name, right in zip(found, answer, strict=True)]


def record(rng: random.Random) -> dict[str, str]:
    owners = dict(zip(rng.sample(THINGS, 3), rng.sample(NAMES, 3), strict=True))
    facts = " ".join(f"{name} has a {thing}." for thing, name in owners.items())
    thing = rng.choice(list(owners))
    return {"prompt": f"{facts}\nQ: Who has the {thing}?\nA:", "answer": owners[thing]}


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(256):
        print(json.dumps(record(rng)))
