"""Copies mapped weights out of their files by reading, which touches none of the mapping's pages.

macOS takes a mapped page back only when it runs short of memory, whatever it is advised. A buffer that is
read into has one size on every system, and a read that fails is an error where a page would be a signal.
See `vm_map_behavior_set` in github.com/apple-oss-distributions/xnu: MADV_DONTNEED only deactivates pages.
"""

from __future__ import annotations

import bisect
import mmap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ane_train.model import pages
from ane_train.model.mapped import MappedFile, file_of
from ane_train.model.quantized import Matrix, QuantizedWeight, Weight, arrays_of
from ane_train.model.stacked import StackedWeight

Stored = TypeVar("Stored", bound=Weight)

READ_BYTES = 8 << 20
"""The most in one read."""


class _Extent(NamedTuple):
    """The addresses of a stretch of a mapping, and where its copy begins in the buffer."""

    file: MappedFile
    low: int
    high: int
    place: int


class FileCopy:
    """The layout of some weights in one buffer of `nbytes`. Those that are in no file stay where they are."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._extents: list[_Extent] = []
        self.nbytes = 0
        arrays = (array for weight in weights.values() for array in arrays_of(weight) if array.size)
        found = [(*byte_bounds(array), file) for array in arrays if (file := file_of(array)) is not None]
        for low, high, file in sorted(found, key=lambda each: each[0]):
            last = self._extents[-1] if self._extents else None
            if last and last.file is file and low <= last.high + mmap.PAGESIZE:
                extent = self._extents.pop()._replace(high=max(high, last.high))
            else:
                # macOS reads straight into a buffer only if that is aligned as the file is.
                extent = _Extent(file, low, high, self.nbytes + (low - self.nbytes) % mmap.PAGESIZE)
            self._extents.append(extent)
            self.nbytes = extent.place + extent.high - extent.low

    @property
    def files(self) -> list[MappedFile]:
        return list({id(each.file): each.file for each in self._extents}.values())

    @property
    def read_bytes(self) -> int:
        return sum(each.high - each.low for each in self._extents)

    def new_buffer(self) -> np.ndarray:
        """Gives memory for the copy that begins at a page."""
        memory = np.empty(self.nbytes + mmap.PAGESIZE, np.uint8)
        return memory[-memory.ctypes.data % mmap.PAGESIZE :][: self.nbytes]

    def reads(self, buffer: np.ndarray) -> Iterator[Callable[[], None]]:
        """Yields the reads that fill the buffer. Any threads may make them, in any order."""
        for file, low, high, place in self._extents:
            for done in range(0, high - low, READ_BYTES):
                size = min(READ_BYTES, high - low - done)
                yield partial(file.read_into, low + done, buffer[place + done : place + done + size])

    def weights_in(self, buffer: np.ndarray) -> dict[str, Weight]:
        """Gives the weights as views of the filled buffer, unless a file has changed meanwhile."""
        for file in self.files:
            file.check_unchanged()
        lows = [each.low for each in self._extents]

        def view(array: np.ndarray) -> np.ndarray:
            if not array.size or file_of(array) is None:
                return array
            extent = self._extents[bisect.bisect_right(lows, array.ctypes.data) - 1]
            offset = extent.place + array.ctypes.data - extent.low
            return np.ndarray(array.shape, array.dtype, buffer, offset, array.strides)

        return {name: _with_arrays(weight, view) for name, weight in self._weights.items()}


def read(weight: Stored) -> Stored:
    """Gives a copy in memory of a mapped weight, or of some of its rows. Any other is given back."""
    copy = FileCopy({"": weight})
    if not copy.nbytes:
        return weight
    for fill in copy.reads(buffer := copy.new_buffer()):
        fill()
    return cast(Stored, copy.weights_in(buffer)[""])


def read_rows(table: Weight, rows: np.ndarray) -> Weight:
    """Gives `table[rows]`, and reads only those rows of a mapped table."""
    wanted, places = np.unique(rows, return_inverse=True)

    def gather(array: np.ndarray) -> np.ndarray:
        file = file_of(array)
        if file is None or not array.flags.c_contiguous:
            return np.asarray(array[rows])
        found = np.empty((len(wanted), *array.shape[1:]), array.dtype)
        low, high = byte_bounds(array)
        read_row = file.read_into if pages.edited(pages.covering(low, high)).any() else file.read_unedited
        for row, out in zip(wanted.tolist(), found.view(np.uint8), strict=True):
            read_row(low + row * len(out), out)
        file.check_unchanged()
        return np.asarray(found[places])

    return _with_arrays(table, gather)


def _with_arrays(weight: Weight, change: Callable[[np.ndarray], np.ndarray]) -> Weight:
    if isinstance(weight, StackedWeight):
        bands = (tuple(cast(Matrix, _with_arrays(each, change)) for each in band) for band in weight.bands)
        return replace(weight, bands=tuple(bands))
    if not isinstance(weight, QuantizedWeight):
        return change(weight)
    codes, scales, biases = map(change, arrays_of(weight))
    return replace(weight, codes=codes, scales=scales, biases=biases)
