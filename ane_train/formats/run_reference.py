"""reference.safetensors, in which a run of DPO with no adapter keeps what its first weights computed."""

from __future__ import annotations

import hashlib
from pathlib import Path

import safetensors
import safetensors.numpy

from ane_train.data.reference import Reference
from ane_train.errors import Error
from ane_train.formats import durable
from ane_train.formats.files import check_version, reading

FORMAT = "ane_train.reference"
VERSION = "1"


def write_reference(path: Path, reference: Reference) -> None:
    notes = {"format": FORMAT, "version": VERSION, "sha256": _digest(reference)}
    contents = safetensors.numpy.save({"keys": reference.keys, "logprobs": reference.logprobs}, notes)
    with durable.writing(path):
        durable.replace_file(path, contents)


def read_reference(path: Path) -> Reference:
    advice = (
        "The weights that it was computed with are gone, so put it back from a copy, "
        "or start a new run by giving the run folder as --model"
    )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
            if notes.get("format") == FORMAT:
                with reading(path):
                    check_version(notes.get("version"), VERSION)
            reference = Reference(file.get_tensor("keys"), file.get_tensor("logprobs"))
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read DPO's reference, {path}: {error}. {advice}") from None
    if notes.get("sha256") != _digest(reference):
        raise Error(f"DPO's reference, {path}, does not match its checksum. {advice}")
    return reference


def _digest(reference: Reference) -> str:
    return hashlib.sha256(reference.keys.tobytes() + reference.logprobs.tobytes()).hexdigest()
