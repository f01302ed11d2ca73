"""Weights that are read from their file equal those in its mapping, and leave none of its pages in memory."""

import errno
import mmap
import os
import sys

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from ane_train.model import file_copies, pages
from ane_train.model.mapped import MappedFile, is_mapped
from ane_train.model.quantized import QuantizedWeight
from ane_train.support.errors import WeightFileError

SHAPE = (40, 30, 500)


@pytest.fixture
def path(tmp_path):
    values = np.random.default_rng(0).normal(size=SHAPE).astype(np.float16)
    (path := tmp_path / "weights").write_bytes(b"odd" + values.tobytes())
    return path


@pytest.fixture
def tensor(path, monkeypatch):
    monkeypatch.setattr(file_copies, "READ_BYTES", 50_001)
    return MappedFile.open(path).array(3, np.dtype(np.float16), SHAPE)


def test_any_views_are_copied_and_no_byte_is_read_twice(tensor):
    random = np.random.default_rng(0)
    for _ in range(30):
        cuts = [tuple(slice(*sorted(random.integers(n + 1, size=2))) for n in SHAPE) for _ in range(4)]
        views = {str(i): tensor[cut].transpose(random.permutation(3)) for i, cut in enumerate(cuts)}
        views |= {"backwards": tensor[3, ::-2], "in memory": np.ones(3)}
        copy = file_copies.FileCopy(views)
        for read in copy.reads(buffer := copy.new_buffer()):
            read()
        assert copy.read_bytes <= tensor.nbytes
        for name, copied in copy.weights_in(buffer).items():
            assert not (copied.size and is_mapped(copied))
            assert_array_equal(copied, views[name])


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists a process's mappings on Linux only")
def test_reading_touches_no_page(tensor, path):
    file_copies.read(tensor)
    file_copies.read_rows(tensor[5], np.array([3, 29]))
    assert [entry.rss for entry in psutil.Process().memory_maps() if entry.path == str(path)] == [0]


def test_rows_of_a_quantised_table(tensor):
    table = QuantizedWeight(tensor[0].view(np.uint32)[:, :8], tensor[1, :, :1], tensor[2, :, :1], 4)
    whole = QuantizedWeight(tensor[0].view(np.uint32), tensor[1, :, :2].copy(), tensor[2, :, :2].copy(), 4)
    rows = np.array([29, 0, 7, 7, 8])
    for each in (table, whole):
        assert_array_equal(np.asarray(file_copies.read_rows(each, rows)), np.asarray(each)[rows])


@pytest.mark.parametrize("is_blind", [False, True], ids=["edits reported", "edits hidden"])
def test_edits_in_memory_are_kept(tensor, monkeypatch, request, is_blind):
    if is_blind:
        monkeypatch.setattr(pages, "_ask_system", lambda asked: np.zeros(len(asked), bool))
        pages._system_sees_edits.cache_clear()
        request.addfinalizer(pages._system_sees_edits.cache_clear)
    tensor[0, 0, 0] = tensor[17, 3:20] = tensor[-1, -1, -1] = 7
    assert_array_equal(file_copies.read(tensor), tensor)
    assert_array_equal(file_copies.read_rows(tensor[17], np.array([2, 3, 19])), tensor[17, [2, 3, 19]])


def test_macos_flags_of_edited_pages(monkeypatch):
    # Nowhere yet, the file's own, the file's and dirty, edited, and edited and then compressed.
    monkeypatch.setattr(pages, "_mincore", lambda _: np.array([0x80, 0x43, 0x45, 0x87, 0xA0], np.uint8))
    assert pages._ask_macos(range(5)).tolist() == [False, False, False, True, True]


def test_mincore_is_called_as_the_system_declares_it():
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    memory[mmap.PAGESIZE] = 1
    start = memory.ctypes.data
    assert (pages._mincore(pages.covering(start, start + len(memory))) & 1).tolist() == [0, 1, 0]


def test_short_reads_are_finished(tensor, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, out, at: preadv(file, [out[0][:9999]], at))
    assert_array_equal(file_copies.read(tensor), tensor)


@pytest.mark.parametrize("call", ["preadv", "fstat"])
def test_a_failing_disk_is_named(tensor, path, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENXIO, "Device not configured")

    with monkeypatch.context() as patched, pytest.raises(WeightFileError) as caught:
        patched.setattr(os, call, fail)
        file_copies.read(tensor)
    assert f"no longer be read from {path}: Device not configured" in str(caught.value)


def test_a_file_that_is_cut_short_gives_no_zeros(tensor, path):
    os.truncate(path, 100_000)
    with pytest.raises(WeightFileError, match="was changed"):
        file_copies.read(tensor)
