"""Tells which pages of a copy-on-write mapping this process has edited, and so has copies of its own."""

import ctypes
import mmap
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

# The bits of an entry of Linux's page map, and of a byte from macOS's mincore.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_IN_CORE, _PAGED_OUT, _ANONYMOUS = 0x1, 0x20, 0x80


def covering(low: int, high: int) -> range:
    """Gives the numbers of the pages that hold the addresses from `low` up to `high`."""
    return range(low // mmap.PAGESIZE, -(-high // mmap.PAGESIZE))


def edited(pages: range) -> np.ndarray:
    """Marks each page that may have been edited. Where the system cannot tell, that is all of them."""
    return _ask_system(pages) if _system_sees_edits() else np.ones(len(pages), bool)


def runs(pages: range, marks: np.ndarray) -> list[tuple[int, int]]:
    """Gives the addresses at which each run of marked pages begins and ends."""
    edges = (pages.start + np.flatnonzero(np.diff(np.r_[False, marks, False]))) * mmap.PAGESIZE
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def _ask_system(pages: range) -> np.ndarray:
    try:
        return _ask_macos(pages) if sys.platform == "darwin" else _ask_linux(pages)
    except OSError:
        return np.ones(len(pages), bool)


def _ask_linux(pages: range) -> np.ndarray:
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * len(pages), 8 * pages.start), np.uint64)
    marks: np.ndarray = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)
    return marks


def _ask_macos(pages: range) -> np.ndarray:
    flags = _mincore(pages)
    # A page that is nowhere yet also counts as anonymous.
    in_memory = flags & (_IN_CORE | _ANONYMOUS) == _IN_CORE | _ANONYMOUS
    marks: np.ndarray = in_memory | (flags & _PAGED_OUT != 0)
    return marks


def _mincore(pages: range) -> np.ndarray:
    flags = np.zeros(len(pages), np.uint8)
    start, size = ctypes.c_void_p(pages.start * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    if ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(flags.ctypes.data)):
        raise OSError("mincore failed")
    return flags


@cache
def _system_sees_edits() -> bool:
    """Makes an edit to see that it is reported, since one that was missed would be lost."""
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(mmap.PAGESIZE)
            page = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    except OSError:
        return False
    page[0] = 1
    return bool(_ask_system(covering(*byte_bounds(page))).all())
