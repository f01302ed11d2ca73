"""The sources of a data set, and the order in which training takes rows from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from ane_train.data.rows.examples import ExampleRows, Rows
from ane_train.data.rows.packing import PackedRows, Packing
from ane_train.data.rows.records import RecordRows
from ane_train.data.rows.streams import StreamRows
from ane_train.data.rows.trees import TreeRows

Part = ExampleRows | StreamRows | RecordRows
"""What a source gives to training, or to validation, before any packing."""


@dataclass(frozen=True)
class Source:
    """The rows that one source gives to training, or to validation."""

    name: str
    part: Part
    rows: Rows
    weight: Fraction | None
    """Its weight among the sources. With none, each of its rows or targets counts like any other's."""

    @classmethod
    def of(cls, name: str, part: Part, packing: Packing, weight: Fraction | None = None) -> Source:
        """Packs the part if that is asked for and it allows it."""
        if isinstance(part, ExampleRows) and part.are_prompts:
            packing = Packing.NONE  # Rows are made of the replies that are written to them.
        if packing is Packing.TREES and isinstance(part, ExampleRows):
            return cls(name, part, TreeRows(part), weight)
        if packing and isinstance(part, ExampleRows) and not part.paired:
            return cls(name, part, PackedRows(part), weight)
        return cls(name, part, part, weight)

    @property
    def unit(self) -> str:
        """What the size of its rows counts."""
        if isinstance(self.part, StreamRows):
            return "token"
        if self.part.are_prompts:
            return "prompt"
        return "pair" if self.part.paired else "example"


def shares_of(sources: Sequence[Source]) -> list[Fraction]:
    """Gives each source's share of the training rows."""
    weights = [source.weight or Fraction(source.rows.epoch_length) for source in sources]
    return [weight / sum(weights) for weight in weights]


def epoch_length(sources: Sequence[Source], shares: Sequence[Fraction]) -> int:
    """Counts the rows in which the source with the largest share, or the first such, is passed over once."""
    leader = shares.index(max(shares))
    return math.ceil(sources[leader].rows.epoch_length / shares[leader])


def take_turn(turn: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Gives the source whose turn this is, and how many turns that source has had before.

    Each source takes its turns at even distances among those that the sources before it have left. Runs
    resume in this order, so it may never change.
    """
    left, half = Fraction(1), Fraction(1, 2)
    for number, share in enumerate(shares[:-1]):
        before, after = (math.floor(turns * share / left + half) for turns in (turn, turn + 1))
        if after > before:
            return number, before
        turn, left = turn - before, left - share
    return len(shares) - 1, turn
