"""Messages name options by their flags. Outside a command, this turns those into Python's keywords."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ane_train.support.keywords import GenerateKeywords, TrainingKeywords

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


def for_reader(message: str) -> str:
    """Words a message for its reader: `--seq-len 64` in a command, and `seq_len=64` in Python."""
    return message if _in_command or "--" not in message else _FLAG.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    name, following = (match[1] or "").replace("-", "_"), match[2] or ""
    if name.startswith("no_") and name[3:] in _keywords():
        return f"{name[3:]}=False{following}"
    if not (kind := _keywords().get(name)):
        return match[0]
    word = following.strip()
    if kind in (bool, bool | None):
        return name + following if word == "must" else f"{name}=True{following}"
    if "=" in word:
        roles = ", ".join('"{}": "{}"'.format(*each.split("=")) for each in word.split())
        return f"{name}={{{roles}}}"
    if word in _choices(kind) or (name == "avoid" and ("-" in word or word == "tiles")):
        return f'{name}="{word}"'
    return f"{name}={word.replace(',', '')}" if word[:1].isdigit() else name + following


@cache
def _keywords() -> dict[str, Any]:
    """Gives the type of each flag that Python has as a keyword or an argument."""
    arguments = {"model": str, "data": str, "exact_match": bool}
    return get_type_hints(GenerateKeywords) | get_type_hints(TrainingKeywords) | arguments


def _choices(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(word for each in get_args(kind) for word in _choices(each))
