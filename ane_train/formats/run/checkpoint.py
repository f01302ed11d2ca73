"""One checkpoint of a run: a folder of safetensors files, and a manifest with their checksums."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats.io import durable, tensor_file
from ane_train.formats.io.files import check_version, json_bytes, read_object, reading
from ane_train.formats.io.tensor_file import bytes_of, read_shapes, read_tensor, stored_type_of
from ane_train.formats.run import upgrade
from ane_train.model import file_copies
from ane_train.model.mapped import row_blocks
from ane_train.model.parameters import check_shapes, shapes_of
from ane_train.model.quantized import Weight, stored_tensors
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase

VERSION = 3
MANIFEST = "checkpoint.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"

Tensors = Mapping[str, np.ndarray]


class DamagedError(Error):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what its manifest says."""

    path: Path
    step: int
    checksums: dict[str, str]
    notes: dict[str, Any]
    """All that is not a tensor."""

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Reads the manifest alone; `verify` reads the tensors."""
        try:
            with reading(path / MANIFEST):
                manifest = read_object(path / MANIFEST)
        except Error as error:
            raise DamagedError(str(error)) from None
        if manifest.pop("sha256", None) != _digest(manifest):
            raise DamagedError(f"{path / MANIFEST} does not match its checksum")
        with reading(path):
            manifest = upgrade.checkpoint(manifest)
            check_version(manifest.get("version"), VERSION)
        match manifest:
            case {"step": int(step), "files": dict(checksums), "notes": dict(notes)}:
                return cls(path, step, checksums, notes)
        raise DamagedError(f"{path / MANIFEST} lacks its step, files or notes")

    @classmethod
    def write(cls, path: Path, step: int, files: Mapping[str, Tensors], notes: dict[str, Any]) -> Checkpoint:
        """Writes a checkpoint, which appears under its name only when all of it is on disk."""
        partial = path.with_name(path.name + durable.PARTIAL)
        with durable.writing(path):
            try:
                path.parent.mkdir(durable.PRIVATE_FOLDER, exist_ok=True)
                partial.mkdir(durable.PRIVATE_FOLDER, exist_ok=True)
                checksums = {name: write_tensors(partial / name, tensors) for name, tensors in files.items()}
                durable.replace_file(
                    partial / MANIFEST, _manifest(step, checksums, notes), durable.PRIVATE_FILE
                )
                partial.rename(path)
                durable.sync_folder(path.parent)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return cls(path, step, checksums, notes)

    @property
    def run(self) -> tuple[str, str]:
        """The id of the run that wrote it, and where that run was then. Empty if it did not say."""
        match self.notes:
            case {"run": {"id": str(run_id), "path": str(path)}}:
                return run_id, path
        return "", ""

    def with_notes(self, notes: dict[str, Any]) -> Checkpoint:
        with durable.writing(self.path / MANIFEST):
            durable.replace_file(
                self.path / MANIFEST, _manifest(self.step, self.checksums, notes), durable.PRIVATE_FILE
            )
        return Checkpoint(self.path, self.step, self.checksums, notes)

    def verify(self, *names: str) -> None:
        for name in names:
            try:
                with (self.path / name).open("rb") as file:
                    found = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise DamagedError(f"cannot read {self.path / name}: {error.strerror}") from None
            if found != self.checksums.get(name):
                raise DamagedError(f"{self.path / name} does not match its checksum")


def delete(path: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a crash leaves none that looks damaged."""
    with durable.writing(path):
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path.rename(path.with_name(path.name + durable.PARTIAL)))


def write_tensors(path: Path, weights: Mapping[str, Weight]) -> str:
    """Streams arrays to a safetensors file from where they lie, and returns its SHA-256."""
    tensors = stored_tensors(weights)
    digest = hashlib.sha256()
    tensor_file.write_tensors(path, tensor_file.layout_of(tensors), tensors.values(), on_write=digest.update)
    durable.sync_file(path)
    return digest.hexdigest()


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Maps a file's tensors, and checks that every value is finite."""
    tensors = map_tensors(path)
    with reading(path):
        for name, tensor in Phase(f"Reading {path.name}", len(tensors)).over(tensors.items()):
            tensor_file.require_finite(name, tensor)
    return tensors


def read_into(path: Path, targets: Tensors) -> None:
    """Overwrites each array with the stored tensor of its name."""
    with reading(path):
        check_shapes(read_shapes(path), shapes_of(targets))
        for name, array in targets.items():
            array[...] = read_tensor(path, name)


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Arrays that are paged in from the file, for tensors too large to hold twice."""
    with reading(path):
        return tensor_file.map_tensors(path)


def fingerprint(weights: Mapping[str, Weight]) -> str:
    """Gives a hash of the weights' names, types, shapes and values. Runs and adapters store it."""
    digest, tensors = hashlib.sha256(), stored_tensors(weights)
    for name, tensor in Phase("Fingerprinting the weights", len(tensors)).over(sorted(tensors.items())):
        digest.update(f"{name} {stored_type_of(tensor)} {list(tensor.shape)}".encode())
        for rows in row_blocks(tensor.shape):
            digest.update(bytes_of(file_copies.read(tensor[rows])))
    return digest.hexdigest()


def _manifest(step: int, checksums: dict[str, str], notes: dict[str, Any]) -> bytes:
    manifest = {"version": VERSION, "step": step, "files": checksums, "notes": notes}
    return json_bytes({**manifest, "sha256": _digest(manifest)})


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
