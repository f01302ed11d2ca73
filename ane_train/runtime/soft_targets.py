"""The KL divergence between a teacher's logits and a student's, with its gradient, on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ane_train.model import mapped
from ane_train.model.quantized import Weight
from ane_train.runtime.streaming import BLOCK_VALUES
from ane_train.runtime.surfaces import to_float32
from ane_train.runtime.token_rows import Block, TokenRows
from ane_train.support import native

T = TypeVar("T")

BAND_VALUES = 1 << 16
"""The logits that a thread works on at once. Its few arrays of that size stay in the cache."""


@dataclass(frozen=True, eq=False)
class TeacherHead:
    """Turns a teacher's features into its logits. Both models' softmaxes are over the first `outputs` ids."""

    table: Weight
    outputs: int
    scale: float = 1.0
    cap: float = 0.0
    trained_rows: TokenRows | None = None
    """The rows that its adapter has in place of the table's, or after them."""
    is_reverse: bool = False
    """Whether the divergence is KL(student || teacher), and not KL(teacher || student)."""

    def own_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Gives the ids and the values of the trained rows that enter the softmax."""
        if not (rows := self.trained_rows):
            return np.zeros(0, np.int64), np.zeros((0, self.table.shape[1]), np.float32)
        return rows.ids[rows.ids < self.outputs], rows.values[rows.ids < self.outputs]

    def multiply(self, features: np.ndarray, out: np.ndarray) -> None:
        """Takes [targets, width] to logits before the cap, [outputs, targets]. The table stays as stored."""
        table, features = self.table[: self.outputs], np.asarray(features, np.float32)
        block = np.empty((max(1, BLOCK_VALUES // table.shape[1]), table.shape[1]), np.float32)
        for start in range(0, len(table), len(block)):
            stored = table[start : start + len(block)]
            values = to_float32(stored, block[: len(stored)])
            native.gemm(values, features, out[start : start + len(stored)], False, True, self.scale)
        mapped.check_all([self.table])  # A file that was cut short reads as zeros.
        ids, values = self.own_rows()
        out[ids] = self.scale * values @ features.T


class _Band(NamedTuple):
    """Some rows of both models' logits, with the places for the gradient of the student's."""

    student: np.ndarray
    teacher: np.ndarray
    halves: np.ndarray | None
    floats: np.ndarray | None


class Divergence:
    """Compares the student's logits, in `blocks`, with the teacher's. Each column is one target."""

    def __init__(self, blocks: Sequence[Block], cap: float, head: TeacherHead, logits: np.ndarray) -> None:
        self._cap, self._head = cap, head
        self._shared, self._others = _cut_at(blocks, head.outputs)
        self._bands = list(_bands(self._shared, logits))
        self._student_sums = _log_sums([each[0] for each in self._shared], cap)
        self._teacher_sums = _log_sums([logits], head.cap)
        self.values: np.ndarray = np.sum(self._over_bands(self._sum), axis=0, dtype=np.float64).astype("f4")
        """Each target's divergence, in nats."""

    def write_gradient(self, weights: np.ndarray, scale: float) -> float:
        """Gives the blocks the gradient of (weights * values).sum(), and returns the peak of the halves.

        Those get it times `scale`.
        """

        def write(band: _Band) -> float:
            gradient = self._gradient(band)
            gradient *= weights
            if band.floats is not None:
                band.floats[...] = gradient
            return 0.0 if band.halves is None else native.stage(gradient, band.halves, scale)

        for _, *places in self._others:
            for place in (each for each in places if each is not None):
                place.fill(0)
        return max(self._over_bands(write))

    def _sum(self, band: _Band) -> np.ndarray:
        student, teacher = self._log_probabilities(band)
        own, other = (student, teacher) if self._head.is_reverse else (teacher, student)
        np.subtract(own, other, out=other)
        return np.asarray(np.einsum("vt,vt->t", np.exp(own, out=own), other))

    def _gradient(self, band: _Band) -> np.ndarray:
        student, teacher = self._log_probabilities(band)
        slopes = 1 - np.square((student + self._student_sums) / self._cap) if self._cap else None
        if self._head.is_reverse:
            gradient: np.ndarray = np.subtract(student, teacher, out=teacher)
            gradient -= self.values
            gradient *= np.exp(student, out=student)
        else:
            gradient = np.exp(student, out=student)
            gradient -= np.exp(teacher, out=teacher)
        return gradient if slopes is None else gradient * slopes

    def _log_probabilities(self, band: _Band) -> tuple[np.ndarray, np.ndarray]:
        return (
            _normalised(band.student, self._cap, self._student_sums),
            _normalised(band.teacher, self._head.cap, self._teacher_sums),
        )

    def _over_bands(self, work: Callable[[_Band], T]) -> list[T]:
        """Gives the results in the bands' order, so that no sum depends on the number of threads."""

        def run(bands: Sequence[_Band]) -> list[T]:
            with np.errstate(all="ignore"):  # What is not finite shows in the loss, and in the peak.
                return [work(band) for band in bands]

        share = -(-len(self._bands) // native.thread_count())
        shares = [self._bands[at : at + share] for at in range(0, len(self._bands), share)]
        with ThreadPoolExecutor(len(shares)) as pool:
            return [result for results in pool.map(run, shares) for result in results]


def _normalised(logits: np.ndarray, cap: float, log_sums: np.ndarray) -> np.ndarray:
    values = to_float32(logits)
    if cap:
        values = cap * np.tanh(values / cap)
    values -= log_sums
    return values


def _log_sums(logits: Sequence[np.ndarray], cap: float) -> np.ndarray:
    """Gives the logarithm of each column's sum of exponentials, from the log-probability of its first row."""
    columns = logits[0].shape[1]
    first_rows, logprobs = np.zeros(columns, np.int32), np.zeros(columns, np.float32)
    blocks = [(each, None, None) for each in logits]
    native.cross_entropy_blocks(blocks, first_rows, np.ones(columns, np.float32), 1.0, logprobs, cap)
    with np.errstate(invalid="ignore"):
        return np.asarray(_normalised(logits[0][:1], cap, logprobs)[0])


def _cut_at(blocks: Sequence[Block], row: int) -> tuple[list[Block], list[Block]]:
    """Gives the blocks' rows before that one, and those from it on."""
    before, after = [], []
    for block in blocks:
        before.append(_part(block, slice(row)))
        after.append(_part(block, slice(row, None)))
        row = max(0, row - len(block[0]))
    return [each for each in before if len(each[0])], after


def _bands(blocks: Sequence[Block], teacher: np.ndarray) -> Iterator[_Band]:
    height = max(1, BAND_VALUES // teacher.shape[1])
    for block in blocks:
        for start in range(0, len(block[0]), height):
            student, halves, floats = _part(block, slice(start, start + height))
            yield _Band(student, teacher[start : start + len(student)], halves, floats)
        teacher = teacher[len(block[0]) :]


def _part(block: Block, rows: slice) -> Block:
    logits, halves, floats = block
    return logits[rows], None if halves is None else halves[rows], None if floats is None else floats[rows]
