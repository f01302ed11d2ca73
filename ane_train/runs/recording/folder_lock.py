"""The right to write to a run folder. It belongs to the folder itself, whatever that is called."""

import fcntl
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from ane_train.support.errors import Error

LOCK = ".lock"


class LostFolderError(Error):
    """The folder that was locked is gone, and whatever has its name now is somebody else's."""


class FolderLock:
    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, self._folder)
            self._file = os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=self._folder)
            stack.callback(os.close, self._file)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(
                    f"another process is training in {path}; stop it, or choose another --out"
                ) from None
            stack.callback(fcntl.flock, self._file, fcntl.LOCK_UN)  # a forked child may hold the file open
            self.release = stack.pop_all().close

    def find(self, last_seen: Path) -> Path:
        """Where the locked folder is now."""
        with suppress(OSError):
            if self._is_at(last_seen):
                return last_seen
        with suppress(OSError):
            if self._is_at(path := _path_of(self._folder)):
                return path
        raise LostFolderError(
            f"the run folder {last_seen}, or its file {LOCK}, was deleted or moved to another disk during "
            "training. The run stops here, and writes nothing more"
        )

    def _is_at(self, path: Path) -> bool:
        pairs = ((self._folder, path), (self._file, path / LOCK))
        return all(os.path.samestat(os.fstat(opened), named.stat()) for opened, named in pairs)


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin" and hasattr(fcntl, "F_GETPATH"):
        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").readlink()
