"""The rewards that need no code. Each gives 1 or 0 for what a reply says after any thought."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, NoReturn

from ane_train.data.tokens.thoughts import END_THINK, THINK
from ane_train.support.errors import Error

EXACT_MATCH, FINAL_NUMBER, JSON, REGEX = NAMES = ("exact-match", "final-number", "json", "regex")

# A comma joins only groups of three digits, and a hyphen after a word or a number is no minus.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_EXPONENT = r"[eE][-+]?\d{1,3}(?!\w)"
_NUMBER = re.compile(rf"((?:(?<![\w)])-\$?)?(?:{_DIGITS})(?:{_EXPONENT})?)(?:/(\d+))?")
# A decimal comma, or thousands set apart by points, spaces or apostrophes: each reads as several numbers.
_OTHER_SPELLING = re.compile(r"-?(?:\d+,\d+|\d{1,3}(?:[.'\s]\d{3})+(?:[.,]\d+)?)")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


class BuiltIn(NamedTuple):
    """A test of a reply's text, given the answers of its record."""

    passes: Callable[[str, list[str]], bool]
    lacks: Callable[[list[str]], str | None] = lambda _: None
    """Says what a record with these answers is missing, if the test cannot be run on it."""


def built_in(name: str) -> BuiltIn | None:
    """Gives the reward that `--reward` names, if it is one of these."""
    kind, _, pattern = name.partition(":")
    if kind == REGEX:
        compiled = _compiled(pattern)
        return BuiltIn(lambda text, _: bool(compiled.search(text)))
    return {
        EXACT_MATCH: BuiltIn(lambda text, answers: text in answers, _lacks_answer),
        FINAL_NUMBER: BuiltIn(_has_final_number, _lacks_number),
        JSON: BuiltIn(lambda text, _: _is_json(text)),
    }.get(name)


def after_thought(reply: str) -> str:
    """Gives what a reply says in the end. One that is cut off in its thought says nothing."""
    said = reply.rpartition(END_THINK)[2].strip()
    return "" if said.startswith(THINK) else said


def final_number(text: str) -> Fraction | None:
    """Gives the last number of a text, which may be a fraction, in LaTeX too."""
    plain = _LATEX_FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-")
    if not (numbers := _NUMBER.findall(plain)):
        return None
    above, below = (re.sub("[,$]", "", each) for each in numbers[-1])
    try:
        return Fraction(above) / int(below or 1)
    except (ValueError, ZeroDivisionError):  # Python reads only so many digits.
        return None


def _has_final_number(text: str, answers: list[str]) -> bool:
    return (number := final_number(text)) is not None and number in map(final_number, answers)


def _lacks_answer(answers: list[str]) -> str | None:
    if answers:
        return None
    return 'has no "answer"'


def _lacks_number(answers: list[str]) -> str | None:
    if answers and all(final_number(each) is None for each in answers):
        return f"has no number in its answer, {answers[0]!r:.60}"
    for answer in answers:
        if _OTHER_SPELLING.fullmatch(answer) and len(numbers := _NUMBER.findall(answer)) > 1:
            return (
                f"has the answer {answer!r:.60}, whose last number is {numbers[-1][0]}; write a number as "
                "in 1234.5, or use exact-match"
            )
    return _lacks_answer(answers)


def _is_json(text: str) -> bool:
    """Takes only an object or a list, or a model could earn the reward with any number."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def _compiled(pattern: str) -> re.Pattern[str]:
    if not pattern:
        raise Error(r"--reward regex needs its pattern, as in --reward 'regex:^\d+$'")
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise Error(f"--reward regex: {pattern!r} is no regular expression: {error}") from None
