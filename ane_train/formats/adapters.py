"""Reads an adapter's folder. PEFT and mlx-lm give their settings one file name, so its keys tell which."""

from types import ModuleType

from ane_train.errors import Error
from ane_train.formats import mlx, peft, tensor_file
from ane_train.formats.adapter_files import CONFIG, REVISION_KEY, read_settings
from ane_train.formats.files import reading
from ane_train.formats.folders import Folder
from ane_train.formats.proofs import BaseProof
from ane_train.model import Adapter, ModelConfig

BUNDLED_BASE = "base"  # the subfolder for a base model that exists nowhere else


def read_adapter(folder: Folder, config: ModelConfig) -> Adapter:
    return _reader_of(folder).read_adapter(folder, config)


def read_base_name(folder: Folder) -> tuple[str, str]:
    """The key that names the base model, and the name."""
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


def read_base_proof(folder: Folder) -> BaseProof | None:
    """What an adapter that `read_adapter` has accepted knows of its base, if ane_train wrote it."""
    file = _reader_of(folder).WEIGHTS
    with reading(folder.place(file)):
        return BaseProof.from_metadata(tensor_file.read_metadata(folder.fetch(file)))


def _reader_of(folder: Folder) -> ModuleType:
    return mlx if {"lora_parameters", "fine_tune_type"} & read_settings(folder).keys() else peft
