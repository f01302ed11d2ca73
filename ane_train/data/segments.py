"""Reads a batch's segments: where each token lies in its example, which tokens see it, and each reply."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ane_train.data.batch import Batch
from ane_train.support.errors import Error


class Segment(NamedTuple):
    """Neighbouring tokens of a row that have one number."""

    start: int
    stop: int
    path: list[slice]
    """The columns of the segments that it goes on from, and last its own."""


def segments_of(numbers: np.ndarray, parents: np.ndarray | None) -> Iterator[Segment]:
    """Yields a row's segments. One that has a parent must follow it, or another that goes on from it."""
    starts = np.flatnonzero(np.r_[True, numbers[1:] != numbers[:-1]]).tolist()
    path: list[slice] = []
    for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
        parent = 0 if parents is None else parents[start]
        while path and (not parent or numbers[path[-1].start] != parent):
            path = path[:-1]
        if parent and not path:
            raise Error(
                f"segment {numbers[start]} goes on from segment {parent}, so only segments that also do may "
                "lie between them, and that one must come first"
            )
        path = [*path, slice(start, stop)]
        yield Segment(start, stop, path)


def depths_and_ends(numbers: np.ndarray, parents: np.ndarray | None) -> np.ndarray:
    """Gives each token's position in its example, and the column before which all that see it lie."""
    depths, ends = found = np.zeros((2, len(numbers)), np.int64)
    for start, stop, path in segments_of(numbers, parents):
        depths[start:stop] = np.arange(stop - start) + sum(each.stop - each.start for each in path[:-1])
        for each in path:
            ends[each] = stop
    return found


def reply_numbers(batch: Batch) -> tuple[np.ndarray, int]:
    """Gives the reply to which each target belongs, and how many there are.

    A reply is a row, or in packed rows a segment that has a target.
    """
    mask = batch.full_mask
    if batch.segments is None:
        return np.arange(len(mask))[:, None] + np.zeros_like(mask), len(mask)
    starts = batch.segments[:, 1:] != batch.segments[:, :-1]
    starts[:, 0] = True
    numbers = np.zeros(mask.shape, np.int64)
    found, numbers[mask] = np.unique(np.cumsum(starts)[mask.ravel()], return_inverse=True)
    return numbers, len(found)


def unpacked_replies(batch: Batch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each reply's tokens with all that come before them, and the mask of their targets."""
    for row, (ids, mask) in enumerate(zip(batch.tokens, batch.full_mask, strict=True)):
        if batch.segments is None:
            yield ids, mask
            continue
        is_target = np.r_[False, mask]
        for start, stop, path in segments_of(batch.segments[row], batch.row_parents(row)):
            if is_target[start:stop].any():
                columns = np.r_[tuple(path)]
                yield ids[columns], is_target[columns][1:]


def reply_keys(batch: Batch) -> np.ndarray:
    """Hashes each reply with all before it. Runs store these, so the rule is part of their format."""
    digests = []
    for ids, mask in unpacked_replies(batch):
        counts = mask.tobytes()
        end = counts.rfind(1) + 1
        content = ids[: end + 1].astype("<i4").tobytes() + counts[:end]
        digests.append(hashlib.blake2b(content, digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<i8")


def reply_lengths(batch: Batch) -> np.ndarray:
    """Counts the targets of each reply."""
    numbers, count = reply_numbers(batch)
    return np.bincount(numbers[batch.full_mask], minlength=count)


def without_shared_prefixes(batch: Batch) -> Batch:
    """Packs the same targets, in the same order, into more rows in which each example is whole."""
    width, rows = batch.tokens.shape[1], list[np.ndarray]()
    filled = width
    replies = zip(unpacked_replies(batch), reply_lengths(batch), strict=True)
    for number, ((ids, mask), length) in enumerate(replies, 1):
        if filled + len(ids) > width:
            rows.append(np.zeros((3, width), np.int32))
            filled = 0
        tokens, is_target, segments = rows[-1][:, filled : filled + len(ids)]
        tokens[:], segments[:] = ids, number
        is_target[1 + np.flatnonzero(mask)[-length:]] = 1  # Any before those are its parents' own.
        filled += len(ids)
    tokens, is_target, segments = np.stack(rows, axis=1)
    return Batch(tokens, is_target[:, 1:].astype(bool), segments)
