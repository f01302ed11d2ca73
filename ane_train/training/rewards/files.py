"""Loads a reward function from a user's Python file."""

from __future__ import annotations

import hashlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ane_train.support.cache import cache_folder, write_whole
from ane_train.support.errors import Error
from ane_train.support.wording import suggestion

SUFFIX = ".py"


def split_name(name: str) -> tuple[str, str] | None:
    """Gives the file and the function of FILE.py:NAME."""
    path, _, function = name.rpartition(":")
    return (path, function) if path.endswith(SUFFIX) and not name.startswith("regex:") else None


def anchored(name: str) -> str:
    """Gives a reward that the user has just named with an absolute path, and remembers that they did."""
    if not (parts := split_name(name)):
        return name
    path = os.path.abspath(os.path.expanduser(parts[0]))
    if os.path.isfile(path):
        write_whole(_consent(path), b"")
    return f"{path}:{parts[1]}"


def check_named_by_user(name: str) -> None:
    """Refuses a file that only a run's folder names, because that may have come from anyone."""
    if (parts := split_name(name)) and os.path.isfile(parts[0]) and not _consent(parts[0]).exists():
        raise Error(
            f"the run's reward is the program {parts[0]}, which has not been run here before; "
            f"if you trust it, give --reward {name}"
        )


class RewardFiles:
    """Runs each file once, however many of its functions are used."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def function(self, path: str, name: str) -> Callable[..., Any]:
        if path not in self._modules:
            self._modules[path] = _run_file(Path(path))
        functions = {key: item for key, item in vars(self._modules[path]).items() if callable(item)}
        if name not in functions:
            raise Error(f"--reward: {path} has no function {name}{suggestion(name, functions)}")
        return functions[name]


def describe(error: BaseException) -> str:
    """Words an exception of the user's code, with the last line of that code that it passed through."""
    package = str(Path(__file__).parents[2])
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith((package, "<frozen"))]
    own = [frame for frame in foreign if not frame.filename.startswith((sys.prefix, sys.base_prefix))]
    place = f" ({last.filename}, line {last.lineno})" if (last := next(reversed(own), None)) else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def _run_file(path: Path) -> ModuleType:
    module = ModuleType(f"reward_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise Error(f"--reward: {path} failed as it was loaded: {describe(error)}") from error
    return module


def _consent(path: str) -> Path:
    return cache_folder("rewards") / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
