"""The model folders of transformers and mlx-lm: config.json and safetensors, whole or in shards."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats import fingerprints
from ane_train.formats.hf import mlx_layout, pooled_tokenizer, sentence_transformers, towers
from ane_train.formats.hf import tokenizer as huggingface_tokenizer
from ane_train.formats.hf.config import config_settings, parse_config, wraps_text_model
from ane_train.formats.hf.quantized_config import QUANTIZATION_KEYS, Storage, parse_storage
from ane_train.formats.io import durable, tensor_file
from ane_train.formats.io.files import json_bytes, read_object, reading, without_paths
from ane_train.formats.io.folders import Folder
from ane_train.formats.rounded_model import Piece, RoundedModel
from ane_train.formats.rounding import FLOAT_TYPES
from ane_train.model import Model, ModelConfig
from ane_train.model.mapped import row_blocks
from ane_train.model.parameters import check_shapes, shapes_of
from ane_train.model.provenance import Provenance
from ane_train.model.quantized import Weight, from_stored_tensors, release
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
PICKLE_ADVICE = (
    "a pickle can run any code, so it is never opened. If you trust it, load it with the library that "
    "wrote it and save it as safetensors, for instance with save_pretrained() in transformers or peft"
)


def read_stated_config(folder: Folder) -> ModelConfig:
    """Reads the configuration from config.json alone."""
    return _read_settings(folder)[0]


def read_config(folder: Folder) -> ModelConfig:
    """Reads the configuration, untied if weights that are already on this disk say so."""
    with reading(folder.place(CONFIG)):
        place = folder.fetch(CONFIG).parent
    on_disk = Folder.on_disk(place, folder.name)
    config = read_stated_config(folder if sentence_transformers.MODULES in folder.files else on_disk)
    if config.tie_word_embeddings and not config.pooling:
        with suppress(Error):  # The weights are not downloaded yet, or loading them will name their fault.
            keys = [key for file in _weight_files(on_disk) for key in tensor_file.read_names(place / file)]
            is_wrapped = wraps_text_model(read_object(place / CONFIG))
            names = towers.text_names(config, keys) if is_wrapped else {key: key for key in keys}
            if _lm_head(config) in names.values():  # Mapping a file reads all of it, for its checksums.
                stored = _map_files(on_disk)[0]
                return _as_weights(config, {names[key]: stored[key] for key in stored if key in names})[0]
    return config


def has_weights(folder: Folder) -> bool:
    return bool({WEIGHTS, INDEX} & folder.files or _whole_set_of_shards(folder))


def read_storage(folder: Folder) -> Storage:
    """Reads how the weights are stored, from config.json alone."""
    return _read_settings(folder)[1]


def completed_tokenizer(files: dict[str, bytes], folder: Folder, config: ModelConfig) -> dict[str, bytes]:
    """Adds to the files of a folder's tokenizer what its model needs, if that has a pooled head."""
    if not files or not config.pooling:
        return files
    return sentence_transformers.with_text_rules(
        pooled_tokenizer.with_implied_settings(files, config), folder
    )


def read_model(folder: Folder) -> Model:
    """Reads the folder's model.

    Its weights keep their stored type, and the large ones stay in their files.
    """
    began = time.time()
    stated, storage = _read_settings(folder)
    tokenizer_files = completed_tokenizer(huggingface_tokenizer.read_files(folder), folder, stated)
    tensors, homes = _map_files(folder)
    files = sorted({*homes.values()})
    names, rest = {name: name for name in tensors}, None
    if wraps_text_model(outer := read_object(folder.fetch(CONFIG))):
        by_mlx = any(tensor_file.read_metadata(folder.fetch(file)).get("format") == "mlx" for file in files)
        names, rest = towers.take_apart(folder, outer, stated, tensors, by_mlx or bool(storage.quantization))
    unused = towers.spare_names(stated, names.values())
    tensors = {name: tensors[stored] for stored, name in names.items() if name not in unused}
    homes = {name: homes[stored] for stored, name in names.items()}
    with reading(folder.name):
        if not storage.quantization and (codes := [n for n, t in tensors.items() if t.dtype == np.uint32]):
            raise Error(f"tensor {codes[0]} is U32, but {CONFIG} has no quantization to say what it holds")
        config, weights = _as_weights(stated, tensors)
        check_shapes(shapes_of(weights), expected := config.parameter_shapes())
    for name, tensor in Phase(f"Reading {folder.name}", len(tensors)).over(tensors.items()):
        with reading(folder.place(homes[name])):
            tensor_file.require_finite(name, tensor)
    if config.tie_word_embeddings != stated.tie_word_embeddings:
        notice = "%s says that the embeddings are tied, but %s differs from them, so it is loaded untied."
        logging.getLogger("ane_train").warning(notice, folder.place(CONFIG), _lm_head(config))
    parameters = {name: weights[name] for name in expected}
    settings = folder.fetch(CONFIG)
    provenance = Provenance(
        source=folder.name,
        place=settings.parent,
        revision=folder.revision_of(settings),
        stamp=fingerprints.stamp([settings, *(settings.parent / file for file in files)], began),
    )
    return Model(
        config,
        parameters,
        folder.name,
        pretrained=True,
        tokenizer_files=tokenizer_files,
        origin=folder.name,
        towers=rest,
        provenance=provenance,
    )


def write_model(rounded: RoundedModel, folder: Path) -> None:
    """Writes a folder that transformers loads, or with codes one that mlx-lm loads."""
    model, stored_type = rounded.model, FLOAT_TYPES[rounded.rounding.dtype]
    if rounded.rounding.codes:
        pieces = mlx_layout.pieces_of(rounded)
        settings = mlx_layout.quantization_settings(rounded, pieces)
        _write_settings(replace(model, towers=None), folder, stored_type, settings)  # mlx-lm reads no towers.
        rounded.write(folder / WEIGHTS, pieces, mlx_layout.METADATA)
        return
    rest, pieces = model.towers, []
    prefix = rest.prefix if rest and rest.tensors else towers.PLAIN
    for name, shape in rounded.shapes.items():
        stored = model.config.architecture.stored_shapes(name, shape)
        pieces.append(Piece(name, {towers.stored_name(prefix, each): stored[each] for each in stored}))
    _write_settings(model, folder, stored_type)
    rounded.write(folder / WEIGHTS, pieces, tensor_file.FOR_PYTORCH, rest)


def copy_model(model: Model, weights: Path, folder: Path) -> None:
    """Makes the same folder around a copy of an earlier export's weights. Raises OSError or Error."""
    if tensor_file.read_metadata(weights) != tensor_file.FOR_PYTORCH:
        raise Error(f"{weights} is not an export's file")
    durable.clone(weights, folder / WEIGHTS)
    _write_settings(
        model,
        folder,
        tensor_file.stored_type_of(np.asarray(model.parameters[model.config.network.stem.table])),
    )


def _write_settings(model: Model, folder: Path, stored_type: str, more: dict[str, Any] | None = None) -> None:
    config, own_files = model.config, model.tokenizer_files
    if config.pooling:
        own_files = pooled_tokenizer.with_padding_token(own_files, config)
    files = huggingface_tokenizer.completed(own_files)
    type_names = dict.fromkeys(("dtype", "torch_dtype"), tensor_file.DTYPES[stored_type])
    settings = huggingface_tokenizer.special_token_ids(files)
    if config.pooling:
        settings["pad_token_id"] = pooled_tokenizer.padding_id(files)
    settings |= config_settings(config) | type_names
    processors = model.towers.processors if model.towers else {}
    for file, content in {
        CONFIG: towers.whole_settings(model.towers, model.config, settings) | (more or {}),
        **processors,
    }.items():
        (folder / file).write_bytes(json_bytes(without_paths(content)))
    huggingface_tokenizer.write_files(own_files, folder)
    if config.pooling and not config.pooling.labels:
        sentence_transformers.write_files(config, own_files, folder)


def _read_settings(folder: Folder) -> tuple[ModelConfig, Storage]:
    with reading(folder.place(CONFIG)):
        settings = read_object(folder.fetch(CONFIG))
        config = parse_config({key: value for key, value in settings.items() if key not in QUANTIZATION_KEYS})
        storage = parse_storage(settings)
    if settings.get("architectures") == [config.architecture.bare_class]:
        with reading(folder.place(sentence_transformers.MODULES)):
            folder.confirm_if_absent(sentence_transformers.MODULES)
    if pooling := sentence_transformers.read_pooling(folder):
        config = replace(config, pooling=pooling)
    return config, storage


def _map_files(folder: Folder) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Gives each stored tensor, and the file that holds it."""
    tensors: dict[str, np.ndarray] = {}
    homes: dict[str, str] = {}
    for file in _weight_files(folder):
        with reading(folder.place(file)):
            for name, tensor in tensor_file.map_tensors(folder.fetch(file)).items():
                if name in homes:
                    raise Error(f"tensor {name} is also in {homes[name]}")
                if not name.endswith(".rotary_emb.inv_freq"):  # a table that transformers also recomputes
                    tensors[name], homes[name] = tensor, file
    return tensors, homes


def _lm_head(config: ModelConfig) -> str:
    return f"{config.architecture.lm_head}.weight"


def _as_weights(config: ModelConfig, tensors: dict[str, np.ndarray]) -> tuple[ModelConfig, dict[str, Weight]]:
    """Gives the text model's configuration and weights. As in transformers, a head that differs unties it."""
    shapes, embedding, lm_head = config.parameter_shapes(), config.network.stem.table, _lm_head(config)
    root, converted = config.architecture.root, dict(tensors)
    if config.pooling:
        converted.pop(lm_head, None)
        if not any(name.startswith(root) for name in converted):  # The bare class has saved them.
            converted = {root + name: tensor for name, tensor in converted.items()}
    config.architecture.undo_conversion(config, converted)
    weights = from_stored_tensors(converted, {lm_head: shapes[embedding]} | shapes)
    if config.tie_word_embeddings and lm_head in weights:
        # A tied matrix may be stored under either name, or under both.
        if not _are_equal(weights[lm_head], weights.setdefault(embedding, weights[lm_head])):
            return replace(config, tie_word_embeddings=False), weights
        del weights[lm_head]
    return config, weights


def _are_equal(first: Weight, second: Weight) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    for rows in row_blocks(first.shape):
        if not np.array_equal(np.asarray(first[rows], np.float32), np.asarray(second[rows], np.float32)):
            return False
        release(first[rows])
        release(second[rows])
    return True


def _weight_files(folder: Folder) -> list[str]:
    if WEIGHTS in folder.files:
        return [WEIGHTS]
    whole_set = _whole_set_of_shards(folder)
    if INDEX in folder.files:
        with reading(folder.place(INDEX)):
            shards = read_object(folder.fetch(INDEX)).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise Error("weight_map must map each tensor's name to a file")
        # MLX's converters may copy the index of the model that they converted, which had other shards.
        if (named := set(shards.values())) <= folder.files or not whole_set:
            return sorted(named)
    if whole_set:
        return whole_set
    for file in sorted(folder.files):
        if file.endswith(PICKLE_SUFFIXES) or (file.startswith("pytorch_model") and file.endswith(".bin")):
            raise Error(f"{folder.name}: the only weights are in {file}, and {PICKLE_ADVICE}")
    raise Error(f"{folder.name}: has neither {WEIGHTS} nor {INDEX}")


def _whole_set_of_shards(folder: Folder) -> list[str]:
    """Gives the shards 1 to N of N, if the folder has exactly one such set."""
    counts = {int(match[1]) for file in folder.files if (match := _SHARD.fullmatch(file))}
    sets = ([f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)] for count in counts)
    whole = [shards for shards in sets if folder.files.issuperset(shards)]
    return whole[0] if len(whole) == 1 else []
