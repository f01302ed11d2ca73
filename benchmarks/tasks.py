"""Three made-up tasks for fine-tuning. Their chats are short, and follow from a seed."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Any

Chat = dict[str, Any]
Exchange = tuple[str, str, str]
"""The system turn, the user's turn and the reply."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 32

NAMES = ("Ada", "Omar", "Mei", "Ivan", "Lucy", "Tom", "Sara", "Hugo", "Nina", "Raj", "Eva", "Leo", "Kim")
JOBS = ("nurse", "pilot", "baker", "lawyer", "farmer", "dentist", "painter", "driver", "singer", "judge")
CITIES = ("Oslo", "Lima", "Rome", "Cairo", "Boston", "Dublin", "Madrid", "Sydney", "Berlin", "Seoul")
TABLES = {
    "books": ("price", "pages", "year"),
    "cars": ("price", "speed", "weight"),
    "players": ("age", "score", "height"),
    "hotels": ("rating", "price", "size"),
    "rivers": ("length", "depth", "width"),
}
TEAMS = {
    "amber": (("invoice", "refund", "payment", "bill", "receipt", "discount"), ("is wrong", "is missing")),
    "blue": (("password", "login", "username", "profile", "account", "email"), ("is wrong", "is broken")),
    "green": (("parcel", "order", "package", "delivery", "shipment", "box"), ("is missing", "is late")),
    "red": (("screen", "battery", "keyboard", "cable", "charger", "camera"), ("is broken", "is missing")),
}


def extraction(random: Random) -> Exchange:
    name, job, city = (random.choice(each) for each in (NAMES, JOBS, CITIES))
    age = random.randint(20, 69)
    sentence = random.choice(
        [
            f"{name}, {age}, is a {job} in {city}.",
            f"In {city} lives {name}, a {job} aged {age}.",
            f"The {job} {name} turned {age} in {city}.",
            f"At {age}, {name} left for {city} as a {job}.",
        ]
    )
    return "Extract.", sentence, f"city={city}; job={job}; age={age}; name={name}"


def queries(random: Random) -> Exchange:
    table = random.choice(list(TABLES))
    column, number = random.choice(TABLES[table]), random.randint(2, 9)
    word, sign = random.choice([("over", ">"), ("above", ">"), ("under", "<"), ("below", "<")])
    end, order = random.choice([("Top", " DESC"), ("Best", " DESC"), ("Bottom", ""), ("Last", "")])
    where = f"FROM {table} WHERE {column} {sign} {number}"
    question, query = random.choice(
        [
            (f"Show {table} with {column} {word} {number}", f"* {where}"),
            (f"How many {table} have {column} {word} {number}?", f"COUNT(*) {where}"),
            (f"Mean {column} of {table} if {word} {number}", f"AVG({column}) {where}"),
            (
                f"{end} {number} {table} by {column}",
                f"* FROM {table} ORDER BY {column}{order} LIMIT {number}",
            ),
        ]
    )
    return "Query.", question, f"SELECT {query}"


def routing(random: Random) -> Exchange:
    """One label in ten is drawn at random, so a model that learns its examples by heart does worse."""
    team = random.choice(list(TEAMS))
    thing, trouble = map(random.choice, TEAMS[team])
    start = random.choice(["My", "The", "Our", "Hi, my", "Help, the"])
    label = team if random.random() < 0.9 else random.choice(list(TEAMS))
    return "Route.", f"{start} {thing} {trouble}", label


TASKS: dict[str, tuple[Callable[[Random], Exchange], int]] = {
    "extraction": (extraction, 24),
    "queries": (queries, 60),
    "routing": (routing, 150),
}
"""Each with its number of training examples."""


def splits(task: str, size: int | None = None) -> dict[str, list[Chat]]:
    """No question occurs twice."""
    (make, usual_size), random = TASKS[task], Random(task)
    chats: dict[str, Chat] = {}
    while len(chats) < HELD_OUT + (size or usual_size):
        exchange = make(random)
        turns = zip(("system", "user", "assistant"), exchange, strict=True)
        chats.setdefault(exchange[1], {"messages": [{"role": role, "content": text} for role, text in turns]})
    ordered = list(chats.values())
    return {"train": ordered[HELD_OUT:], "validation": ordered[:HELD_OUT]}
