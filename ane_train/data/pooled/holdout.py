"""Chooses the records to hold out: of each class its share, and never most of any class."""

from __future__ import annotations

import numpy as np

from ane_train.data.pooled.table import TextTable


def held_out(table: TextTable, records: np.ndarray, quota: int, barred_keys: np.ndarray) -> np.ndarray:
    """Gives up to `quota` of these records. Neither the seed nor the order of the records has a say."""
    groups = _groups(table, records, quota)
    groups = [each for each in groups if not np.isin(table.content_keys[each], barred_keys).any()]
    sizes = table.class_counts(records)
    spare, held = sizes // 2, list[int]()
    for group in _by_turns(table, groups, sizes):
        classes, counts = np.unique(np.concatenate([table.classes_of(r) for r in group]), return_counts=True)
        if len(held) + len(group) <= quota and (counts <= spare[classes]).all():
            spare[classes] -= counts
            held += group.tolist()
        if len(held) == quota:
            break
    return np.array(sorted(held), np.int64)


def _groups(table: TextTable, records: np.ndarray, quota: int) -> list[np.ndarray]:
    """Gives the records that must stay on one side of the split, in the random order of their hashes."""
    # A query that very many share is a task, and its records may be divided.
    _, group_of, sharing = np.unique(table.group_keys[records], return_inverse=True, return_counts=True)
    is_small = sharing[group_of] <= max(2, quota)
    keys = np.where(is_small, table.group_keys[records], table.content_keys[records])
    order = np.argsort(keys, kind="stable")
    return np.split(records[order], np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1)


def _by_turns(table: TextTable, groups: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
    """Orders the groups so that any first few have the classes in the proportions of the whole."""
    if not len(table.class_ids):
        return groups
    unclassed = int(np.count_nonzero(np.diff(table.class_bounds) == 0))
    sizes = np.append(sizes, max(1, unclassed))
    taken, turns = np.zeros(len(sizes)), []
    for group in groups:
        rarest = min(table.classes_of(group[0]), key=sizes.__getitem__, default=-1)
        turns.append((taken[rarest] + 0.5) / sizes[rarest])
        taken[rarest] += len(group)
    return [groups[index] for index in np.argsort(turns, kind="stable")]
