"""Where the package keeps what it can make again."""

import os
import sys
from pathlib import Path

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


def _cache_root() -> Path:
    if chosen := os.environ.get("ANE_TRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "ane_train"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ane_train"
