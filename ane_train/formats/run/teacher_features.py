"""The file in which a run keeps its teacher's work on each reply.

After a header that names the teacher, entries follow one another: a reply's key, a size, a checksum and the
features. It only grows, and whatever a kill or a fault has spoilt counts as missing.
"""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import zlib
from pathlib import Path
from typing import BinaryIO

from ane_train.formats.io import durable
from ane_train.formats.io.files import reading
from ane_train.support.errors import Error

MAGIC = b"ane_train teacher features 1\n"
_ENTRY = struct.Struct("<qQI")


class FeatureFile:
    """Holds bytes by a reply's key. With no `path` it is a temporary file, which not even a kill leaves.

    A file that another teacher wrote counts as empty, and the first `add` starts it afresh.
    """

    def __init__(self, path: Path | None, fingerprint: bytes) -> None:
        self._path, self._header = path, MAGIC + fingerprint
        self._name = path or Path(tempfile.gettempdir())
        self._file: BinaryIO | None = None
        self._entries: dict[int, tuple[int, int, int]] = {}
        """The place, the size and the checksum of each reply's bytes."""
        self._end = 0
        self._is_writing = False
        if path and path.exists():
            with reading(path):
                self._file = path.open("rb")
                self._scan(self._file.fileno())

    def get(self, key: int) -> bytes | None:
        if not self._file or key not in self._entries:
            return None
        start, size, checksum = self._entries[key]
        with reading(self._name):
            found = os.pread(self._file.fileno(), size, start)
        return found if _checksum(key, found) == checksum else None

    def require_room(self, size: int) -> None:
        folder = self._path.parent if self._path else self._name
        if size > (free := shutil.disk_usage(folder).free):
            raise Error(
                f"the teacher's work on this data takes {size / 1e9:,.1f} GB, and the disk of {folder} has "
                f"{free / 1e9:,.1f} GB free; free some, put --out on another disk, or train on less data"
            )

    def add(self, key: int, content: bytes) -> None:
        checksum = _checksum(key, content)
        with durable.writing(self._name):
            file = self._for_writing()
            file.seek(self._end)
            file.write(_ENTRY.pack(key, len(content), checksum) + content)
            file.flush()
        self._entries[key] = self._end + _ENTRY.size, len(content), checksum
        self._end += _ENTRY.size + len(content)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._entries = None, {}

    def _scan(self, descriptor: int) -> None:
        if os.pread(descriptor, len(self._header), 0) != self._header:
            return
        self._end, length = len(self._header), os.fstat(descriptor).st_size
        while (start := self._end + _ENTRY.size) <= length:
            key, size, checksum = _ENTRY.unpack(os.pread(descriptor, _ENTRY.size, self._end))
            if not 0 < size <= length - start:
                break
            self._entries[key], self._end = (start, size, checksum), start + size

    def _for_writing(self) -> BinaryIO:
        if self._file and self._is_writing:
            return self._file
        if self._file:
            self._file.close()
        if self._path:
            self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, durable.PRIVATE_FILE), "r+b")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`close` does that)
        self._file.truncate(self._end)
        if not self._end:
            self._end = self._file.write(self._header)
        self._is_writing = True
        return self._file


def _checksum(key: int, content: bytes) -> int:
    return zlib.crc32(content, key & 0xFFFFFFFF)
