"""What PEFT's and mlx-lm's adapters share: a file of settings, and a pair of matrices for each module."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats.hf import towers
from ane_train.formats.io import tensor_file
from ane_train.formats.io.files import read_object, reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.lora.base_record import Base
from ane_train.formats.rounding import FLOAT_TYPES, rounded_blocks
from ane_train.model import Adapter, ModelConfig
from ane_train.model.adapter import matrix_names
from ane_train.model.config import Shapes
from ane_train.model.experts import EXPERTS
from ane_train.model.parameters import check_shapes
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error

CONFIG = "adapter_config.json"
REVISION_KEY = "revision"


def read_settings(folder: Folder, check: Callable[[dict[str, Any]], None] | None = None) -> dict[str, Any]:
    with reading(folder.place(CONFIG)):
        if CONFIG not in folder.files:
            raise Error(
                "the file is missing, so this is no PEFT adapter, nor one of mlx-lm; "
                "give a run as --model, or first export it with --format peft"
            )
        settings = read_object(folder.fetch(CONFIG))
        if check:
            check(settings)
    return settings


def base_settings(base: Base, key: str) -> dict[str, Any]:
    """Gives the settings that name the base, under the format's own `key`."""
    return {key: base.source} | ({REVISION_KEY: base.revision} if base.revision else {})


@dataclass(frozen=True)
class Module:
    """A projection, or a stack of experts, that LoRA can adapt."""

    layer: int
    target: str
    path: str
    path_in_layer: str


def modules_of(config: ModelConfig) -> list[Module]:
    network = config.network
    paths = [(n, each.name, each.module) for n in range(len(network.layers)) for each in network.linears(n)]
    paths += [
        (n, EXPERTS, path) for n, each in network.experts.items() for path in each.adapter_modules.values()
    ]
    return [Module(layer, target, network.parameter_name(layer, path), path) for layer, target, path in paths]


def adapter_for(modules: list[Module], rank: int, alpha: float, config: ModelConfig) -> Adapter:
    """Gives the smallest adapter that covers `modules`, with no matrices yet."""
    if not modules:
        raise Error(
            f"the adapter changes none of the model's projections ({', '.join(config.network.projections)})"
        )
    first = min(module.layer for module in modules)
    last_layers = config.num_hidden_layers - first if first else None
    return Adapter(rank, alpha, tuple(module.target for module in modules), last_layers=last_layers)


def adapted_layers(adapter: Adapter, config: ModelConfig) -> range:
    return range(config.num_hidden_layers)[-(adapter.last_layers or 0) :]


@dataclass(frozen=True)
class MatrixFile:
    """How a format keeps the matrices. `spell` takes our name, such as PATH.lora_A.weight."""

    name: str
    spell: Callable[[str], str]
    transposed: bool
    prefix: str = towers.PLAIN
    """What the text model's modules begin with."""

    def stored_name(self, name: str) -> str:
        return self.spell(towers.stored_name(self.prefix, name))

    def as_in(self, found: Shapes) -> "MatrixFile":
        """Gives this kind of file with the prefix that these stored names have."""
        ways = (replace(self, prefix=prefix) for prefix in towers.PREFIXES)
        return next((way for way in ways if any(map(way._is_text, found))), self)

    def _is_text(self, stored: str) -> bool:
        return stored.startswith(self.spell(self.prefix))

    def stored_modules(self, found: Shapes, config: ModelConfig) -> list[Module]:
        return [
            module for module in modules_of(config) if self.stored_name(matrix_names(module.path)[0]) in found
        ]

    def refuse_other_modules(self, found: Shapes, config: ModelConfig, advice: str) -> None:
        """Refuses LoRA on a matrix of the text model that is no layer's projection."""
        projections = {module.path for module in modules_of(config)}
        for name in config.parameter_shapes():
            path = name.removesuffix(".weight")
            if path not in projections and self.stored_name(matrix_names(path)[0]) in found:
                module = path.rpartition(".")[2]
                raise Error(f"LoRA on {module} is not implemented; {advice}. An adapter without it loads")

    def read_into(
        self,
        adapter: Adapter,
        path: Path,
        modules: list[Module],
        config: ModelConfig,
        but_for: Collection[str] = (),
    ) -> None:
        """Reads a file's matrices into an adapter.

        The file must hold exactly `modules`, beside the tensors in `but_for`.
        The adapter's others get zeros, which training keeps.
        """
        names = {name for module in modules for name in matrix_names(module.path)}
        shapes = adapter.parameter_shapes(config)
        stored = {name: shape for name, shape in shapes.items() if name in names}
        found = tensor_file.read_shapes(path)
        found = {name: shape for name, shape in found.items() if name not in but_for}
        others = [name for name in found if self.prefix != towers.PLAIN and not self._is_text(name)]
        unread = {*others, *map(self.stored_name, _spare_matrices(config))}
        check_shapes({name: found[name] for name in found if name not in unread}, self._stored_shapes(stored))
        if others:
            stop_unless_allowed(
                "partial-adapter",
                f"{len(others)} tensors adapt other towers than the text model, and would be left out of "
                "every run and export",
            )
        for name, shape in shapes.items():
            adapter.parameters[name] = np.zeros(shape, np.float32)
            if name in stored:
                matrix = np.asarray(tensor_file.read_tensor(path, self.stored_name(name)), np.float32)
                adapter.parameters[name][...] = self._turned(matrix) / _folded_scale(name, config)

    def write(
        self,
        adapter: Adapter,
        config: ModelConfig,
        base: Base,
        folder: Path,
        dtype: str,
        for_experts: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Writes the adapter. `for_experts`, by stored name, take the place of the routed experts'."""
        shapes = adapter.parameter_shapes(config)
        if for_experts:
            replaced = {name for module in config.network.stacks.values() for name in matrix_names(module)}
            shapes = {name: shape for name, shape in shapes.items() if name not in replaced}
        layout = {name: (FLOAT_TYPES[dtype], shape) for name, shape in self._stored_shapes(shapes).items()}
        matrices = ((name, adapter.parameters[name] * _folded_scale(name, config)) for name in shapes)
        blocks = (
            block for name, matrix in matrices for block in rounded_blocks(name, self._turned(matrix), dtype)
        )
        others = for_experts or {}
        layout |= {name: (FLOAT_TYPES[dtype], each.shape) for name, each in others.items()}
        last = (block for name, each in others.items() for block in rounded_blocks(name, each, dtype))
        tensor_file.write_tensors(
            folder / self.name, layout, chain(blocks, last), tensor_file.FOR_PYTORCH | base.to_metadata()
        )

    def _stored_shapes(self, shapes: Shapes) -> Shapes:
        return {
            self.stored_name(name): shape[::-1] if self.transposed else shape
            for name, shape in shapes.items()
        }

    def _turned(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.T if self.transposed else matrix


def _spare_matrices(config: ModelConfig) -> list[str]:
    """Names the matrices for projections that a checkpoint may hold, but that its model never runs."""
    weights = {
        config.network.parameter_name(layer, f"{path}.weight")
        for path in {module.path_in_layer for module in modules_of(config)}
        for layer in range(config.num_hidden_layers)
    }
    spare = towers.spare_names(config, weights)
    return [name for weight in spare for name in matrix_names(weight.removesuffix(".weight"))]


def _folded_scale(name: str, config: ModelConfig) -> np.float32:
    """Gives a matrix's factor in an export: the base has the residual scale in its weights, so B has too."""
    return np.float32(config.residual_scale if ".lora_B." in name and config.writes_to_residual(name) else 1)


def warn_of_dropout(place: str, key: str, dropout: object) -> None:
    if dropout:
        notice = "%s: %s = %s is not implemented. Outputs are the same; more training has no dropout."
        logging.getLogger("ane_train").warning(notice, place, key, dropout)
