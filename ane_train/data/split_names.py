"""Tells from their names which files are for training, for validation and for testing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from pathlib import PurePosixPath
from typing import NamedTuple

from ane_train.data.json_values import JSON_SUFFIXES
from ane_train.data.spreadsheets import TABLE_SUFFIXES

_NOT_PROSE = {*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow", ".bin"}
DATA_SUFFIXES = _NOT_PROSE | {".txt", ".text", ".md", ".raw", ".tokens"}


class Split(Enum):
    TRAIN = "train|training"
    VALID = "val|valid|validation|validate"
    DEV = "dev|eval|evaluation|holdout|heldout"  # Serves for validation where nothing else does.
    TEST = "test|testing"


_FILLER = "set|data|dataset|split|part|shard|of"
_SPLIT_WORDS = {split: re.compile(f"({split.value})({_FILLER})?") for split in Split}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


class _Claim(NamedTuple):
    """A split's word that was found in a file's path."""

    split: Split
    rest: tuple[str, ...]  # The name's other words.
    table: bool


def splits_of(paths: Sequence[str]) -> list[Split | None]:
    """The split that each relative path names, if any.

    "The Night Train.txt" names none. A split's word among others counts only in the name of a table or a
    token file, beside a file of another split; or where the same words come with another split's too.
    """
    claims = [_claim(PurePosixPath(path)) for path in paths]
    by_rest = defaultdict(set)
    for claim in filter(None, claims):
        by_rest[claim.rest].add(claim.split)
    plain = {claim.split for claim in claims if claim and (claim.table or not claim.rest)}

    def holds(claim: _Claim) -> bool:
        return not claim.rest or len(by_rest[claim.rest]) > 1 or (claim.table and len(plain) > 1)

    return [claim.split if claim and holds(claim) else None for claim in claims]


def _claim(path: PurePosixPath) -> _Claim | None:
    suffix = path.suffix.lower()
    # A script such as train.py is about a split, but is not one.
    stem = [path.stem] if suffix in DATA_SUFFIXES or not suffix[1:].isalpha() else []
    claims = []
    for name in [*path.parts[:-1], *stem]:
        words = [word.lower() for word in _WORD.findall(name) if not re.fullmatch(_FILLER, word, re.I)]
        found = {
            split: word for split, known in _SPLIT_WORDS.items() for word in words if known.fullmatch(word)
        }
        if found:
            split = min(found, key=lambda split: split is Split.TRAIN)  # As in train_val.bin
            rest = tuple(word for word in words if word != found[split])
            claims.append(_Claim(split, rest, suffix in _NOT_PROSE))
    return min(claims, key=lambda claim: bool(claim.rest), default=None)
