"""Writes a model folder that transformers loads, with any adapter merged."""

from pathlib import Path

from ane_train.formats import huggingface_tokenizer, tensor_file
from ane_train.formats.files import json_bytes
from ane_train.formats.huggingface import CONFIG, WEIGHTS
from ane_train.formats.huggingface_config import config_settings, model_type_of
from ane_train.model import Model


def write_model(model: Model, folder: Path) -> None:
    token_ids = huggingface_tokenizer.special_token_ids(model.tokenizer_files)
    (folder / CONFIG).write_bytes(json_bytes(config_settings(model.config) | token_ids))
    huggingface_tokenizer.write_files(model.tokenizer_files, folder)
    if model_type_of(model.config) == "qwen2":
        huggingface_tokenizer.warn_unless_qwen2(model.tokenizer_files)
    tensor_file.write_tensors(folder / WEIGHTS, model.config.parameter_shapes(), model.plain_weight)
