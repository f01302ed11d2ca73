"""Writes a model folder that transformers loads, with any adapter merged."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ane_train.formats import huggingface_tokenizer, tensor_file, towers
from ane_train.formats.files import json_bytes
from ane_train.formats.huggingface import CONFIG, WEIGHTS
from ane_train.formats.huggingface_config import config_settings, model_type_of
from ane_train.formats.rounding import FLOAT_TYPES, MergedWeights
from ane_train.model import Model


def write_model(model: Model, folder: Path, dtype: str = "fp32") -> None:
    stored_type = FLOAT_TYPES[dtype]
    type_names = dict.fromkeys(("dtype", "torch_dtype"), tensor_file.DTYPES[stored_type])
    token_ids = huggingface_tokenizer.special_token_ids(
        huggingface_tokenizer.completed(model.tokenizer_files)
    )
    settings = config_settings(model.config) | type_names | token_ids
    (folder / CONFIG).write_bytes(json_bytes(towers.whole_settings(model.towers, model.config, settings)))
    huggingface_tokenizer.write_files(model.tokenizer_files, folder)
    if model_type_of(model.config) == "qwen2":
        huggingface_tokenizer.warn_unless_qwen2(model.tokenizer_files)

    shapes, weights = model.config.parameter_shapes(), MergedWeights(model)
    layout = {name: (stored_type, shape) for name, shape in shapes.items()}
    blocks: Iterable[np.ndarray] = (block for name in shapes for block in weights.blocks(name, dtype))
    if (rest := model.towers) and rest.tensors:
        layout = {towers.stored_name(rest.prefix, name): entry for name, entry in layout.items()}
        layout, blocks = (
            layout | dict(towers.layout_of(rest)),
            itertools.chain(blocks, towers.arrays_of(rest)),
        )
        for file, content in rest.processors.items():
            (folder / file).write_bytes(json_bytes(content))
    tensor_file.write_tensors(folder / WEIGHTS, layout, blocks, tensor_file.FOR_PYTORCH)
    weights.warn_if_adapter_is_lost(dtype)
