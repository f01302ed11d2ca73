"""Writes a model in the format that another program reads."""

import dataclasses
import logging
import os
from pathlib import Path

from ane_train.errors import Error
from ane_train.formats import (
    huggingface,
    huggingface_tokenizer,
    huggingface_writer,
    llama2c,
    llama2c_tokenizer,
    mlx,
    peft,
)
from ane_train.formats.destination import earlier_files, staged
from ane_train.formats.huggingface_config import model_type_of
from ane_train.model import Model, ModelConfig

# Each format, and the file by which a reader recognises it.
_ENTRIES = {
    "hf": huggingface.CONFIG,
    "peft": peft.CONFIG,
    "mlx": peft.CONFIG,
    "llama2c": llama2c.FILE_NAME,
    "llama2c-q8": llama2c.FILE_NAME,
}
EXPORT_FORMATS = tuple(_ENTRIES)

_ADAPTER_WRITERS = {"peft": peft.write_adapter, "mlx": mlx.write_adapter}
_MODEL_FILES = {*_ENTRIES.values(), huggingface.WEIGHTS, huggingface.INDEX, peft.WEIGHTS, mlx.WEIGHTS}


def check_exportable(config: ModelConfig, has_adapter: bool, format: str) -> None:
    """Raise the Error that `export` would, without needing weights."""
    if format not in EXPORT_FORMATS:
        raise Error(f"there is no export format {format!r}; the formats are {', '.join(EXPORT_FORMATS)}")
    if format in _ADAPTER_WRITERS and not has_adapter:
        raise Error(
            f"the format {format} holds a LoRA adapter, and this model has none; "
            "export with the format hf, or train with --lora-rank"
        )
    if _ENTRIES[format] == llama2c.FILE_NAME:
        llama2c.check_writable(config)
    else:
        model_type_of(config)


def export(model: Model, folder: str | os.PathLike[str], format: str = "hf") -> None:
    """Write `model` to `folder`, whole or not at all. The model itself does not change."""
    check_exportable(model.config, model.adapter is not None, format)
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise Error(f"expected the name of a folder to export to, not {folder!r:.80}")
    target = Path(os.path.abspath(os.path.expanduser(folder)))
    origin = os.path.realpath(model.origin) if model.adapter and model.origin else None
    # A bundled base goes with the export that it came with, so an adapter must bring it again.
    replaces_bundle = origin == os.path.realpath(target / peft.BUNDLED_BASE)
    if origin == os.path.realpath(target) or (replaces_bundle and format not in _ADAPTER_WRITERS):
        raise Error(f"{target} holds the base model that the adapter needs; export to another folder")
    if replaces_bundle and f"{peft.BUNDLED_BASE}/{huggingface.CONFIG}" in earlier_files(target):
        model = dataclasses.replace(model, origin=None)
    with staged(target, _ENTRIES[format], _MODEL_FILES) as staging:
        if format == "hf":
            huggingface_writer.write_model(model, staging)
        elif model.adapter and format in _ADAPTER_WRITERS:
            base = model.origin or _bundle_base(model, staging, target)
            _ADAPTER_WRITERS[format](model.adapter, model.config, base, staging)
            huggingface_tokenizer.write_files(model.tokenizer_files, staging)
        else:
            _write_llama2c(model, staging, quantised=format == "llama2c-q8")


def _bundle_base(model: Model, staging: Path, target: Path) -> str:
    """An adapter is useless without its base, so a base that no transformers folder holds goes with it."""
    (staging / peft.BUNDLED_BASE).mkdir()
    huggingface_writer.write_model(dataclasses.replace(model, adapter=None), staging / peft.BUNDLED_BASE)
    base = target / peft.BUNDLED_BASE
    logging.getLogger("ane_train").info("The adapter's base model is written to %s", base)
    return str(base)


def _write_llama2c(model: Model, staging: Path, quantised: bool) -> None:
    llama2c.write_model(model, staging / llama2c.FILE_NAME, quantised)
    if model.tokenizer_files:
        llama2c_tokenizer.write(
            model.tokenizer_files, model.config.vocab_size, staging / llama2c_tokenizer.FILE_NAME
        )
        huggingface_tokenizer.write_files(model.tokenizer_files, staging)
