"""A program as the files that Apple's compiler reads."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from ane_train import mil
from ane_train.cache import write_whole
from ane_train.errors import Error

BLOB_PREFIX = "@model_path/"
TEXT_FILE = "model.mil"
RESERVED_NAMES = (TEXT_FILE, "net.plist", "data")


def program_files(source: mil.Source, label: str) -> dict[str, bytes]:
    """Each file's content, by relative path."""
    files = {TEXT_FILE: source.text.encode()}
    for path, content in source.blobs.items():
        parts = path.removeprefix(BLOB_PREFIX).split("/")
        if not path.startswith(BLOB_PREFIX) or "\0" in path or {"", ".", ".."} & set(parts):
            raise Error(f"{label}: the blob path {path!r} must name a file inside {BLOB_PREFIX}")
        if parts[0].lower() in RESERVED_NAMES:
            raise Error(f"{label}: the framework keeps the name {parts[0]} for itself; rename {path}")
        files[str(PurePosixPath(*parts))] = bytes(content)
    return files


def write_files(directory: Path, files: dict[str, bytes]) -> None:
    """Each file appears whole or not at all. Raises OSError."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
