"""Where the package keeps what it can make again."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ane_train.errors import Error


def cache_folder(name: str) -> Path:
    """The cache's subfolder `name`, created if it is missing."""
    folder = _cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot create the cache folder {folder}: {error.strerror}; "
            "set ANE_TRAIN_CACHE to a folder that you can write to"
        ) from None
    return folder


def write_whole(path: Path, content: bytes) -> None:
    """The file appears whole or not at all, however many write it at once. Raises OSError.

    It does not wait for the disk, so it suits only what can be made again.
    """
    with replacing(path, path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, partial: Path) -> Iterator[BinaryIO]:
    """Opens `partial`, and renames it to `path` if the block succeeds."""
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _cache_root() -> Path:
    if chosen := os.environ.get("ANE_TRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "ane_train"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ane_train"
