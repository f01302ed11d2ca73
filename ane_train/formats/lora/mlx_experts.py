"""LoRA on routed experts as mlx-lm has it: A and B with an axis of experts, for gate, up and down apart."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ane_train.formats.io import tensor_file
from ane_train.formats.lora.adapter_files import MatrixFile
from ane_train.model import Adapter, ModelConfig
from ane_train.model.adapter import expert_matrices, matrix_names
from ane_train.model.parameters import check_shapes, shapes_of
from ane_train.support.errors import Error


def paths(config: ModelConfig) -> list[str]:
    """Gives the three modules' paths in a layer."""
    return [f"{config.architecture.experts_in_mlx_lm}.{name}_proj" for name in ("gate", "up", "down")]


def stored_names(matrices: MatrixFile, config: ModelConfig) -> set[str]:
    """Names every such tensor that a file may have."""
    return {name for layer in config.network.experts for name in _names_in(layer, matrices, config)}


def stored_tensors(adapter: Adapter, matrices: MatrixFile, config: ModelConfig) -> dict[str, np.ndarray]:
    views = _views(adapter, matrices, config)
    return {name: view * _folded_scale(name, config) for name, view in views.items()}


def _folded_scale(name: str, config: ModelConfig) -> np.float32:
    """An exported base has the residual scale in its down projections, so their B has it too."""
    return np.float32(config.residual_scale if name.endswith("down_proj.lora_b") else 1)


def _views(adapter: Adapter, matrices: MatrixFile, config: ModelConfig) -> dict[str, np.ndarray]:
    """Gives views of the adapter's matrices. The gate and the up projection have the same A."""
    tensors: dict[str, np.ndarray] = {}
    for layer, node in adapter.experts(config).items():
        modules = (config.network.parameter_name(layer, each) for each in node.adapter_modules.values())
        both = (map(adapter.parameters.__getitem__, matrix_names(module)) for module in modules)
        (a, b), of_down = (expert_matrices(down, up, node.count) for down, up in both)
        views = (a, b[:, : node.width], a, b[:, node.width :], *of_down)
        tensors.update(zip(_names_in(layer, matrices, config), views, strict=True))
    return tensors


def read_into(adapter: Adapter, path: Path, matrices: MatrixFile, config: ModelConfig, advice: str) -> None:
    views, names = _views(adapter, matrices, config), stored_names(matrices, config)
    found = {name: shape for name, shape in tensor_file.read_shapes(path).items() if name in names}
    check_shapes(found, shapes_of(views))
    for name, view in views.items():
        values = np.asarray(tensor_file.read_tensor(path, name), np.float32)
        if name.endswith("up_proj.lora_a") and not np.array_equal(values, view):
            raise Error(f"LoRA on experts is implemented only with one A for gate_proj and up_proj; {advice}")
        view[...] = values / _folded_scale(name, config)


def _names_in(layer: int, matrices: MatrixFile, config: ModelConfig) -> Iterator[str]:
    for path in paths(config):
        yield from map(matrices.stored_name, matrix_names(config.network.parameter_name(layer, path)))
