"""Takes the text model out of a checkpoint that has other towers too, and puts it back."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats.hf.quantized_config import QUANTIZATION_KEYS
from ane_train.formats.io import durable, tensor_file
from ane_train.formats.io.files import read_object, reading
from ane_train.formats.io.folders import Folder
from ane_train.model import ModelConfig, mapped
from ane_train.model.towers import Towers
from ane_train.support.errors import Error

PLAIN = "model."
IN_TRANSFORMERS = "model.language_model."
IN_MLX_LM = "language_model.model."  # and in files that transformers saves for some families
PREFIXES = (IN_MLX_LM, IN_TRANSFORMERS, PLAIN)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

_FORMAT_VERSION = 1
_KEY = "ane_train.towers"


def stored_name(prefix: str, name: str) -> str:
    """Gives the name in a checkpoint of one of the text model's parameters, or of its adapter's."""
    if name.startswith(PLAIN):
        return prefix + name.removeprefix(PLAIN)
    return f"language_model.{name}" if prefix == IN_MLX_LM else name


def take_apart(
    folder: Folder,
    settings: dict[str, Any],
    config: ModelConfig,
    tensors: Mapping[str, np.ndarray],
    by_mlx: bool,
) -> tuple[dict[str, str], Towers | None]:
    """Gives our name for each stored tensor of the text model, and all the rest."""
    prefix, names = _prefix_of(tensors), text_names(config, tensors)
    if prefix == PLAIN:
        return names, None
    spare = spare_names(config, _renamed(tensors).values())
    others = {name: tensor for name, tensor in tensors.items() if name not in names}
    has_towers = len(others) > len(spare)
    if has_towers:
        fate = "MLX's towers are left out of exports" if by_mlx else "exports keep the rest as it is"
        notice = "%s holds more than a text model. Only the text model is run and trained; %s."
        logging.getLogger("ane_train").warning(notice, folder.name, fate)
    if by_mlx or not has_towers:  # MLX renames and transposes them, so that transformers would not load them.
        return names, Towers(settings, prefix, {}, {})
    processors = {}
    for file in (file for file in PROCESSOR_FILES if file in folder.files):
        with reading(folder.place(file)):
            processors[file] = read_object(folder.fetch(file))
    return names, Towers(settings, prefix, others, processors)


def text_names(config: ModelConfig, stored: Collection[str]) -> dict[str, str]:
    """Gives our name for each of these stored tensors that belongs to the text model."""
    if _prefix_of(stored) == PLAIN:
        ours = {config.architecture.stored_name(name): name for name in config.parameter_shapes()}
        return {name: ours.get(name, name) for name in stored}
    names = _renamed(stored)
    spare = spare_names(config, names.values())
    return {stored: name for stored, name in names.items() if name not in spare}


def _prefix_of(stored: Collection[str]) -> str:
    return next((each for each in PREFIXES if any(name.startswith(each) for name in stored)), PLAIN)


def _renamed(stored: Collection[str]) -> dict[str, str]:
    prefix = _prefix_of(stored)
    ours = {prefix: PLAIN, stored_name(prefix, "lm_head."): "lm_head."}
    return {
        name: own + name.removeprefix(start)
        for name in stored
        for start, own in ours.items()
        if name.startswith(start)
    }


def spare_names(config: ModelConfig, names: Iterable[str]) -> set[str]:
    """Picks the `names` that this family's checkpoints may hold to no purpose."""
    pattern, used = config.architecture.spare_weights, config.parameter_shapes()
    return {
        name
        for name in names
        if pattern and pattern.fullmatch(name) and f"{name.rpartition('.')[0]}.weight" not in used
    }


def whole_settings(towers: Towers | None, config: ModelConfig, text: dict[str, Any]) -> dict[str, Any]:
    """Gives the whole model's config.json, which wraps that of the text model."""
    if not (towers and towers.tensors) and not config.architecture.is_always_wrapped:
        return text
    # mlx-lm takes the vocabulary's size from the outer settings, and transformers the tie.
    outer = {name: text[name] for name in ("vocab_size", "tie_word_embeddings", "dtype", "torch_dtype")}
    inner = {name: value for name, value in text.items() if name != "architectures"}
    if towers and towers.tensors:
        stored = {name: value for name, value in towers.settings.items() if name not in QUANTIZATION_KEYS}
        inner = {name: value for name, value in inner.items() if not name.endswith("_token_id")}
        if alias := config.architecture.other_wrappers.get(stored["model_type"]):
            inner["model_type"] = alias
        return stored | outer | {"text_config": (stored.get("text_config") or {}) | inner}
    outer |= {name: value for name, value in text.items() if name.endswith("_token_id") or name not in inner}
    return outer | {"model_type": config.architecture.wrapped_in, "text_config": inner}


def arrays_of(towers: Towers) -> Iterator[np.ndarray]:
    """Yields the tensors, with no more than one of them in memory."""
    for tensor in towers.tensors.values():
        mapped.check_unchanged(tensor)
        yield tensor
        mapped.check_unchanged(tensor)
        mapped.release_pages(tensor)


def store(towers: Towers, path: Path) -> None:
    """Writes the towers as one file, for a run folder."""
    notes = {name: getattr(towers, name) for name in ("settings", "prefix", "processors")}
    metadata = {_KEY: json.dumps({"format_version": _FORMAT_VERSION, **notes})}
    with durable.writing(path), durable.replacing(path) as partial:
        tensor_file.write_tensors(partial, tensor_file.layout_of(towers.tensors), arrays_of(towers), metadata)


def restore(path: Path) -> Towers:
    with reading(path):
        tensors = tensor_file.map_tensors(path)
        try:
            notes = json.loads(tensor_file.read_metadata(path).get(_KEY, "null"))
        except ValueError:
            notes = None
        match notes:
            case {
                "format_version": 1,
                "settings": dict(settings),
                "prefix": prefix,
                "processors": dict(files),
            }:
                if prefix in PREFIXES and files.keys() <= set(PROCESSOR_FILES):
                    return Towers(settings, prefix, tensors, files)
        raise Error("is damaged, or from a later version of ane_train")
