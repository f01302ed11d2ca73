"""A batch: rows of tokens, and named arrays beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ane_train.support.errors import Error


class SoftTargets(NamedTuple):
    """A teacher's view of a batch. A target's log-probability is then minus its divergence from that."""

    features: np.ndarray  # [rows, seq_len, the teacher's width]
    head: Any  # The runtime's `TeacherHead`, which takes them to logits.

    def only(self, rows: slice | list[int]) -> "SoftTargets":
        return SoftTargets(self.features[rows], self.head)


@dataclass(frozen=True, init=False)
class Batch:
    """The rows of one step. Any other keyword is an array with an entry for each row, for the objective."""

    tokens: np.ndarray  # int32 [rows, seq_len + 1]
    mask: np.ndarray | None  # bool [rows, seq_len], true where a target counts; None if all do
    # int32, shaped like `tokens`: a row's examples count from 1, and padding is 0. None unless packed.
    segments: np.ndarray | None
    examples: int  # How many begin in these rows. A pair counts once, and so does a window on a stream.
    soft_targets: SoftTargets | None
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
        soft_targets: SoftTargets | None = None,
        arrays: Mapping[str, np.ndarray] | None = None,
        parents: np.ndarray | None = None,
        token_types: np.ndarray | None = None,
        **named: np.ndarray | None,
    ) -> None:
        vars(self).update(soft_targets=soft_targets)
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
        soft = self.soft_targets and self.soft_targets.only(rows)
        return Batch(self.tokens[rows], mask, segments, parents=parents, token_types=types, soft_targets=soft)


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
        soft_targets=_stacked_soft_targets(batches),
        arrays={name: np.concatenate([batch.arrays[name] for batch in batches]) for name in first.arrays},
        parents=np.concatenate(parents) if parents else None,
        token_types=np.concatenate(list(types)) if has_types else None,
    )


def _stacked_soft_targets(batches: Sequence[Batch]) -> SoftTargets | None:
    if not (parts := [batch.soft_targets for batch in batches if batch.soft_targets]):
        return None
    if len(parts) < len(batches):
        raise Error("a step with weights cannot be folded with steps that learn from a teacher")
    return SoftTargets(np.concatenate([each.features for each in parts]), parts[0].head)
