"""Reads an adapter's folder. PEFT and mlx-lm give their settings one file name, so its keys tell which."""

import os
from pathlib import Path
from types import ModuleType

from ane_train.formats.io import tensor_file
from ane_train.formats.io.files import reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.lora import mlx, peft
from ane_train.formats.lora.adapter_files import CONFIG, REVISION_KEY, read_settings
from ane_train.formats.lora.base_record import Base
from ane_train.model import Adapter, Model, ModelConfig
from ane_train.support.errors import Error

BUNDLED_BASE = "base"  # the subfolder for a base model that exists nowhere else


def read_adapter(folder: Folder, config: ModelConfig) -> Adapter:
    if config.pooling:
        raise Error(
            f"{folder.name}: an adapter's folder is read only for a model that writes text, and this one "
            f"{config.pooling.job}; {peft.ADVICE}"
        )
    return _reader_of(folder).read_adapter(folder, config)


def read_adapter_for(folder: Folder, model: Model) -> Adapter:
    """Reads the adapter, and checks what its file holds of the base against the model."""
    adapter = read_adapter(folder, model.config)
    if _reader_of(folder) is peft:
        peft.check_whole_tables(folder, adapter, model)
    return adapter


def read_base_name(folder: Folder) -> tuple[str, str]:
    """Gives the key that names the base model, and the name."""
    reader = _reader_of(folder)
    name = read_settings(folder, reader.check_settings).get(reader.BASE_KEY)
    if not name or not isinstance(name, str):
        raise Error(
            f"{folder.place(CONFIG)}: {reader.BASE_KEY} does not name the base model; "
            "set it to a hub id or a folder"
        )
    return reader.BASE_KEY, name


def read_base_revision(folder: Folder) -> str | None:
    revision = read_settings(folder).get(REVISION_KEY) or None
    if not isinstance(revision, str | None):
        raise Error(f"{folder.place(CONFIG)}: {REVISION_KEY} must be a commit or a branch of the base model")
    return revision


def read_base(folder: Folder) -> Base | None:
    """Reads what an adapter knows of its base, if ane_train wrote it."""
    file = _reader_of(folder).WEIGHTS
    with reading(folder.place(file)):
        return Base.from_metadata(tensor_file.read_metadata(folder.fetch(file)))


def shareable_name(source: str, folder: Path) -> str | None:
    """Spells a base's name for an adapter in `folder` without the user's paths, or gives None if it can't.

    PEFT reads a path from the working directory, so this one starts in the folder that holds the adapter's.
    """
    if not os.path.isabs(source):
        return source
    path, start, home = Path(source).resolve(), folder.resolve().parent, Path.home().resolve()
    if path.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{path.relative_to(home)}"
    if os.path.commonpath([path, start]) == os.sep:
        return None
    relative = os.path.relpath(path, start)
    return relative if Path(relative).parts[:1] == ("..",) else f"./{relative}"


def place_of_base(name: str, folder: Folder) -> str:
    """Gives what opens, from any working directory, the base that the adapter in `folder` calls `name`."""
    if not folder.root:
        return name
    bundled = folder.root / BUNDLED_BASE
    if Path(name).name == BUNDLED_BASE and bundled.is_dir():
        return str(bundled)  # wherever the folder has moved since
    # A path that another program or the user wrote starts in the working directory.
    if name.startswith(".") and (base := read_base(folder)) and base.source == name:
        beside = os.path.normpath(folder.root.resolve().parent / name)
        return name if os.path.exists(name) and not os.path.exists(beside) else beside
    return name


def _reader_of(folder: Folder) -> ModuleType:
    return mlx if {"lora_parameters", "fine_tune_type"} & read_settings(folder).keys() else peft
