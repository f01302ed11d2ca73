"""Writes a model folder that transformers loads, with any adapter merged."""

from pathlib import Path

from ane_train.formats import huggingface_tokenizer, tensor_file
from ane_train.formats.files import json_bytes
from ane_train.formats.huggingface import CONFIG, WEIGHTS
from ane_train.formats.huggingface_config import config_settings, model_type_of
from ane_train.formats.rounding import FLOAT_TYPES, MergedWeights
from ane_train.model import Model


def write_model(model: Model, folder: Path, dtype: str = "fp32") -> None:
    stored_type = FLOAT_TYPES[dtype]
    type_names = dict.fromkeys(("dtype", "torch_dtype"), tensor_file.DTYPES[stored_type].name)
    token_ids = huggingface_tokenizer.special_token_ids(
        huggingface_tokenizer.completed(model.tokenizer_files)
    )
    (folder / CONFIG).write_bytes(json_bytes(config_settings(model.config) | type_names | token_ids))
    huggingface_tokenizer.write_files(model.tokenizer_files, folder)
    if model_type_of(model.config) == "qwen2":
        huggingface_tokenizer.warn_unless_qwen2(model.tokenizer_files)

    layout = {name: (stored_type, shape) for name, shape in model.config.parameter_shapes().items()}
    weights = MergedWeights(model)
    blocks = (block for name in layout for block in weights.blocks(name, dtype))
    tensor_file.write_tensors(folder / WEIGHTS, layout, blocks, tensor_file.FOR_PYTORCH)
    weights.warn_if_adapter_is_lost(dtype)
