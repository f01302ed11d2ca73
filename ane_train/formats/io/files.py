"""What every reader needs: errors that name the file, bounded reads, and JSON as editors save it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.support.errors import Error

_LARGEST_SMALL_FILE = 256 << 20
_FINITE_CHECK_VALUES = 1 << 20


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Put the file's name before any Error, and turn the system's errors into Errors."""
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from error
    except OSError as error:
        raise Error(f"{place}: cannot be read: {error.strerror or error}") from error
    except MemoryError as error:
        raise Error(f"{place}: does not fit in this machine's memory") from error


def read_head(path: Path, size: int = 256) -> bytes:
    """Gives the first bytes of a file, after ruling out what a failed download leaves in its place."""
    if path.exists() and not path.is_file():
        raise Error("is not a regular file")
    with path.open("rb") as file:
        head = file.read(size)
    if not head:
        raise Error("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise Error("this is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise Error("this is a web page, not the file itself; download it again from its raw link")
    return head


def read_small_file(path: Path) -> bytes:
    read_head(path)
    if (size := path.stat().st_size) > _LARGEST_SMALL_FILE:
        raise Error(f"{size:,} bytes is over the limit of {_LARGEST_SMALL_FILE:,} for a file of this kind")
    return path.read_bytes()


def as_utf8(content: bytes) -> bytes:
    """Converts UTF-8, UTF-16 or UTF-32 to UTF-8 with no byte-order mark."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError as error:
        raise Error(f"is not Unicode text ({error}); save it as UTF-8") from error


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(as_utf8(content))
    except json.JSONDecodeError as error:
        raise Error(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise Error("the JSON nests too deeply or holds too long a number") from error


def parse_object(content: bytes) -> dict[str, Any]:
    if not isinstance(value := parse_json(content), dict):
        raise Error("must hold one JSON object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_small_file(path))


def check_version(found: object, known: object) -> None:
    """Refuses one of our own files that a later release wrote."""
    if found != known:
        raise Error(
            f"has format version {found!s:.20}, and this ane_train reads version {known}; upgrade ane_train"
        )


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def check_finite(name: str, tensor: np.ndarray) -> np.ndarray:
    values = tensor.reshape(-1)
    for start in range(0, values.size, _FINITE_CHECK_VALUES):
        # Widening first is quicker than numpy's own test of 16-bit floats.
        with np.errstate(invalid="ignore"):
            finite = np.isfinite(np.asarray(values[start : start + _FINITE_CHECK_VALUES], np.float32))
        if not finite.all():
            first = start + int(finite.argmin())
            index = [int(i) for i in np.unravel_index(first, tensor.shape)]
            raise Error(f"tensor {name} is not finite: it holds {float(values[first])} at {index}")
    return tensor


def without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the absolute paths that transformers notes in its files, as under `_name_or_path`."""
    return {
        key: without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.endswith(("_path", "_file", "_dir")) and isinstance(value, str) and os.path.isabs(value))
    }
