"""Lays replies that a model has just written in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ane_train.data.batch import Batch
from ane_train.data.rows.packing import Packing


class Written(NamedTuple):
    """A prompt and a reply to it."""

    prompt: list[int]
    reply: list[int]
    arrays: Mapping[str, Sequence[float]] = {}
    """Each has a number for each token of the reply."""


@dataclass
class _Row:
    room: int
    by_prompt: dict[tuple[int, ...], list[Written]] = field(default_factory=dict)


def reply_batches(replies: Sequence[Written], rows: int, seq_len: int, packing: Packing) -> Iterator[Batch]:
    """Yields batches in which the replies' tokens are the targets. Each reply must fit in a row.

    As trees, a row holds each prompt once, and once what all the prompts begin with.
    """
    shared = 0
    if packing is Packing.TREES and replies:
        shared = _common_length([each.prompt[:-1] for each in replies])
    filled = _deal(replies, seq_len + 1, shared, packing)
    for first in range(0, len(filled), rows):
        yield _batch(filled[first : first + rows], rows, seq_len, shared, packing)


def _common_length(prompts: list[list[int]]) -> int:
    first, last = min(prompts), max(prompts)
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _deal(replies: Sequence[Written], capacity: int, shared: int, packing: Packing) -> list[_Row]:
    """Puts each reply in the first row that has room for it, trying those that have its prompt first."""
    rows: list[_Row] = []
    for each in replies:
        prompt, whole = tuple(each.prompt), len(each.prompt) - shared + len(each.reply)
        # A reply's segment begins with its prompt's last token, from which its first is predicted.
        places = [(row, len(each.reply) + 1) for row in rows if prompt in row.by_prompt]
        if packing is not Packing.TREES:
            places = []
        if packing:
            places += [(row, whole) for row in rows]
        row, cost = next((place for place in places if place[1] <= place[0].room), (None, whole))
        if row is None:
            rows.append(row := _Row(capacity - shared))
        assert cost <= row.room
        row.room -= cost
        row.by_prompt.setdefault(prompt, []).append(each)
    return rows


def _batch(filled: list[_Row], rows: int, seq_len: int, shared: int, packing: Packing) -> Batch:
    first = next(iter(filled[0].by_prompt.values()))[0]
    tokens = np.full((rows, seq_len + 1), first.prompt[0], np.int32)
    segments, parents = np.zeros_like(tokens), np.zeros_like(tokens)
    mask = np.zeros((rows, seq_len), bool)
    arrays = {name: np.zeros(mask.shape, np.float32) for name in first.arrays}
    examples = 0
    for index, row in enumerate(filled):
        end = 0
        for number, ids, parent, written in _segments(row, shared, packing is Packing.TREES):
            columns = slice(end, end := end + len(ids))
            tokens[index, columns], segments[index, columns], parents[index, columns] = ids, number, parent
            if written:
                targets = slice(end - 1 - len(written.reply), end - 1)
                mask[index, targets] = True
                examples += 1
                for name, array in arrays.items():
                    array[index, targets] = written.arrays[name]
    return Batch(
        tokens,
        mask,
        segments if packing else None,
        examples,
        arrays=arrays,
        parents=parents if packing is Packing.TREES else None,
    )


def _segments(row: _Row, shared: int, is_tree: bool) -> list[tuple[int, list[int], int, Written | None]]:
    """Gives each segment's number, its ids, the segment that it goes on from, and the reply that it holds."""
    segments: list[tuple[int, list[int], int, Written | None]] = []

    def add(ids: list[int], parent: int, written: Written | None = None) -> int:
        if not ids:
            return parent
        segments.append((len(segments) + 1, ids, parent, written))
        return len(segments)

    root = add(list(next(iter(row.by_prompt))[:shared]), parent=0)
    for prompt, replies in row.by_prompt.items():
        own = len(prompt) - 1 if is_tree else 0
        stem = add(list(prompt[shared:own]), root)
        for each in replies:
            add(each.prompt[own:] + each.reply, stem, each)
    return segments
