"""Calls one of the user's reward functions as TRL does, and checks what it gives."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ane_train.data.records.forms import folded
from ane_train.support.errors import Error
from ane_train.support.wording import counted, summarise
from ane_train.training.rewards.files import describe

ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

Columns = Mapping[str, list[Any]]
"""Each has an entry for each reply."""


class RewardFunction:
    """A function that takes lists by keyword, and gives a number or None for each reply."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        self._loop: asyncio.AbstractEventLoop | None = None
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._needs = [each.name for each in named if each.default is each.empty]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._takes = {each.name for each in named}
        self._spelled: dict[str, str] = {}
        """The column for each parameter that the data spells in another way."""

    def match(self, columns: Collection[str]) -> None:
        """Finds each parameter's column, in any case, and refuses data that lacks one which is needed."""
        by_folded = {folded(column): column for column in columns}
        unmatched = self._takes.difference(ALWAYS_GIVEN, columns)
        self._spelled = {name: by_folded[folded(name)] for name in unmatched if folded(name) in by_folded}
        for name in self._needs:
            if name in unmatched and name not in self._spelled:
                raise Error(
                    f"the reward {self.name} has a parameter {name}, and nothing of that name is given to "
                    f"it. It gets lists: {summarise(['prompts', 'completions', *columns], 12)}"
                )

    def __call__(self, columns: Columns, others: Mapping[str, Any], places: Sequence[str]) -> np.ndarray:
        """Gives each reply's reward, with NaN where the function says that it does not apply."""
        try:
            given = self._call(columns, others)
        except (Exception, SystemExit) as error:
            where = self._first_failure(columns, others, places) or summarise([*dict.fromkeys(places)])
            raise Error(f"the reward {self.name} failed on {where}: {describe(error)}") from error
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, list | tuple) or len(given) != len(places):
            found = counted(len(given), "reward") if isinstance(given, list | tuple) else f"{given!r:.60}"
            raise Error(
                f"the reward {self.name} gave {found} for {len(places)} replies; it must give a list with a "
                "number for each"
            )
        return np.array([self._checked(each, place) for each, place in zip(given, places, strict=True)])

    def _call(self, columns: Columns, others: Mapping[str, Any]) -> Any:
        keywords = {**copy.deepcopy(dict(columns)), **others}  # The function may change what it is given.
        keywords |= {name: keywords[column] for name, column in self._spelled.items()}
        if not self._takes_any:
            keywords = {name: item for name, item in keywords.items() if name in self._takes}
        result = self._function(**keywords)
        return self._awaited(result) if inspect.isawaitable(result) else result

    def _awaited(self, result: Awaitable[Any]) -> Any:
        """Waits in a thread, as a notebook's own has a running loop. Clients need one loop for all calls."""
        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, result).result()

    def _first_failure(self, columns: Columns, others: Mapping[str, Any], places: Sequence[str]) -> str:
        """Finds the record at fault, by calling the function on each record's replies alone."""
        for place in dict.fromkeys(places):
            own = [index for index, each in enumerate(places) if each == place]
            try:
                self._call({name: [items[at] for at in own] for name, items in columns.items()}, others)
            except (Exception, SystemExit):
                return place
        return ""

    def _checked(self, reward: Any, place: str) -> float:
        if reward is None:
            return math.nan
        is_number = hasattr(reward, "__float__") and math.prod(getattr(reward, "shape", ())) == 1
        if not is_number or not abs(float(reward)) < 1e30:
            raise Error(
                f"the reward {self.name} gave {reward!r:.60} on {place}; it must give a finite number, or "
                "None where it does not apply"
            )
        return float(reward)
