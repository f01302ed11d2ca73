"""Two ranks as threads of one process."""

import threading

import numpy as np

from ane_train.parallel.ranks import Ranks


class _ThreadRank(Ranks):
    size = 2

    def __init__(self, rank, slots, barrier):
        self.rank, self._slots, self._barrier = rank, slots, barrier

    def gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        both = list(self._slots)
        self._barrier.wait()
        return both

    def maximum(self, array):
        return np.maximum(*self.gather(array))

    def total(self, array):
        return np.add(*self.gather(array.copy()))

    def start_sum(self, array):
        array[...] = self.total(array)


def two_ranks():
    slots, barrier = [None, None], threading.Barrier(2, timeout=60)
    return [_ThreadRank(rank, slots, barrier) for rank in (0, 1)]
