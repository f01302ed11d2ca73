"""A data set's prompts, for training in which the model writes the replies itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from fractions import Fraction
from math import ceil
from typing import Any, NamedTuple

from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.mixture import Source, take_turn
from ane_train.data.rows.shuffle import draw, shuffled
from ane_train.support.errors import Error


class Prompt(NamedTuple):
    """What the model is fed, and what its record says beside that."""

    ids: list[int]
    fields: dict[str, Any]
    """Those of `prompt_fields`. It is empty for an example that has a reply."""
    reply: list[int] = []  # noqa: RUF012  (nothing changes it)
    """The ids of the example's last reply, or a stop token in place of one."""


class Prompts:
    """The prompts of some sources. For an example that has a reply, that is all before its last one."""

    def __init__(self, sources: Sequence[Source], seed: int = 0) -> None:
        self._parts, self._seed = list(map(_examples_of, sources)), seed
        sizes = [Fraction(part.size) for part in self._parts]
        weights = [source.weight or size for source, size in zip(sources, sizes, strict=True)]
        self._shares = [weight / sum(weights) for weight in weights]
        leader = self._shares.index(max(self._shares))
        self.per_epoch = ceil(sizes[leader] / self._shares[leader])
        self._step: int | None = None

    def in_steps_of(self, count: int) -> Prompts:
        """Gives the same prompts to a reader that takes only the first few of every `count`."""
        thinned = copy(self)
        thinned._step = count
        return thinned

    def __iter__(self) -> Iterator[Prompt]:
        """Yields each prompt once, in a fixed, random order."""
        for part in self._parts:
            yield from (_prompt(part, shuffled(index, part.size, key=0)) for index in range(part.size))

    def training(self, first: int, count: int) -> list[Prompt]:
        """Gives part of an endless run of prompts. Runs resume in this order, so it may never change."""
        prompts = []
        if self._step:
            first = first // count * self._step
        for number in range(first, first + count):
            source, turn = take_turn(number, self._shares)
            part = self._parts[source]
            epoch, index = divmod(turn, part.size)
            prompts.append(_prompt(part, shuffled(index, part.size, draw(self._seed + source, epoch))))
        return prompts


def _examples_of(source: Source) -> ExampleRows:
    if not isinstance(source.part, ExampleRows) or source.part.divisible.any():
        raise Error(f"the model is to write replies to prompts, and {source.name} has plain text")
    return source.part


def _prompt(part: ExampleRows, index: int) -> Prompt:
    ids, reply = part.last_reply(index)
    return Prompt(ids, part.fields(index), reply)
