"""The folder in which a run holds its data's tokens and their split, so that it never reads the data again.

Reading, templates and splitting can therefore change with no new format. The order of the rows cannot.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.data import Dataset, Tokenizer
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.data.records.forms import CLASSIFICATION
from ane_train.data.records.sources import local_files
from ane_train.data.records.text import opened
from ane_train.data.records.token_files import TokenFile, open_token_file
from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.lengths import Lengths
from ane_train.data.rows.mixture import Part, Source
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.streams import StreamRows
from ane_train.data.tokens.token_cache import CachedTokens, read_tokens
from ane_train.formats.io import durable
from ane_train.formats.io.files import json_bytes, parse_object, read_small_file, reading
from ane_train.formats.run import upgrade
from ane_train.formats.run.folder import TOKENS, Description, RunFolder
from ane_train.formats.run.pooled_tokens import hold_records, open_records
from ane_train.support.errors import Error

SPLIT = "split.json"
MOST_COPIED_BYTES = 256 << 20
"""The user's own files of token ids are copied up to this size in all. Larger ones are referred to."""

_ORDERS: dict[str, type[StreamRows]] = {StreamRows.order: StreamRows, **upgrade.ORDERS}


class SourceFiles:
    """The files that a run's sources hold now. Each is hashed at most once."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._checksums: dict[Path, str] = {}

    def checksum(self, path: Path) -> str:
        if path not in self._checksums:
            with opened(path) as file:
                self._checksums[path] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._checksums[path]

    def checksums(self) -> set[str]:
        return {self.checksum(path) for path in local_files(self._sources) if os.access(path, os.R_OK)}

    def find(self, last_seen: Path, checksum: str) -> Path | None:
        """Gives the file with this checksum, at its old place or among the sources."""
        places = (last_seen, *local_files(self._sources))
        return next((path for path in places if path.is_file() and self.checksum(path) == checksum), None)


def hold(dataset: Dataset, run: Path) -> dict[str, Any]:
    """Writes a data set's tokens and split into a run's folder, and gives the entry `data` of run.json."""
    folder, sources = run / TOKENS, SourceFiles(dataset.sources)
    if folder.exists() and not (folder / SPLIT).exists():
        raise Error(f"{folder} is in the way of the run's own tokens; move it elsewhere")
    partial = folder.with_name(TOKENS + durable.PARTIAL)
    with durable.writing(folder):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(durable.PRIVATE_FOLDER)
        try:
            if isinstance(dataset, PooledDataset):
                split = hold_records(dataset, partial)
            else:
                split = _hold_tokens(dataset, partial, sources)
            split["source_checksums"] = sorted(sources.checksums())
            durable.replace_file(partial / SPLIT, contents := json_bytes(split), durable.PRIVATE_FILE)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
            durable.sync_folder(run)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return {
        "description": dataset.description,
        "sources": list(dataset.sources),
        "fingerprint": dataset.fingerprint,
        "split": hashlib.sha256(contents).hexdigest(),
    } | ({"form": CLASSIFICATION} if [*dataset.summary.forms] == [CLASSIFICATION] else {})


def _hold_tokens(dataset: Dataset, folder: Path, sources: SourceFiles) -> dict[str, Any]:
    parts = [source.part for source in dataset.training + dataset.validation]
    files = list(dict.fromkeys(file for part in parts for file in _files_of(part)))
    copies_all = (
        sum(file.count * file.dtype.itemsize for file in files if not file.handle) <= MOST_COPIED_BYTES
    )
    return {
        "files": [_hold_file(file, folder, number, sources, copies_all) for number, file in enumerate(files)],
        "train": [_describe(source, files) for source in dataset.training],
        "valid": [_describe(source, files) for source in dataset.validation],
        "stop_ids": sorted(dataset.stop_ids),
    }


def is_held(description: Description) -> bool:
    return "split" in description.data


def open_data(
    run: RunFolder, description: Description, options: Mapping[str, Any], sources: SourceFiles | None = None
) -> Dataset:
    """Gives a run's data, split and laid in rows as it was for training."""
    data, files, vocab_size = description.data, run.tokenizer_files(), run.config().vocab_size
    tokenizer = Tokenizer(files) if files else None
    if not is_held(description):
        return upgrade.dataset(run.path, data, options, tokenizer, vocab_size)
    split, sources = _read_split(run, description), sources or SourceFiles(data["sources"])
    about = {"sources": tuple(data["sources"]), "vocab_size": vocab_size, "seed": options["seed"]}
    about |= {name: data[name] for name in ("description", "fingerprint")}
    if "records" in split and tokenizer:
        return open_records(run.path / TOKENS, split, tokenizer, options, **about)
    held = [_open_file(run.path / TOKENS, entry, sources) for entry in split["files"]]
    train, valid = (
        [_open_source(each, held, options) for each in split[name]] for name in ("train", "valid")
    )
    streams = [source.part for source in train if isinstance(source.part, StreamRows)]
    examples = [each for each in held if isinstance(each, CachedTokens) and len(each.examples)]
    return Dataset.of_sources(
        train,
        valid,
        tokenizer=tokenizer,
        lengths=Lengths.of_all(examples, sum(stream.size for stream in streams)),
        stop_ids=frozenset(split["stop_ids"]),
        **about,
    )


def source_checksums(run: RunFolder, description: Description) -> set[str]:
    """Gives the checksums that the files of a run's sources had when it took their tokens."""
    return set(_read_split(run, description)["source_checksums"])


def _files_of(part: Part) -> Sequence[TokenFile]:
    if isinstance(part, ExampleRows):
        return [part.cached.tokens]
    assert isinstance(part, StreamRows)
    return part.files


def _hold_file(
    file: TokenFile, folder: Path, number: int, sources: SourceFiles, copies_all: bool
) -> dict[str, str]:
    if file.handle:  # It is the cache's, which is never written into, and has a checksum of its own.
        _link_or_copy(file, folder / f"{number}.tokens")
        return {"name": f"{number}.tokens"}
    if not copies_all:
        return {"path": str(file.path), "sha256": sources.checksum(file.path)}
    copy = folder / f"{number}.bin"
    copy.touch(durable.PRIVATE_FILE)
    shutil.copyfile(file.path, copy)
    durable.sync_file(copy)
    return {"name": copy.name, "sha256": sources.checksum(copy)}


def _link_or_copy(file: TokenFile, path: Path) -> None:
    assert file.handle
    with suppress(OSError):  # The cache is on another disk, or has been deleted.
        if os.path.samestat(file.path.stat(), os.fstat(file.handle.fileno())):
            os.link(file.path, path)
    if not path.exists():
        file.handle.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file.handle, copy)
    durable.make_private(path)
    durable.sync_file(path)


def _describe(source: Source, files: list[TokenFile]) -> dict[str, Any]:
    """Gives a source's files by number, its spans of tokens or of examples, and how its rows are made."""
    part = source.part
    assert isinstance(part, ExampleRows | StreamRows)
    if isinstance(part, StreamRows):
        spans = [[int(start), int(stop)] for start, stop in part.spans]
    else:
        runs = np.split(part.chosen, np.flatnonzero(np.diff(part.chosen) > 1) + 1)
        spans = [[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)]
    return {
        "name": source.name,
        "weight": source.weight.as_integer_ratio() if source.weight else None,
        "order": part.order if isinstance(part, StreamRows) else "examples",
        "start_id": part.start_id,
        "files": [files.index(file) for file in _files_of(part)],
        "spans": spans,
    }


def _read_split(run: RunFolder, description: Description) -> dict[str, Any]:
    with reading(path := run.path / TOKENS / SPLIT):
        contents = read_small_file(path)
        if hashlib.sha256(contents).hexdigest() != description.data["split"]:
            raise Error("does not match its checksum; put it back from a copy")
        return parse_object(contents)


def _open_file(folder: Path, entry: dict[str, str], sources: SourceFiles) -> CachedTokens | TokenFile:
    if "path" in entry:
        if not (found := sources.find(Path(entry["path"]), entry["sha256"])):
            raise Error(
                f"{entry['path']} is missing or has changed, and is too large for the run in {folder.parent} "
                "to hold; put it back, or give its new place as --data when you resume"
            )
        return open_token_file(found)
    path = folder / entry["name"]
    if "sha256" in entry and sources.checksum(path) == entry["sha256"]:
        return open_token_file(path)
    with reading(path):
        if not (tokens := read_tokens(path)):
            raise Error("is missing or damaged; put it back from a copy")
    return tokens


def _open_source(stored: dict[str, Any], held: list[Any], options: Mapping[str, Any]) -> Source:
    weight = Fraction(*stored["weight"]) if stored["weight"] else None
    packing = Packing.of(options["pack"], options["share_prefixes"])
    return Source.of(stored["name"], _open_part(stored, held, options["seq_len"]), packing, weight)


def _open_part(stored: dict[str, Any], held: list[Any], seq_len: int) -> Part:
    files, spans = [held[number] for number in stored["files"]], [tuple(span) for span in stored["spans"]]
    if stored["order"] == "examples":
        chosen = np.concatenate([np.arange(0), *(np.arange(*span) for span in spans)])
        return ExampleRows(files[0], seq_len, chosen, stored["start_id"])
    streams = [each.tokens if isinstance(each, CachedTokens) else each for each in files]
    return _ORDERS[stored["order"]](streams, seq_len, spans, stored["start_id"])
