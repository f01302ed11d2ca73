"""A batch: rows of tokens, and named arrays beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, init=False)
class Batch:
    """The rows of one step. Any other keyword is an array with an entry for each row, for the objective."""

    tokens: np.ndarray  # int32 [rows, seq_len + 1]
    mask: np.ndarray | None  # bool [rows, seq_len], true where a target counts; None if all do
    # int32, shaped like `tokens`: a row's examples count from 1, and padding is 0. None unless packed.
    segments: np.ndarray | None
    examples: int  # How many begin in these rows. A pair counts once, and so does a window on a stream.
    paired: bool  # Whether rows, or packed segments with targets, come in twos: chosen, then rejected.
    arrays: Mapping[str, np.ndarray]
    # Shaped like `segments`: the earlier segment from which each token's own goes on, or 0.
    parents: np.ndarray | None
    token_types: np.ndarray | None  # Shaped like `tokens`: 1 in the second text of a pair. None if all are 0.

    def __init__(
        self,
        tokens: np.ndarray,
        mask: np.ndarray | None,
        segments: np.ndarray | None = None,
        examples: int = 0,
        paired: bool = False,
        *,
        arrays: Mapping[str, np.ndarray] | None = None,
        parents: np.ndarray | None = None,
        token_types: np.ndarray | None = None,
        **named: np.ndarray | None,
    ) -> None:
        given = {name: array for name, array in named.items() if array is not None}
        vars(self).update(tokens=tokens, mask=mask, segments=segments, examples=examples, paired=paired)
        vars(self).update(arrays={**(arrays or {}), **given}, parents=parents, token_types=token_types)

    @property
    def targets(self) -> int:
        return self.tokens[:, 1:].size if self.mask is None else int(np.count_nonzero(self.mask))

    @property
    def full_mask(self) -> np.ndarray:
        """The mask as an array, even where every target counts."""
        return np.ones(self.tokens[:, 1:].shape, bool) if self.mask is None else self.mask

    def row_parents(self, row: int) -> np.ndarray | None:
        return None if self.parents is None else self.parents[row]

    def only(self, rows: slice | list[int]) -> "Batch":
        """Gives some rows as a device needs them, without what is for the objective."""
        mask, segments, parents, types = (
            None if x is None else x[rows] for x in (self.mask, self.segments, self.parents, self.token_types)
        )
        return Batch(self.tokens[rows], mask, segments, parents=parents, token_types=types)


def stacked(batches: Sequence[Batch]) -> Batch:
    """Gives one batch with the rows of all these, which come from one data set."""
    first = batches[0]
    if len(batches) == 1:
        return first
    has_mask = any(batch.mask is not None for batch in batches)
    segments = [batch.segments for batch in batches if batch.segments is not None]
    parents = [batch.parents for batch in batches if batch.parents is not None]
    has_types = any(batch.token_types is not None for batch in batches)
    types = (np.zeros_like(each.tokens) if each.token_types is None else each.token_types for each in batches)
    return Batch(
        np.concatenate([batch.tokens for batch in batches]),
        np.concatenate([batch.full_mask for batch in batches]) if has_mask else None,
        np.concatenate(segments) if segments else None,
        sum(batch.examples for batch in batches),
        first.paired,
        arrays={name: np.concatenate([batch.arrays[name] for batch in batches]) for name in first.arrays},
        parents=np.concatenate(parents) if parents else None,
        token_types=np.concatenate(list(types)) if has_types else None,
    )
