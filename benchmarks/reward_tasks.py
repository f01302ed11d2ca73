"""Three made-up tasks for training on rewards, and their rewards as functions for TRL."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from random import Random
from typing import Any

from tasks import CITIES, NAMES

Record = dict[str, Any]

TRAINING, HELD_OUT = 160, 32

THINGS = ("soup", "hotel", "film", "phone", "course", "train", "novel", "sofa", "concert", "dentist", "game")
OPINIONS = {
    "positive": (
        "was wonderful",
        "made my day",
        "is worth every penny",
        "beat all my hopes",
        "never let me down",
    ),
    "negative": (
        "was dreadful",
        "ruined my day",
        "is a waste of money",
        "left me annoyed",
        "never worked well",
    ),
}
OPENINGS = ("The", "Honestly, this", "I must say that the", "In the end the")


def sentiment(random: Random) -> Record:
    """Has a right answer. Always giving the same one earns about a half."""
    answer = random.choice(list(OPINIONS))
    review = f"{random.choice(OPENINGS)} {random.choice(THINGS)} {random.choice(OPINIONS[answer])}."
    question = f"Review: {review}\nIs this review positive or negative? Answer with one word:"
    return {"prompt": [{"role": "user", "content": question}], "answer": answer}


def sums(random: Random) -> Record:
    """Has a right answer that a small model does not always know."""
    first, second = random.randint(2, 49), random.randint(2, 49)
    return {"prompt": [{"role": "user", "content": f"What is {first} + {second}?"}], "answer": first + second}


def as_json(random: Random) -> Record:
    """Asks for a format, which many replies can have."""
    fact = f"{random.choice(NAMES)} is {random.randint(20, 69)} and lives in {random.choice(CITIES)}."
    return {"prompt": [{"role": "user", "content": f"{fact} Put this in JSON."}]}


def exact_match(completions: list[list[Record]], answer: list[str], **_: Any) -> list[float]:
    return [float(reply[0]["content"].strip() == own) for reply, own in zip(completions, answer, strict=True)]


def final_number(completions: list[list[Record]], answer: list[int], **_: Any) -> list[float]:
    found = (re.findall(r"\d+(?:\.\d+)?", reply[0]["content"]) for reply in completions)
    return [float(bool(each) and float(each[-1]) == own) for each, own in zip(found, answer, strict=True)]


def is_json(completions: list[list[Record]], **_: Any) -> list[float]:
    def parses(text: str) -> bool:
        try:
            return isinstance(json.loads(text), dict | list)
        except ValueError:
            return False

    return [float(parses(reply[0]["content"])) for reply in completions]


TASKS: dict[str, tuple[Callable[[Random], Record], Callable[..., list[float]]]] = {
    "exact-match": (sentiment, exact_match),
    "final-number": (sums, final_number),
    "json": (as_json, is_json),
}
"""By the name of our built-in reward."""


def splits(name: str) -> tuple[list[Record], list[Record]]:
    """Gives the records to train on and those to hold out, no two of which are the same."""
    random, records = Random(0), dict[str, Record]()
    while len(records) < TRAINING + HELD_OUT:
        record = TASKS[name][0](random)
        records[json.dumps(record)] = record
    every = list(records.values())
    return every[:TRAINING], every[TRAINING:]
