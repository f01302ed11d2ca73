"""Lets an option hold a Python function, which a run's files know only by its name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ane_train.support.checks import ValueKind, several, text

IN_PYTHON = "python:"


class NamedFunction(str):
    """A function's name, with the function beside it."""

    function: Callable[..., Any]

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Makes a copy the bare name, since a function may hold anything, a whole model included."""
        return str, (str.__str__(self),)


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # that of a functools.partial
    return str(getattr(function, "__name__", type(function).__name__))


def _named(value: Any) -> str:
    if isinstance(value, NamedFunction):
        return value
    if not callable(value):
        return str(text("").convert(value))
    named = NamedFunction(IN_PYTHON + name_of(value))
    named.function = value
    return named


FUNCTIONS = replace(several(ValueKind("", "NAME", _named)), expected="one or more names or functions")
