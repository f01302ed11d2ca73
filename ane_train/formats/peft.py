"""LoRA adapters as the PEFT library saves them."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.errors import Error
from ane_train.formats import tensor_file
from ane_train.formats.files import json_bytes, read_object, reading
from ane_train.formats.folders import Folder
from ane_train.formats.huggingface import PICKLE_ADVICE
from ane_train.model import PROJECTION_PATHS, Adapter, ModelConfig
from ane_train.model.config import Shapes, writes_to_residual
from ane_train.model.parameters import check_shapes

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BUNDLED_BASE = "base"  # the subfolder for a base model that exists nowhere else

_PREFIX = "base_model.model."

# Any other setting must be off: PEFT keeps adding variants, and each changes the mathematics.
_UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules"),
    *("base_model_name_or_path", "inference_mode", "peft_version", "auto_mapping", "runtime_config"),
    *("megatron_core", "qalora_group_size", "layers_pattern", "eva_config"),  # inert by themselves
}
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "revision": ("main",),
    # The other initialisations, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def _read_settings(folder: Folder) -> dict[str, Any]:
    if CONFIG not in folder.files:
        raise Error(
            "the file is missing, so this is no PEFT adapter; "
            "give a run as --model, or first export it with --format peft"
        )
    settings = read_object(folder.fetch(CONFIG))
    if "lora_parameters" in settings:
        raise Error(
            "this is an mlx-lm adapter, which is not read; merge it with mlx_lm.fuse and load the result"
        )
    if settings.get("peft_type") != "LORA":
        raise Error(f"peft_type {settings.get('peft_type')!r:.60} is not implemented; only 'LORA' is")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise Error(f"task_type {settings['task_type']!r:.60} is not implemented; only 'CAUSAL_LM' is")
    for name, value in settings.items():
        is_off = value is None or value is False or value in ([], {})
        if not (is_off or name in _UNDERSTOOD or value in _ALLOWED_VALUES.get(name, ())):
            raise Error(
                f"{name} = {json.dumps(value):.100} is not implemented; "
                "merge the adapter with PEFT's merge_and_unload() and load the saved result"
            )
    return settings


def read_base_name(folder: Folder) -> str:
    with reading(folder.place(CONFIG)):
        name = _read_settings(folder).get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise Error(
                "base_model_name_or_path does not name the base model; set it to a hub id or a folder"
            )
        return name


def read_adapter(folder: Folder, config: ModelConfig) -> Adapter:
    with reading(folder.place(CONFIG)):
        settings = _read_settings(folder)
    if WEIGHTS not in folder.files and "adapter_model.bin" in folder.files:
        raise Error(f"{folder.name}: the only weights are in adapter_model.bin, and {PICKLE_ADVICE}")
    with reading(folder.place(WEIGHTS)):
        path = folder.fetch(WEIGHTS)
        found = tensor_file.read_shapes(path)
    with reading(folder.place(CONFIG)):
        adapter = Adapter(settings.get("r", 8), settings.get("lora_alpha", 8), _targets(settings, found))
        if settings.get("use_rslora"):
            adapter.alpha *= math.sqrt(adapter.rank)  # its scale is alpha / sqrt(rank)
    shapes = adapter.parameter_shapes(config)
    with reading(folder.place(WEIGHTS)):
        check_shapes(found, {_PREFIX + name: shape for name, shape in shapes.items()})
        for name in shapes:
            stored = np.asarray(tensor_file.read_tensor(path, _PREFIX + name), np.float32)
            adapter.parameters[name] = stored / _folded_scale(name, config)
    if settings.get("lora_dropout"):
        logging.getLogger("ane_train").warning(
            "%s: lora_dropout = %s is not implemented. Outputs are the same; more training has no dropout.",
            folder.place(CONFIG),
            settings["lora_dropout"],
        )
    return adapter


def _targets(settings: dict[str, Any], found: Shapes) -> tuple[str, ...]:
    modules = settings.get("target_modules")
    if isinstance(modules, list):
        return tuple(str(module).rpartition(".")[2] for module in modules)
    # A pattern from a file is never run: the stored tensors show what it matched.
    return tuple(target for target in PROJECTION_PATHS if any(f".{target}." in name for name in found))


def _folded_scale(name: str, config: ModelConfig) -> np.float32:
    """An exported base has the residual scale in its weights, so an adapter for it has it in B."""
    return np.float32(config.residual_scale if ".lora_B." in name and writes_to_residual(name) else 1)


def plain_matrix(adapter: Adapter, name: str, config: ModelConfig) -> np.ndarray:
    return adapter.parameters[name] * _folded_scale(name, config)


def write_adapter(adapter: Adapter, config: ModelConfig, base: str, folder: Path) -> None:
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(adapter.targets),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / CONFIG).write_bytes(json_bytes(settings))
    shapes = {_PREFIX + name: shape for name, shape in adapter.parameter_shapes(config).items()}
    tensor_file.write_tensors(
        folder / WEIGHTS, shapes, lambda name: plain_matrix(adapter, name.removeprefix(_PREFIX), config)
    )
