"""How a run holds the records of a pooled head: one file of arrays, and entries in its split."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ane_train.data import Tokenizer
from ane_train.data.pooled.dataset import PooledDataset, Share
from ane_train.data.pooled.table import TextTable
from ane_train.formats.io import durable
from ane_train.formats.io.files import reading
from ane_train.support.errors import Error

RECORDS = "records.safetensors"
_SIDES = ("train", "valid")


def hold_records(dataset: PooledDataset, folder: Path) -> dict[str, Any]:
    """Writes the table and its split into the folder, and gives the entries that describe them."""
    table, arrays, entries = dataset.table, dict(dataset.table.arrays), dict[str, Any]()
    for side, sources in zip(_SIDES, (dataset.training, dataset.validation), strict=True):
        entries[side] = [
            {"name": each.name, "weight": each.weight.as_integer_ratio() if each.weight else None}
            for each in sources
        ]
        arrays |= {f"{side}.{number}": dataset.records_of([each]) for number, each in enumerate(sources)}
    durable.replace_file(folder / RECORDS, contents := safetensors.numpy.save(arrays), durable.PRIVATE_FILE)
    about = {"loss": table.loss, "kind": table.kind, "names": table.names, "has_pairs": table.has_pairs}
    return entries | {"records": about, "sha256": hashlib.sha256(contents).hexdigest()}


def open_records(
    folder: Path, split: Mapping[str, Any], tokenizer: Tokenizer, options: Mapping[str, Any], **fields: Any
) -> PooledDataset:
    with reading(folder / RECORDS):
        contents = (folder / RECORDS).read_bytes()
        if hashlib.sha256(contents).hexdigest() != split["sha256"]:
            raise Error("does not match its checksum; put it back from a copy")
    arrays: dict[str, np.ndarray] = safetensors.numpy.load(contents)
    train, valid = (
        [
            Share(each["name"], arrays.pop(f"{side}.{number}"), each["weight"] and Fraction(*each["weight"]))
            for number, each in enumerate(split[side])
        ]
        for side in _SIDES
    )
    table = TextTable(**split["records"] | arrays | {"names": tuple(split["records"]["names"])})
    return PooledDataset.of_shares(
        table, train, valid, tokenizer, options["seq_len"], options["pack"], **fields
    )
