"""LoRA adapters as mlx-lm saves them: PEFT's matrices transposed, and alpha / rank as one scale."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ane_train.formats.hf import towers
from ane_train.formats.io import tensor_file
from ane_train.formats.io.files import json_bytes, reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.lora import mlx_experts
from ane_train.formats.lora.adapter_files import (
    CONFIG,
    MatrixFile,
    adapted_layers,
    adapter_for,
    base_settings,
    modules_of,
    read_settings,
    warn_of_dropout,
)
from ane_train.formats.lora.base_record import Base
from ane_train.model import Adapter, ModelConfig
from ane_train.model.experts import EXPERTS
from ane_train.support.checks import POSITIVE
from ane_train.support.errors import Error

WEIGHTS = "adapters.safetensors"
BASE_KEY = "model"

_ADVICE = "merge it with mlx_lm.fuse and load the result"


def _matrices(config: ModelConfig) -> MatrixFile:
    def spell(name: str) -> str:
        return config.architecture.name_in_mlx_lm(name).removesuffix(".weight").lower()

    return MatrixFile(WEIGHTS, spell, transposed=True)


def check_settings(settings: dict[str, Any]) -> None:
    kind = "dora" if settings.get("use_dora") else settings.get("fine_tune_type", "lora")
    if kind != "lora":
        raise Error(f"fine_tune_type {kind!r:.60} is not implemented; {_ADVICE}")
    lora = settings.get("lora_parameters")
    if not isinstance(lora, dict) or not {"rank", "scale"} <= lora.keys():
        raise Error("lora_parameters must give the rank and the scale")
    keys = lora.get("keys") or []
    for key in keys if isinstance(keys, list) else [keys]:
        if str(key).endswith(("lm_head", "embed_tokens")):
            raise Error(f"LoRA on {key!r:.60} is not implemented; {_ADVICE}")


def read_adapter(folder: Folder, config: ModelConfig) -> Adapter:
    settings = read_settings(folder, check_settings)
    with reading(folder.place(WEIGHTS)):
        path = folder.fetch(WEIGHTS)
        matrices = _matrices(config).as_in(found := tensor_file.read_shapes(path))
        matrices.refuse_other_modules(found, config, _ADVICE)
        stored = matrices.stored_modules(found, config)
        of_experts = mlx_experts.stored_names(matrices, config) & found.keys()
    lora = settings["lora_parameters"]
    with reading(folder.place(CONFIG)):
        # The keys' default has changed between versions, so the stored tensors name the targets.
        paths, first = {module.path_in_layer for module in stored}, _first_layer(settings, config)
        modules = [each for each in modules_of(config) if each.path_in_layer in paths and each.layer >= first]
        experts = [
            each
            for each in modules_of(config)
            if of_experts and each.target == EXPERTS and each.layer >= first
        ]
        adapter = adapter_for(modules + experts, lora["rank"], POSITIVE.check("scale", lora["scale"]), config)
        adapter.alpha *= adapter.rank
    with reading(folder.place(WEIGHTS)):
        matrices.read_into(adapter, path, modules, config, of_experts)
        mlx_experts.read_into(adapter, path, matrices, config, _ADVICE)
    warn_of_dropout(folder.place(CONFIG), "dropout", lora.get("dropout"))
    return adapter


def _first_layer(settings: dict[str, Any], config: ModelConfig) -> int:
    count = settings.get("num_layers", settings.get("lora_layers"))  # the key's name until 2024
    if type(count) is not int:
        raise Error(f"num_layers must be a whole number, not {count!r:.60}")
    return config.num_hidden_layers - count if count > 0 else 0


def write_adapter(adapter: Adapter, config: ModelConfig, base: Base, folder: Path, dtype: str) -> None:
    settings = {
        **base_settings(base, BASE_KEY),
        "fine_tune_type": "lora",
        "num_layers": len(adapted_layers(adapter, config)),
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,
            "keys": adapter.paths(config) + (mlx_experts.paths(config) if adapter.experts(config) else []),
        },
    }
    (folder / CONFIG).write_bytes(json_bytes(settings))
    is_wrapped = base.is_wrapped or config.architecture.is_always_wrapped
    matrices = replace(_matrices(config), prefix=towers.IN_MLX_LM if is_wrapped else towers.PLAIN)
    matrices.write(
        adapter, config, base, folder, dtype, mlx_experts.stored_tensors(adapter, matrices, config)
    )
