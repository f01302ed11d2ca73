"""The cache of tokenised data: one checksummed file for each corpus, written once.

A file holds the ids, then a table with a row for each example (none for plain text), then the counts,
then the SHA-256 of all that.
"""

import hashlib
import logging
import os
import struct
import weakref
from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ane_train.cache import cache_folder
from ane_train.data.examples import Example
from ane_train.data.token_files import TokenFile
from ane_train.errors import Error

FORMAT_VERSION = 1  # Raise it whenever the same input would give other tokens or another layout.
TARGET_BIT = 1 << 31  # Set on the ids of an example that the loss counts.
EXAMPLE_TABLE = np.dtype([("length", "<i8"), ("first_target", "<i8"), ("divisible", "<i8")])
NO_TARGET = -1

_MAGIC = b"ANETOKEN"
_COUNTS = struct.Struct("<8s4Q")  # magic, version, bytes in an id, ids, examples
_DIGEST_BYTES = 32

logger = logging.getLogger("ane_train")


@dataclass(frozen=True)
class Stored:
    tokens: TokenFile
    examples: np.ndarray  # EXAMPLE_TABLE
    digest: str  # Of the ids and the table. Runs store it, so it must outlive a change of FORMAT_VERSION.


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._table = array("q")
        self._id_bytes = 4
        self.count = 0

    def add_stream(self, runs: Iterable[list[int]], vocab_size: int) -> None:
        self._id_bytes = 2 if vocab_size <= 1 << 16 else 4
        for run in runs:
            self._write(np.array(run, f"<u{self._id_bytes}").tobytes())
            self.count += len(run)

    def add_example(self, example: Example) -> None:
        ids = np.array(example.ids, "<u4")
        ids[example.targets] |= TARGET_BIT
        self._write(ids.tobytes())
        self.count += len(ids)
        predictable = np.flatnonzero(example.targets[1:]) + 1  # Nothing comes before the first token.
        self._table.extend([len(ids), predictable[0] if len(predictable) else NO_TARGET, example.divisible])

    def finish(self) -> None:
        self._write(np.array(self._table, "<i8").tobytes())
        examples = len(self._table) * self._table.itemsize // EXAMPLE_TABLE.itemsize
        self._write(_COUNTS.pack(_MAGIC, FORMAT_VERSION, self._id_bytes, self.count, examples))
        self._file.write(self._digest.digest())

    def _write(self, content: bytes) -> None:
        self._digest.update(content)
        self._file.write(content)


def load_or_build(key: str, build: Callable[[Writer], None]) -> Stored:
    """The entry for `key`. Of several processes that lack it, one builds it while the others wait."""
    from filelock import FileLock

    path = cache_folder("tokens") / f"v{FORMAT_VERSION}-{key}.tokens"
    try:
        if stored := _load(path):
            return stored
        with FileLock(path.with_suffix(".lock")):
            if stored := _load(path):
                return stored
            if path.exists():
                logger.warning("The cached tokens in %s are damaged; tokenising again.", path)
            _build(path, build)
            if stored := _load(path):
                return stored
        cause = "it does not read back as it was written"
    except OSError as error:
        cause = error.strerror or str(error)
    raise Error(
        f"cannot keep the tokens in {path}: {cause}; free space, or set ANE_TRAIN_CACHE to another folder"
    )


def _build(path: Path, build: Callable[[Writer], None]) -> None:
    partial = path.with_suffix(".partial")  # One name, so that a killed process leaves no more than one.
    try:
        with partial.open("wb") as file:
            writer = Writer(file)
            build(writer)
            writer.finish()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path) -> Stored | None:
    """None if the entry is missing or damaged. It stays open, so a run outlives the cache's deletion."""
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(path.open("rb"))
        except FileNotFoundError:
            return None
        body = os.fstat(file.fileno()).st_size - _COUNTS.size - _DIGEST_BYTES
        if body < 0:
            return None
        digest = hashlib.sha256()
        for start in range(0, body, 1 << 20):
            digest.update(file.read(min(1 << 20, body - start)))
        content = digest.hexdigest()
        counts = file.read(_COUNTS.size)
        digest.update(counts)
        if digest.digest() != file.read():
            return None
        magic, version, id_bytes, count, examples = _COUNTS.unpack(counts)
        if (magic, version, body) != (
            _MAGIC,
            FORMAT_VERSION,
            count * id_bytes + examples * EXAMPLE_TABLE.itemsize,
        ):
            return None
        file.seek(count * id_bytes)
        table = np.frombuffer(file.read(examples * EXAMPLE_TABLE.itemsize), EXAMPLE_TABLE)
        tokens = TokenFile(path, np.dtype(f"<u{id_bytes}"), count, handle=file)
        weakref.finalize(tokens, cleanup.pop_all().close)
        return Stored(tokens, table, content)
