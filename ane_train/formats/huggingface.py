"""Reads model folders as transformers saves them: config.json and safetensors, whole or in shards."""

from pathlib import Path

import numpy as np

from ane_train.errors import Error
from ane_train.formats import huggingface_tokenizer, tensor_file
from ane_train.formats.files import read_object, reading
from ane_train.formats.folders import Folder
from ane_train.formats.huggingface_config import parse_config
from ane_train.model import Model, ModelConfig
from ane_train.model.config import CLASSIFIER, EMBEDDING, Shapes
from ane_train.model.parameters import check_shapes

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
PICKLE_ADVICE = (
    "a pickle can run any code, so it is never opened. If you trust it, load it with the library that "
    "wrote it and save it as safetensors, for instance with save_pretrained() in transformers or peft"
)


def read_config(folder: Folder) -> ModelConfig:
    with reading(folder.place(CONFIG)):
        return parse_config(read_object(folder.fetch(CONFIG)))


def read_model(folder: Folder) -> Model:
    config = read_config(folder)
    tokenizer_files = huggingface_tokenizer.read_files(folder)
    found, homes = _survey(folder)
    expected = config.parameter_shapes()
    # A tied matrix may be stored under either name, or under both.
    stored_as = {name: name for name in expected}
    has_spare_classifier = config.tie_word_embeddings and CLASSIFIER in found and EMBEDDING in found
    if config.tie_word_embeddings and CLASSIFIER in found:
        shape = found.pop(CLASSIFIER)
        if EMBEDDING not in found:
            found[EMBEDDING], stored_as[EMBEDDING] = shape, CLASSIFIER
    with reading(folder.name):
        check_shapes(found, expected)

    def read(name: str) -> np.ndarray:
        with reading(folder.place(homes[name].name)):
            return tensor_file.read_tensor(homes[name], name)

    # Compared before the rest is read, so that the spare copy does not raise the peak.
    if has_spare_classifier and not np.array_equal(read(CLASSIFIER), read(EMBEDDING)):
        raise Error(
            f"{folder.place(CONFIG)}: tie_word_embeddings is true, but {CLASSIFIER} differs from "
            f"{EMBEDDING}; set it to false to use both"
        )
    parameters = {name: read(stored) for name, stored in stored_as.items()}
    return Model(
        config, parameters, folder.name, pretrained=True, tokenizer_files=tokenizer_files, origin=folder.name
    )


def _survey(folder: Folder) -> tuple[Shapes, dict[str, Path]]:
    """Each stored tensor's shape, and the file that holds it."""
    shapes: Shapes = {}
    homes: dict[str, Path] = {}
    for file in _weight_files(folder):
        with reading(folder.place(file)):
            path = folder.fetch(file)
            for name, shape in tensor_file.read_shapes(path).items():
                if name in homes:
                    raise Error(f"tensor {name} is also in {homes[name].name}")
                if not name.endswith(".rotary_emb.inv_freq"):  # a table that transformers also recomputes
                    shapes[name], homes[name] = shape, path
    return shapes, homes


def _weight_files(folder: Folder) -> list[str]:
    if WEIGHTS in folder.files:
        return [WEIGHTS]
    if INDEX in folder.files:
        with reading(folder.place(INDEX)):
            shards = read_object(folder.fetch(INDEX)).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise Error("weight_map must map each tensor's name to a file")
            return sorted(set(shards.values()))
    for file in sorted(folder.files):
        if file.endswith(PICKLE_SUFFIXES) or (file.startswith("pytorch_model") and file.endswith(".bin")):
            raise Error(f"{folder.name}: the only weights are in {file}, and {PICKLE_ADVICE}")
    raise Error(f"{folder.name}: has neither {WEIGHTS} nor {INDEX}")
