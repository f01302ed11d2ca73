"""How a run or an exported adapter keeps its base: it names a source that will last, or else holds it."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ane_train.formats import fingerprints, manifest
from ane_train.formats.codes import Codes
from ane_train.formats.hf import checkpoint as huggingface
from ane_train.formats.hf.quantized_config import Storage
from ane_train.formats.io import durable
from ane_train.formats.io.folders import Folder
from ane_train.formats.loading import load, peek_tokenizer
from ane_train.formats.lora import adapters
from ane_train.formats.lora.base_record import Base, config_changes
from ane_train.formats.rounded_model import RoundedModel, Rounding
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run import model as run_model
from ane_train.model import Model, mapped
from ane_train.model.adapter import rows_name
from ane_train.model.provenance import Provenance
from ane_train.model.quantized import stored_tensors
from ane_train.support.errors import Error
from ane_train.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("ane_train")


def for_run(model: Model, as_loaded: bool) -> Base:
    """Gives the base that a run stores. With no source, the run has to hold the weights.

    `as_loaded` says that no program has had the chance to edit them.
    """
    model = model.without_adapter()
    found = fingerprints.as_loaded(model) if as_loaded else fingerprints.of_weights(model)
    came = model.provenance
    if came and not _is_replaceable(came) and (as_loaded or _is_at_origin(model, found)):
        return Base(came.source, model.config, found, came.revision, came.scratch, came.seed)
    return Base(None, model.config, found)


def hold(model: Model, fingerprint: str, path: Path) -> None:
    """Puts the frozen weights at `path`, as the very file that a run or an export has, if it can."""
    with durable.writing(path), durable.replacing(path) as partial:
        with suppress(OSError, Error):  # it is on another disk, or has just been replaced
            # A run never writes into its files, but a user may well copy something over an export's.
            is_export = model.provenance and model.provenance.source
            (durable.clone if is_export else os.link)(_own_file(model), partial)
            if fingerprints.of_weights(run_model.model_in(partial, model.base_config)) == fingerprint:
                return
        partial.unlink(missing_ok=True)
        run_checkpoint.write_tensors(partial, model.parameters)
        mapped.check_all(model.parameters.values())


def for_export(model: Model, staging: Path, target: Path, format: str) -> Base:
    """Gives the base that an adapter for `target` names.

    It is written to `staging` if it has no lasting name, or if the model would not stop with its settings.
    """
    model = model.without_adapter()
    found, came = fingerprints.of_weights(model), model.provenance
    made_from = came.made_from if came and came.fingerprint == found else ()
    base = Base(None, model.config, found, made_from=made_from).wrapped_as(model)
    lack = _lack_of_origin(model, format)
    if not lack and model.origin and (name := adapters.shareable_name(model.origin, target)):
        if not came or came.source != model.origin:  # a program has set it
            return replace(base, source=name)
        if not _is_replaceable(came) and _is_at_origin(model, found):
            return replace(base, source=name, revision=came.revision)
    bundled = _bundle(model, found, staging / adapters.BUNDLED_BASE, format)
    why = f", as {model.origin} lacks its {lack}. Load it from there" if lack else ""
    log.info(f"The adapter's base model is kept in {target / adapters.BUNDLED_BASE}{why}")
    name = f"./{target.resolve().name}/{adapters.BUNDLED_BASE}"
    return replace(bundled, source=name, made_from=((model.config, found), *made_from))


def with_rows_in_base(model: Model) -> Model:
    """Moves an adapter's trained rows of tokens into its base, for mlx-lm, whose adapters hold none."""
    if not (adapter := model.adapter) or not adapter.token_ids:
        return model
    dtype = np.dtype(Storage.of(model.parameters).dtype)
    tables = {table: model.plain_weight(table).astype(dtype) for table in adapter.token_ids}
    rows = set(map(rows_name, tables))
    matrices = {name: each for name, each in adapter.parameters.items() if name not in rows}
    bare = replace(adapter, parameters=matrices, token_ids={}, added_rows=0)
    return replace(model, parameters=model.parameters | tables, adapter=bare, origin=None, provenance=None)


def _lack_of_origin(model: Model, format: str) -> str:
    """Names what PEFT or mlx-lm takes from the base and not from the adapter, if the base has another."""
    if not (model.origin and model.provenance and model.provenance.place) or model.config.pooling:
        return ""
    try:
        own, theirs = Tokenizer(model.tokenizer_files), Tokenizer(peek_tokenizer(model.provenance.place))
    except Error:
        return ""
    if not set(own.listed_end_ids) <= set(theirs.listed_end_ids):
        return "stop tokens"
    return "chat template" if format == "mlx" and own.template_sources != theirs.template_sources else ""


def _as_stored(model: Model, format: str) -> Rounding:
    """Gives the smallest form that changes no weight. PEFT loads no codes."""
    storage, parts = Storage.of(model.parameters), stored_tensors(model.parameters).values()
    types = {each.dtype.name for each in parts} - {"uint32"}
    dtype = {"float16": "fp16", "bfloat16": "bf16"}.get(storage.dtype, "fp32")
    if len(types) > 1 or model.config.residual_scale != 1:
        return Rounding()
    if not (usual := storage.quantization):
        return Rounding(dtype)
    if format == "peft" or any(storage.modules.values()):
        return Rounding()
    floats = frozenset(f"{module}.weight" for module in storage.modules)
    return Rounding(dtype, Codes(usual.bits, usual.group_size), uncoded=floats)


def _bundle(model: Model, fingerprint: str, folder: Path, format: str) -> Base:
    """Makes a transformers folder of the model, by copying an export's file if that has its weights."""
    folder.mkdir()
    with suppress(OSError, Error):  # as in `hold`, or the file is in a run's own layout
        huggingface.copy_model(model, _own_file(model), folder)
        if (linked := _base_in(folder)).fingerprint == fingerprint:
            return linked
    (folder / huggingface.WEIGHTS).unlink(missing_ok=True)
    huggingface.write_model(RoundedModel(model, _as_stored(model, format)), folder)
    return _base_in(folder)


def _base_in(folder: Path) -> Base:
    model = huggingface.read_model(Folder.on_disk(folder))
    return Base(None, model.config, fingerprints.of_weights(model)).wrapped_as(model)


def _own_file(model: Model) -> Path:
    """Gives the run's or the export's file that the weights came from."""
    came = model.provenance
    if not came or not came.place or (came.source and not _is_replaceable(came)):
        raise Error("the weights are in no file of ours")
    return _weights_at(came.place).resolve()


def _is_replaceable(came: Provenance) -> bool:
    """Says whether the weights came from an export of ours on this disk, which another may replace."""
    return bool(
        came.place and os.path.isabs(came.source or "") and manifest.is_exported(_weights_at(came.place))
    )


def _weights_at(place: Path) -> Path:
    return place / huggingface.WEIGHTS if place.is_dir() else place


def _is_at_origin(model: Model, fingerprint: str) -> bool:
    """Says whether the model's origin still has its configuration and these weights, with a notice if not."""
    if not (model.origin and model.provenance and model.provenance.place):
        return False
    if difference := _difference(model, fingerprint, model.provenance.place):
        log.warning(f"{model.origin} {difference}, so the adapter's base is stored with the adapter")
    return not difference


def _difference(model: Model, fingerprint: str, place: Path) -> str:
    try:
        there = load(place)
    except Error:
        return "can no longer be loaded"
    if there.origin != str(place):
        return "is no longer a model's folder"
    if config_changes(there.config, model.config):
        return "has another configuration than this model"
    return "" if fingerprints.as_loaded(there) == fingerprint else "has other weights than this model"
