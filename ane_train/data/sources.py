"""From what the user named to lists of training and validation inputs."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ane_train.data import named
from ane_train.data.inputs import Input, Kind, NotDataError, recognise
from ane_train.errors import Error

_VALIDATION_WORDS = {"val", "valid", "validation"}
_OTHER_SPLIT_WORDS = {"test", "dev", "eval"}
_ABOUT_THE_DATA = {"readme", "license", "licence"}

logger = logging.getLogger("ane_train")


@dataclass
class Selection:
    sources: list[str] = field(default_factory=list)  # Absolute paths, and names.
    train: list[Input] = field(default_factory=list)
    valid: list[Input] = field(default_factory=list)

    @property
    def label(self) -> str:
        return summarise(self.sources)

    @property
    def kinds(self) -> dict[Kind, Path]:
        """The first file of each kind."""
        return {item.kind: item.path for item in reversed(self.train + self.valid)}


def select(sources: Sequence[str | os.PathLike[str]]) -> Selection:
    if not sources:
        return _select_default()
    selection = Selection()
    files = []
    for source in [os.fspath(source) for source in sources]:
        if source in named.NAMES and not os.path.exists(source):
            train, valid = named.open_named(source)
        else:
            path = _existing_path(source)
            source = str(path)
            if path.is_dir():
                train, valid = _select_in_folder(path)
            else:
                train, valid = [recognise(path)], []
                files += train
        selection.sources.append(source)
        selection.train += train
        selection.valid += valid

    if any(_is_training(item.path.name) for item in files):
        held = [item for item in files if _is_validation(item.path.name)]
        selection.train = [item for item in selection.train if item not in held]
        selection.valid += held
        for path in (item.path for item in files if item not in held):
            if _words(path.name) & _OTHER_SPLIT_WORDS and not _is_training(path.name):
                logger.warning(
                    '%s counts as training data; to validate on it, put "valid" in its name.', path
                )
    _check(selection)
    return selection


def summarise(names: Sequence[object]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(map(str, names[:3])) + more


def _select_default() -> Selection:
    try:
        return Selection([named.DEFAULT], *named.open_named(named.DEFAULT))
    except named.FetchError as error:
        logger.warning(
            "Cannot fetch TinyStories (%s); training on Python's language reference instead.", error.cause
        )
        return Selection([named.OFFLINE], *named.open_named(named.OFFLINE))


def _existing_path(source: str) -> Path:
    path = os.path.abspath(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        raise Error(
            f"no such file or folder: {source!r} (the data sets with names: {', '.join(named.NAMES)})"
        )
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise Error(f"{source} is a pipe or a device; data is read more than once, so save it to a file")
    return Path(path)


def _select_in_folder(folder: Path) -> tuple[list[Input], list[Input]]:
    names = sorted(_walk(folder))
    train = [name for name in names if _is_training(name)]
    valid = [name for name in names if _is_validation(name)]
    # One story called "night train.txt" does not make a folder a split one.
    named_by_role = valid or all(_words(name) & {"train", *_OTHER_SPLIT_WORDS} for name in names)
    if (train and named_by_role) or any(re.match(r"train[./]", name.lower()) for name in train):
        if others := sorted(set(names) - {*train, *valid}):
            logger.warning("%s has training files, so these are not used: %s", folder, summarise(others))
    else:
        train, valid = names, []
    inputs = _recognise_all(folder, train), _recognise_all(folder, valid)
    if not inputs[0]:
        raise Error(f"{folder} has no text, JSON or token files to train on")
    return inputs


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise Error(f"cannot read {error.filename}: {error.strerror}")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        for name in files:
            if not name.startswith(".") and name.lower().partition(".")[0] not in _ABOUT_THE_DATA:
                yield Path(parent, name).relative_to(folder).as_posix()


def _recognise_all(folder: Path, names: list[str]) -> list[Input]:
    inputs, reasons = [], []
    for name in names:
        try:
            if not (folder / name).is_file():
                raise NotDataError(f"{folder / name} is not a regular file")
            inputs.append(recognise(folder / name))
        except NotDataError as error:
            reasons.append(error)
    if reasons:
        logger.warning("Passed over %d of %d files. The first: %s", len(reasons), len(names), reasons[0])
    return inputs


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _is_validation(name: str) -> bool:
    return bool(_words(name) & _VALIDATION_WORDS)


def _is_training(name: str) -> bool:
    return "train" in _words(name) and not _is_validation(name)


def _check(selection: Selection) -> None:
    kinds = selection.kinds
    if Kind.RECORDS in kinds and len(kinds) > 1:
        other = next(kind for kind in kinds if kind is not Kind.RECORDS)
        raise Error(
            f"{kinds[Kind.RECORDS]} holds examples but {kinds[other]} holds {other.value}, and one run "
            "cannot mix them; name only the files to train on"
        )
    if both := {item.path for item in selection.train} & {item.path for item in selection.valid}:
        raise Error(f"{min(both)} is named both for training and for validation")
