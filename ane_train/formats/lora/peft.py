"""LoRA adapters as the PEFT library saves them."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ane_train.formats.hf import towers
from ane_train.formats.hf.checkpoint import PICKLE_ADVICE
from ane_train.formats.io import tensor_file
from ane_train.formats.io.files import json_bytes, reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.lora import peft_tokens
from ane_train.formats.lora.adapter_files import (
    CONFIG,
    REVISION_KEY,
    MatrixFile,
    Module,
    adapted_layers,
    adapter_for,
    base_settings,
    modules_of,
    read_settings,
    warn_of_dropout,
)
from ane_train.formats.lora.base_record import Base
from ane_train.model import Adapter, Model, ModelConfig
from ane_train.model.experts import EXPERTS
from ane_train.support.errors import Error

WEIGHTS = "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"

_MATRICES = MatrixFile(WEIGHTS, lambda name: f"base_model.model.{name}", transposed=False)
ADVICE = (
    "merge the adapter with peft.PeftModel.from_pretrained(base, adapter).merge_and_unload(), "
    "save that and its tokenizer with save_pretrained(folder), and load the folder"
)

# Any other setting must be off: PEFT keeps adding variants, and each changes the mathematics.
_UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", peft_tokens.KEY),
    "fan_in_fan_out",  # PEFT itself sets it by the kind of module
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *(BASE_KEY, REVISION_KEY, "inference_mode", "peft_version", "auto_mapping", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),  # inert by themselves
}
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    # The other initialisations, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def check_settings(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise Error(f"peft_type {settings.get('peft_type')!r:.60} is not implemented; only 'LORA' is")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise Error(f"task_type {settings['task_type']!r:.60} is not implemented; only 'CAUSAL_LM' is")
    for name, value in settings.items():
        is_off = value is None or value is False or value in ([], {})
        if not (is_off or name in _UNDERSTOOD or value in _ALLOWED_VALUES.get(name, ())):
            raise Error(f"{name} = {json.dumps(value):.100} is not implemented; {ADVICE}")


def read_adapter(folder: Folder, config: ModelConfig) -> Adapter:
    settings = read_settings(folder, check_settings)
    if WEIGHTS not in folder.files and "adapter_model.bin" in folder.files:
        raise Error(f"{folder.name}: the only weights are in adapter_model.bin, and {PICKLE_ADVICE}")
    with reading(folder.place(WEIGHTS)):
        path = folder.fetch(WEIGHTS)
        found = tensor_file.read_shapes(path)
        for table in (config.architecture.lm_head, config.architecture.embedding.rpartition(".")[2]):
            if any(f".{table}.lora_" in name for name in found):
                raise Error(f"LoRA on {table} is not implemented; {ADVICE}")
        matrices = _MATRICES.as_in(found)
        matrices.refuse_other_modules(found, config, ADVICE)
    with reading(folder.place(CONFIG)):
        modules = _adapted_modules(settings, config, matrices.stored_modules(found, config), matrices.prefix)
        _check_experts(settings, modules)
        adapter = adapter_for(modules, settings.get("r", 8), settings.get("lora_alpha", 8), config)
        if settings.get("use_rslora"):
            adapter.alpha *= math.sqrt(adapter.rank)  # its scale is alpha / sqrt(rank)
        listed = peft_tokens.listed_ids(settings, matrices, config)
    with reading(folder.place(WEIGHTS)):
        matrices.read_into(adapter, path, modules, config, peft_tokens.stored_names(matrices, config))
        peft_tokens.read_into(adapter, path, listed, matrices, config)
    warn_of_dropout(folder.place(CONFIG), "lora_dropout", settings.get("lora_dropout"))
    return adapter


def check_whole_tables(folder: Folder, adapter: Adapter, model: Model) -> None:
    with reading(folder.place(WEIGHTS)):
        path = folder.fetch(WEIGHTS)
        peft_tokens.check_whole_tables(path, _MATRICES.as_in(tensor_file.read_shapes(path)), adapter, model)


def _adapted_modules(
    settings: dict[str, Any], config: ModelConfig, stored: list[Module], prefix: str
) -> list[Module]:
    """Gives the modules that PEFT adapts with these settings."""
    targets, excluded = settings.get("target_modules"), settings.get("exclude_modules") or []
    if not isinstance(targets, list) or not isinstance(excluded, list):
        return stored  # A pattern from a file is never run: the stored tensors show what it matched.
    layers = settings.get("layers_to_transform")
    if layers in (None, []):
        layers = list(range(config.num_hidden_layers))
    layers = layers if isinstance(layers, list) else [layers]

    def is_among(module: Module, endings: list[Any]) -> bool:
        return any(f".{towers.stored_name(prefix, module.path)}".endswith(f".{ending}") for ending in endings)

    return [module for module in stored if module.target == EXPERTS] + [
        module
        for module in modules_of(config)
        if module.target != EXPERTS
        and (
            towers.stored_name(prefix, module.path) in targets
            or (is_among(module, targets) and module.layer in layers)
        )
        and not is_among(module, excluded)
    ]


def _check_experts(settings: dict[str, Any], modules: list[Module]) -> None:
    """Refuses LoRA on other parameters than both stacks of a layer's experts."""
    layers = Counter(module.layer for module in modules if module.target == EXPERTS)
    if 1 in layers.values() or (settings.get("target_parameters") and not layers):
        raise Error(f"target_parameters is implemented only for both stacks of experts together; {ADVICE}")


def write_adapter(adapter: Adapter, config: ModelConfig, base: Base, folder: Path, dtype: str) -> None:
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **base_settings(base, BASE_KEY),
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(config.adapted_projections(adapter.targets)),
        "bias": "none",
        "inference_mode": True,
        **peft_tokens.settings_of(adapter),
    }
    layers, matrices = adapted_layers(adapter, config), _MATRICES
    # Other towers have modules of the same names, and PEFT would take a name such as up_proj to mean experts.
    if base.is_wrapped or config.network.experts:
        numbers, modules = "|".join(map(str, layers)), "|".join(map(re.escape, adapter.paths(config)))
        settings["target_modules"] = rf"model\.(language_model\.)?layers\.({numbers})\.({modules})"
        matrices = replace(_MATRICES, prefix=towers.IN_TRANSFORMERS if base.is_wrapped else towers.PLAIN)
        if base.whole_class:
            # On the text model alone, which AutoModelForCausalLM may give, PEFT would leave out every
            # matrix with only a warning. So no name matches there, and AutoPeftModel is told the class,
            # which it heeds only where there is no task.
            settings["target_modules"] = rf"{re.escape(matrices.prefix)}layers\.({numbers})\.({modules})"
            settings["task_type"] = None
            settings["auto_mapping"] = {
                "base_model_class": base.whole_class,
                "parent_library": "transformers",
            }
    elif layers.start:
        pattern = config.network.layer_prefix.rpartition(".")[2]
        settings |= {"layers_to_transform": list(layers), "layers_pattern": pattern}
    if experts := adapter.experts(config):
        start = f"{matrices.prefix}layers" if base.whole_class else "layers"
        stacks = (f"{start}.{layer}.{stack}" for layer, node in experts.items() for stack in node.stacks)
        settings["target_parameters"] = list(stacks)
        settings["target_modules"] = settings["target_modules"] if adapter.paths(config) else []
    if config.network.transposed:
        settings["fan_in_fan_out"] = True
    (folder / CONFIG).write_bytes(json_bytes(settings))
    matrices.write(adapter, config, base, folder, dtype)
