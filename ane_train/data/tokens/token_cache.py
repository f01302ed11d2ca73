"""Tokenised data: one checksummed file for each corpus, written once in the cache, and held by runs.

A file holds the ids, then two tables with a row for each example (none for plain text), then the notes as
a line of JSON, then for some data a line of fields for each example, the counts, and the SHA-256 of all that.
"""

import hashlib
import json
import logging
import os
import struct
import weakref
from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ane_train.data.records.notes import Notes
from ane_train.data.records.token_files import TokenFile
from ane_train.data.tokens.examples import Example, Placement
from ane_train.data.tokens.prefixes import Prefixes, find_prefixes
from ane_train.support.cache import cache_folder, mark_used, replacing, trim
from ane_train.support.errors import Error

FORMAT_VERSION = 2  # Runs hold these files, so a later release must go on reading this layout.
TARGET_BIT = 1 << 31  # Set on the ids of an example that the loss counts.
EXAMPLE_TABLE = np.dtype([("length", "<i8"), ("first_target", "<i8"), ("placement", "<i8")])
# The keys are equal for copies of a record, and for records with one prompt. `reply` is as in an Example.
DETAIL_TABLE = np.dtype([("content_key", "<i8"), ("prompt_key", "<i8"), ("reply", "<i8", 2)])
NO_TARGET = -1

_MAGIC = b"ANETOKEN"
_COUNTS = struct.Struct("<8s5Q")  # magic, version, bytes in an id, ids, examples, bytes of notes
_DIGEST_BYTES = 32

logger = logging.getLogger("ane_train")


@dataclass(frozen=True)
class CachedTokens:
    """An entry of the cache. Its ids stay on disk."""

    tokens: TokenFile
    examples: np.ndarray  # EXAMPLE_TABLE
    details: np.ndarray  # DETAIL_TABLE
    stored_notes: bytes  # A run never parses these, so their keys are no part of its format.
    digest: str  # Of the ids, `examples` and the fields.
    stored_fields: bytes = b""

    def fields(self, entry: int) -> dict[str, Any]:
        """Gives what an example's record holds beside its tokens. For most data that is nothing."""
        return dict(json.loads(self._field_lines[entry])) if self.stored_fields else {}

    @cached_property
    def _field_lines(self) -> list[bytes]:
        return self.stored_fields.split(b"\n")

    @cached_property
    def notes(self) -> Notes:
        return Notes.from_bytes(self.stored_notes)

    @cached_property
    def prefixes(self) -> Prefixes:
        table = self.examples
        starts = (np.cumsum(table["length"]) - table["length"]).tolist()
        return find_prefixes(
            lambda entry, start, stop: self.tokens.read(starts[entry] + start, starts[entry] + stop),
            table["first_target"],
            paired=bool((table["placement"] >= Placement.CHOSEN).any()),
        )


class Writer:
    """Writes an entry of the cache, from a stream or from examples."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._table = array("q")
        self._details = array("q")
        self._fields: list[bytes] = []
        self._id_bytes = 4
        self.count = 0
        self.examples = 0
        self.notes = Notes()

    def add_stream(self, runs: Iterable[list[int]], vocab_size: int) -> None:
        self._id_bytes = 2 if vocab_size <= 1 << 16 else 4
        for run in runs:
            self._write(np.array(run, f"<u{self._id_bytes}").tobytes())
            self.count += len(run)

    def add_example(
        self, example: Example, keys: tuple[int, int], fields: dict[str, Any] | None = None
    ) -> None:
        """Adds an example. Either all of a file's have `fields`, or none has."""
        if fields is not None:
            self._fields.append(json.dumps(fields, default=str).encode())
        ids = np.array(example.ids, "<u4")
        ids[example.targets] |= TARGET_BIT
        self._write(ids.tobytes())
        self.count += len(ids)
        self.examples += 1
        first_target = example.targets.tobytes().find(1, 1)  # Nothing comes before the first token.
        self._table.extend([len(ids), first_target if first_target > 0 else NO_TARGET, example.placement])
        self._details.extend([*keys, *example.reply])

    def finish(self) -> None:
        notes = b"\n".join([self.notes.to_bytes(), *self._fields])
        for table in (self._table, self._details):
            self._write(np.array(table, "<i8").tobytes())
        self._write(notes)
        self._write(
            _COUNTS.pack(_MAGIC, FORMAT_VERSION, self._id_bytes, self.count, self.examples, len(notes))
        )
        self._file.write(self._digest.digest())

    def _write(self, content: bytes) -> None:
        self._digest.update(content)
        self._file.write(content)


def load_or_build(key: str, build: Callable[[Writer], None]) -> CachedTokens:
    """The entry for `key`. Of several processes that lack it, one builds it while the others wait."""
    from filelock import FileLock

    path = cache_folder("tokens") / f"v{FORMAT_VERSION}-{key}.tokens"
    try:
        if cached := read_tokens(path):
            mark_used(path)
            return cached
        with FileLock(path.with_suffix(".lock")):
            if cached := read_tokens(path):
                return cached
            if path.exists():
                logger.warning("The cached tokens in %s are damaged; tokenising again.", path)
            _build(path, build)
            if cached := read_tokens(path):
                trim()
                return cached
        cause = "it does not read back as it was written"
    except OSError as error:
        cause = error.strerror or str(error)
    raise Error(
        f"cannot keep the tokens in {path}: {cause}; free space, or set ANE_TRAIN_CACHE to another folder"
    )


def _build(path: Path, build: Callable[[Writer], None]) -> None:
    partial = path.with_suffix(".partial")  # One name, so that a killed process leaves no more than one.
    with replacing(path, partial) as file:
        writer = Writer(file)
        build(writer)
        writer.finish()


def read_tokens(path: Path) -> CachedTokens | None:
    """Gives None if the file is missing or damaged. It stays open, so that its deletion does no harm."""
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(path.open("rb"))
        except FileNotFoundError:
            return None
        body = os.fstat(file.fileno()).st_size - _COUNTS.size - _DIGEST_BYTES
        if body < 0:
            return None
        file.seek(body)
        counts, checksum = file.read(_COUNTS.size), file.read()
        magic, version, id_bytes, count, examples, notes_bytes = _COUNTS.unpack(counts)
        sizes = [count * id_bytes, examples * EXAMPLE_TABLE.itemsize, examples * DETAIL_TABLE.itemsize]
        if (magic, version, body) != (_MAGIC, FORMAT_VERSION, sum(sizes) + notes_bytes):
            return None
        file.seek(0)
        digest = hashlib.sha256()
        for start in range(0, sizes[0], 1 << 20):
            digest.update(file.read(min(1 << 20, sizes[0] - start)))
        table, details, notes = file.read(sizes[1]), file.read(sizes[2]), file.read(notes_bytes)
        digest.update(table)
        own_notes, _, fields = notes.partition(b"\n")
        (content := digest.copy()).update(fields)
        for part in (details, notes, counts):
            digest.update(part)
        if digest.digest() != checksum:
            return None
        tokens = TokenFile(path, np.dtype(f"<u{id_bytes}"), count, handle=file)
        weakref.finalize(tokens, cleanup.pop_all().close)
        tables = np.frombuffer(table, EXAMPLE_TABLE), np.frombuffer(details, DETAIL_TABLE)
        return CachedTokens(tokens, *tables, own_notes, content.hexdigest(), fields)
