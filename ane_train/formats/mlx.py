"""LoRA adapters as mlx-lm loads them: PEFT's matrices transposed, and alpha / rank as one scale."""

from pathlib import Path

from ane_train.formats import peft, tensor_file
from ane_train.formats.files import json_bytes
from ane_train.model import PROJECTION_PATHS, Adapter, ModelConfig

WEIGHTS = "adapters.safetensors"


def write_adapter(adapter: Adapter, config: ModelConfig, base: str, folder: Path) -> None:
    settings = {
        "model": base,
        "fine_tune_type": "lora",
        "num_layers": config.num_hidden_layers,
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,
            "keys": [PROJECTION_PATHS[target] for target in adapter.targets],
        },
    }
    (folder / peft.CONFIG).write_bytes(json_bytes(settings))
    matrices = {
        name.removesuffix(".weight").lower(): peft.plain_matrix(adapter, name, config).T
        for name in adapter.parameters
    }
    shapes = {name: matrix.shape for name, matrix in matrices.items()}
    tensor_file.write_tensors(folder / WEIGHTS, shapes, matrices.__getitem__)
