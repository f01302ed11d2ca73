"""Writes a model in the format that another program reads."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import NamedTuple

from ane_train.errors import Error
from ane_train.formats import (
    adapters,
    bases,
    gguf_model,
    huggingface,
    huggingface_tokenizer,
    llama2c,
    llama2c_tokenizer,
    mlx,
    modelfile,
    peft,
    proofs,
    run_checkpoint,
    run_folder,
    towers,
)
from ane_train.formats.adapter_files import Base
from ane_train.formats.destination import earlier_files, staged
from ane_train.formats.folders import Folder
from ane_train.formats.gguf_families import family_of
from ane_train.formats.huggingface_config import model_type_of
from ane_train.formats.rounding import FLOAT_TYPES, Q8_0
from ane_train.model import Model, ModelConfig
from ane_train.model.quantized import QuantizedWeight


class _Format(NamedTuple):
    entry: str  # the file by which a reader recognises it
    dtypes: tuple[str, ...]  # the default first


_FORMATS = {
    "hf": _Format(huggingface.CONFIG, tuple(FLOAT_TYPES)),
    "gguf": _Format(gguf_model.FILE_NAME, ("fp16", "bf16", Q8_0, "fp32")),
    "peft": _Format(adapters.CONFIG, tuple(FLOAT_TYPES)),
    "mlx": _Format(adapters.CONFIG, tuple(FLOAT_TYPES)),
    "llama2c": _Format(llama2c.FILE_NAME, ("fp32",)),
    "llama2c-q8": _Format(llama2c.FILE_NAME, ()),
}
EXPORT_FORMATS = tuple(_FORMATS)
ENTRY_FILES = sorted({format.entry for format in _FORMATS.values()})
EXPORT_DTYPES = (*FLOAT_TYPES, Q8_0)

_ADAPTER_WRITERS = {"peft": peft.write_adapter, "mlx": mlx.write_adapter}
_MODEL_FILES = {
    *(huggingface.CONFIG, huggingface.WEIGHTS, huggingface.INDEX),
    *(adapters.CONFIG, peft.WEIGHTS, mlx.WEIGHTS, llama2c.FILE_NAME),
}


def check_format(format: str, dtype: str | None = None) -> None:
    """Raise the Error that `export` would for any model."""
    if format not in EXPORT_FORMATS:
        raise Error(f"there is no export format {format!r}; the formats are {', '.join(EXPORT_FORMATS)}")
    if dtype is not None and dtype not in (dtypes := _FORMATS[format].dtypes):
        offered = f"it offers {', '.join(dtypes)}" if dtypes else "leave the dtype out"
        raise Error(f"the format {format} has no dtype {dtype!r:.40}; {offered}")
    if format == "gguf":
        gguf_model.require_package()


def check_exportable(config: ModelConfig, has_adapter: bool, format: str, dtype: str | None = None) -> None:
    """Raise the Error that `export` would, without needing weights."""
    check_format(format, dtype)
    if format in _ADAPTER_WRITERS and not has_adapter:
        raise Error(
            f"the format {format} holds a LoRA adapter, and this model has none; "
            "export with the format hf, or train with --lora-rank"
        )
    if _FORMATS[format].entry == llama2c.FILE_NAME:
        llama2c.check_writable(config)
    elif format == "gguf":
        family_of(config)
    else:
        model_type_of(config)


def checked_target(folder: str | os.PathLike[str]) -> Path:
    """The absolute path of a folder that may take an export. Only training writes to a run."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise Error(f"expected the name of a folder to export to, not {folder!r:.80}")
    target = Path(os.path.abspath(os.path.expanduser(folder)))
    if owner := run_folder.owner_of(target):
        raise Error(f"{target} is part of the run {owner}; export to a folder of its own")
    if run_folder.is_run_folder(target):
        raise Error(f"{target} holds a run or a checkpoint; export to a folder of its own")
    return target


def export(
    model: Model, folder: str | os.PathLike[str], format: str = "hf", dtype: str | None = None
) -> None:
    """Write `model` to `folder`, whole or not at all. The model itself does not change.

    `dtype` is fp32, fp16 or bf16, or q8_0 for gguf. The default is fp32, and fp16 for gguf.
    """
    check_exportable(model.config, model.adapter is not None, format, dtype)
    target = checked_target(folder)
    model.check_arrays()
    if model.adapter:
        model = _with_base_kept(model, target, format)
    entry, dtypes = _FORMATS[format]
    own_files: tuple[str, ...] = (
        (entry, modelfile.FILE_NAME) if format == "gguf" else huggingface_tokenizer.FILE_PATTERNS
    )
    own_files += towers.PROCESSOR_FILES if format == "hf" and model.towers else ()
    with staged(target, entry, {*_MODEL_FILES, *own_files}) as staging:
        if format == "hf":
            huggingface.write_model(model, staging, dtype or dtypes[0])
        elif format == "gguf":
            gguf_model.write_model(model, staging, dtype or dtypes[0], target.name)
        elif model.adapter and format in _ADAPTER_WRITERS:
            base = _base_for_adapter(model, staging, target)
            _ADAPTER_WRITERS[format](model.adapter, model.config, base, staging, dtype or dtypes[0])
            huggingface_tokenizer.write_files(model.tokenizer_files, staging)
            if bits := not _is_quantised(model) and model.adapter.base_bits:
                _warn_of_rounded_base(base.name, bits, format)
            elif format == "peft" and base.name == model.origin and _is_quantised(model):
                _warn_of_quantised_base()
        else:
            _write_llama2c(model, staging, quantised=format == "llama2c-q8")
        checked_target(target)  # a run may have begun there meanwhile


def _with_base_kept(model: Model, target: Path, format: str) -> Model:
    """Refuses to replace what the model's adapter needs in order to be loaded again."""
    real, came = Path(os.path.realpath(target)), model.provenance
    names = [model.origin, *([came.source, came.by_way_of] if came and not came.scratch else [])]
    needed = {Path(os.path.realpath(name)) for name in names if name and os.path.isabs(name)}
    if format in _ADAPTER_WRITERS and (target / adapters.CONFIG).exists():
        needed.discard(real)  # the new adapter leads to the same base
    # A bundled base goes with the export that it came with, so an adapter must bring it again.
    replaces_bundle = Path(os.path.realpath(target / adapters.BUNDLED_BASE)) in needed
    replaces_bundle &= f"{adapters.BUNDLED_BASE}/{huggingface.CONFIG}" in earlier_files(target)
    if needed & {real, real / llama2c.FILE_NAME} or (replaces_bundle and format not in _ADAPTER_WRITERS):
        raise Error(f"{target} holds the base model that the run or adapter needs; export to another folder")
    return dataclasses.replace(model, origin=None) if replaces_bundle else model


def _base_for_adapter(model: Model, staging: Path, target: Path) -> Base:
    """The base that an exported adapter names. One that no transformers folder holds goes with it."""
    fingerprint, came = run_checkpoint.fingerprint(model.parameters), model.provenance
    forms = [
        (model.config, fingerprint),
        *(came.made_from if came and came.fingerprint == fingerprint else ()),
    ]
    is_set_by_hand = model.origin and (not came or came.source != model.origin)
    if model.origin and (is_set_by_hand or bases.is_at_origin(model, fingerprint)):
        revision = came.revision if came and not is_set_by_hand else None
        return Base(
            model.origin, revision, proofs.BaseProof(model.origin, forms).to_metadata(), bool(model.towers)
        )
    name, bundle = str(checked_target(target / adapters.BUNDLED_BASE)), staging / adapters.BUNDLED_BASE
    bundle.mkdir()
    huggingface.write_model(dataclasses.replace(model, adapter=None), bundle)
    logging.getLogger("ane_train").info("The adapter's base model is written to %s", name)
    written = huggingface.read_model(Folder.on_disk(bundle))
    forms.insert(0, (written.config, run_checkpoint.fingerprint(written.parameters)))
    return Base(name, None, proofs.BaseProof(name, forms).to_metadata(), bool(written.towers))


def _is_quantised(model: Model) -> bool:
    return any(isinstance(weight, QuantizedWeight) for weight in model.parameters.values())


def _warn_of_quantised_base() -> None:
    logging.getLogger("ane_train").warning(
        "The adapter belongs to weights that are quantised as in MLX, which PEFT cannot load. On the "
        "unquantised model its outputs will differ a little; the formats hf and mlx keep them."
    )


def _warn_of_rounded_base(base: str, bits: int, format: str) -> None:
    way = (
        f"give mlx-lm what `mlx_lm.convert -q --q-bits {bits}` makes of it"
        if format == "mlx"
        else "export with the format hf"
    )
    logging.getLogger("ane_train").warning(
        f"The adapter learnt on {base} rounded to {bits} bits, so on that model as it is its outputs will "
        f"differ a little. To keep them, {way}."
    )


def _write_llama2c(model: Model, staging: Path, quantised: bool) -> None:
    llama2c.write_model(model, staging / llama2c.FILE_NAME, quantised)
    if model.tokenizer_files:
        llama2c_tokenizer.write(
            model.tokenizer_files, model.config.vocab_size, staging / llama2c_tokenizer.FILE_NAME
        )
        huggingface_tokenizer.write_files(model.tokenizer_files, staging)
