"""Puts an export in place whole, replacing an earlier export's files and nobody else's."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ane_train.errors import Error
from ane_train.formats import durable
from ane_train.formats.files import json_bytes, read_object, reading

_MANIFEST = ".ane_train_export.json"
_FORMAT_VERSION = 1


@contextmanager
def staged(folder: Path, entry: str, reserved: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder whose files move to `folder` if the block succeeds.

    `entry` is the file without which no reader opens the export. Someone else's file under a `reserved`
    name, which may hold a `*`, would be overwritten or be read as part of the export, so it stops the export
    before it starts.
    """
    staging = None
    try:
        exists = folder.exists()
        if exists and not folder.is_dir():
            raise Error(f"{folder} is a file; an export needs a folder")
        earlier = earlier_files(folder)
        taken = {path.relative_to(folder).as_posix() for name in reserved for path in folder.glob(name)}
        _refuse_foreign(folder, taken - earlier)
        staging = (folder if exists else folder.parent) / f".ane_train_partial_{secrets.token_hex(4)}"
        staging.mkdir(parents=True)
        yield staging
        written = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
        (staging / _MANIFEST).write_bytes(_manifest(written))
        for name in (*written, _MANIFEST):
            durable.sync_file(staging / name)
        if exists:
            with _taking_turns(folder):
                _move_into(folder, staging, written, earlier_files(folder), entry)
        else:
            staging.rename(folder)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        if staging:
            shutil.rmtree(staging, ignore_errors=True)


def earlier_files(folder: Path) -> set[str]:
    """The files of the export that `folder` holds, which the next one replaces."""
    path = folder / _MANIFEST
    if not path.exists():
        return set()
    with reading(path):
        manifest = read_object(path)
        names = manifest.get("files")
        if manifest.get("format_version") != _FORMAT_VERSION or not isinstance(names, list):
            raise Error("is damaged or from another version of ane_train; export to a new folder")
    # Only what is really inside the folder counts, whatever the list says.
    return {
        name
        for name in names
        if isinstance(name, str)
        and os.path.lexists(folder / name)
        and not os.path.isabs(name)
        and os.path.realpath((folder / name).parent) == str(folder.resolve() / Path(name).parent)
        and not (folder / name).is_dir()
    }


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Two exports that moved their files in at the same time would leave some of each."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # network file systems can't lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _refuse_foreign(folder: Path, names: set[str]) -> None:
    if foreign := sorted(name for name in names if os.path.lexists(folder / name)):
        raise Error(
            f"{folder} already holds {', '.join(foreign)}, which no export wrote; "
            "choose another folder, or remove them first"
        )


def _move_into(folder: Path, staging: Path, written: set[str], earlier: set[str], entry: str) -> None:
    _refuse_foreign(folder, written - earlier)
    durable.replace_file(folder / _MANIFEST, _manifest(written | earlier))
    # The entry goes first and comes back last, so a reader never sees two exports mixed.
    for name in sorted((earlier - written) | (earlier & {entry}), key=lambda name: name != entry):
        (folder / name).unlink()
        for subfolder in Path(name).parents[:-1]:
            if not any((folder / subfolder).iterdir()):
                (folder / subfolder).rmdir()
    for name in sorted(written, key=lambda name: name == entry):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    (staging / _MANIFEST).replace(folder / _MANIFEST)


def _manifest(names: set[str]) -> bytes:
    return json_bytes({"format_version": _FORMAT_VERSION, "files": sorted(names)})
