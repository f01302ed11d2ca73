"""Weights that stay in their file, whose pages the system reads on demand and can drop again.

The mapping is copy-on-write: an edit changes this process's copy of a page, and never the file. Deleting the
file, or renaming another over it as an export does, changes nothing here. Writing into it does, so
`check_unchanged` looks for that: when the file's times change, it compares the contents' checksums.
A file that is cut short in the middle of a pass reads as zeros, until the next check refuses it.
"""

import errno
import fcntl
import math
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ane_train.model import pages
from ane_train.support import native
from ane_train.support.errors import WeightFileError

_BLOCK_VALUES = 1 << 23
_CHECKSUM_BYTES, _READ_BYTES = 1 << 24, 1 << 17
# Reading one byte can map this many around it, so a release reaches as far.
_FAULT_BYTES = 2 << 20


class MappedFile(mmap.mmap):
    """A whole file. It stays mapped for as long as any of its arrays lives."""

    _path: Path
    _descriptor: int
    _stamp: tuple[int, int, int]
    _checksums: list[int]
    _address: int
    _guard: native.MappingGuard

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_COPY)
            mapped._descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped._descriptor).atexit = False
        mapped._path, mapped._stamp = path, mapped._current_stamp()
        mapped._checksums = mapped._current_checksums()
        mapped._address = byte_bounds(np.frombuffer(mapped, np.uint8))[0]
        mapped._guard = native.MappingGuard(mapped._address, len(mapped))
        return mapped

    def array(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """Gives a tensor whose pages are given back when it is dropped, as an ordinary array's are."""
        flat = np.frombuffer(self, dtype, math.prod(shape), offset)
        weakref.finalize(flat, self._release, *byte_bounds(flat)).atexit = False
        return flat.reshape(shape)

    def read_into(self, address: int, out: np.ndarray) -> None:
        """Fills the bytes of `out` with what the mapping has at an address, edits included, from the file."""
        self.read_unedited(address, out)
        covered = pages.covering(address, address + len(out))
        for low, high in pages.runs(covered, pages.edited(covered)):
            first, end = max(low - address, 0), min(high - address, len(out))
            out[first:end] = np.frombuffer(self, np.uint8, end - first, address - self._address + first)

    def read_unedited(self, address: int, out: np.ndarray) -> None:
        """Does the same where the caller knows of no edits."""
        start, done = address - self._address, 0
        while done < len(out):
            try:
                count = os.preadv(self._descriptor, [out[done:].data], start + done)
            except OSError as error:
                raise self._unreadable(error.strerror) from None
            if not count:
                raise self._changed()
            done += count

    def bypass_cache(self) -> None:
        """Keeps what is read from now on out of macOS's cache, where it would push other memory out."""
        if sys.platform == "darwin":
            with suppress(OSError):  # The next read says what is wrong.
                fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)

    def check_unchanged(self) -> None:
        """Refuses a file that now has other contents, or that failed to give some when they were read."""
        try:
            stamp, has_faulted = self._current_stamp(), self._guard.has_faulted
            if stamp == self._stamp:
                if has_faulted:
                    raise self._unreadable(os.strerror(errno.EIO))
                return
            if has_faulted or stamp[0] != len(self) or self._current_checksums() != self._checksums:
                raise self._changed()
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        self._stamp = stamp

    def _changed(self) -> WeightFileError:
        return WeightFileError(
            f"{self._path} was changed while the model's weights were being read from it. Put it back as it "
            "was, or load the model again. New weights belong in another folder"
        )

    def _unreadable(self, cause: str | None) -> WeightFileError:
        return WeightFileError(
            f"the model's weights can no longer be read from {self._path}: {cause}. "
            "Check that its disk is connected and sound"
        )

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _current_checksums(self) -> list[int]:
        """Reads the file itself, since the mapping may hold edits and would keep its pages in memory."""

        def checksum_at(start: int) -> int:
            checksum = 0
            for offset in range(start, min(start + _CHECKSUM_BYTES, len(self)), _READ_BYTES):
                checksum = zlib.crc32(os.pread(self._descriptor, _READ_BYTES, offset), checksum)
            return checksum

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(checksum_at, range(0, len(self), _CHECKSUM_BYTES)))

    def _release(self, low: int, high: int) -> None:
        low = max(low // _FAULT_BYTES * _FAULT_BYTES, self._address)
        high = min(-(-high // _FAULT_BYTES) * _FAULT_BYTES, self._address + len(self))
        covered = pages.covering(low, high)
        # Linux drops the pages, edited ones too. macOS only puts them first in line to be taken back.
        droppable = ~pages.edited(covered) if sys.platform == "linux" else np.ones(len(covered), bool)
        for first, end in pages.runs(covered, droppable):
            self.madvise(mmap.MADV_DONTNEED, first - self._address, end - first)


def release_pages(array: np.ndarray) -> None:
    """Gives a mapped array's memory back until it is next read. Edits are kept, and other arrays ignored."""
    if array.size and (file := file_of(array)) is not None:
        file._release(*byte_bounds(array))


def is_mapped(array: np.ndarray) -> bool:
    return file_of(array) is not None


def check_unchanged(array: np.ndarray) -> None:
    """Refuses a mapped array whose file now has other contents."""
    if (file := file_of(array)) is not None:
        file.check_unchanged()


def check_all(weights: Iterable[object]) -> None:
    """Does the same for many weights, quantised or not. After a pass, it vouches for what was read."""
    files = {
        id(file): file
        for weight in weights
        for matrix in getattr(weight, "parts", [weight])
        if (file := file_of(getattr(matrix, "codes", matrix))) is not None
    }
    for file in files.values():
        file.check_unchanged()


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cuts a tensor's rows into blocks, for going through it with little of it in memory at once."""
    rows = max(1, _BLOCK_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def file_of(owner: object) -> MappedFile | None:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None
