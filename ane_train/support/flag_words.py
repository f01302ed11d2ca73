"""Messages name options by their flags. Outside a command, this turns those into Python's keywords."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple


class Keyword(NamedTuple):
    """What it takes to tell an option's value from the words that follow its flag."""

    is_switch: bool = False
    choices: tuple[str, ...] = ()


KEYWORDS: dict[str, Keyword] = {}
"""The options that Python has too. Each table of options adds its own."""

_in_command = False

# A suggested command, and the user's own text in quotes, stay as they are.
_KEPT = r"`[^`]*`|(?<!\w)'[^']*'|\"[^\"]*\""
_ROLES = r"(?: [a-z_]+=[\w-]+)+"
_NUMBER = r" \d(?:[\d,]*\d)?(?:\.\d+)?(?:e-?\d+)?(?![\w%])"
_FLAG = re.compile(rf"{_KEPT}|(?<![\w/=-])--([a-z][a-z-]*[a-z])(?![\w=])({_ROLES}|{_NUMBER}| [a-z][\w-]*)?")


@contextmanager
def naming_flags() -> Iterator[None]:
    """Leaves the flags in messages, in all threads, while a command runs."""
    global _in_command
    before, _in_command = _in_command, True
    try:
        yield
    finally:
        _in_command = before


def add_keywords(keywords: Mapping[str, Keyword]) -> None:
    for name, keyword in keywords.items():
        known = KEYWORDS.get(name, keyword)
        KEYWORDS[name] = keyword._replace(choices=(*known.choices, *keyword.choices))


def for_reader(message: str) -> str:
    """Words a message for its reader: `--seq-len 64` in a command, and `seq_len=64` in Python."""
    return message if _in_command or "--" not in message else _FLAG.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    name, following = (match[1] or "").replace("-", "_"), match[2] or ""
    if name.startswith("no_") and name[3:] in KEYWORDS:
        return f"{name[3:]}=False{following}"
    if not (keyword := KEYWORDS.get(name)):
        return match[0]
    word = following.strip()
    if keyword.is_switch:
        return f"{name}=True{following}"
    if "=" in word:
        roles = ", ".join('"{}": "{}"'.format(*each.split("=")) for each in word.split())
        return f"{name}={{{roles}}}"
    if word in keyword.choices:
        return f'{name}="{word}"'
    return f"{name}={word.replace(',', '')}" if word[:1].isdigit() else name + following
