"""Keeps the fp16 copies of a model's parameters, and the host's fp32 norm gains, in step with the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ane_train import mil
from ane_train.errors import Error
from ane_train.kernels import parameter_name
from ane_train.model import Model
from ane_train.runtime.region import Region
from ane_train.runtime.schedule import Counters
from ane_train.runtime.workspace import Workspace

LARGEST_WEIGHT = min(chip.slice_clip for chip in mil.CHIPS.values() if chip.slice_clip)
"""M1 to M3 turn anything larger into inf when it is sliced out of a packed input."""


class WeightRangeError(Error):
    """A weight is too large for the device."""


def parameter(model: Model, name: str) -> np.ndarray:
    return model.adapter.parameters[name] if model.adapter and ".lora_" in name else model.parameters[name]


def as_matrix(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0], -1)


@dataclass(frozen=True)
class Copy:
    region: Region
    transposed: bool


class StagedWeights:
    def __init__(self, model: Model, workspace: Workspace, counters: Counters) -> None:
        self._model = model
        self._counters = counters
        self._on_host: dict[str, np.ndarray] = {}
        self.copies: dict[str, list[Copy]] = {}
        for layer in range(model.config.num_hidden_layers):
            for slot, region in workspace.parameters(layer):
                name = parameter_name(layer, slot.operand.name)
                shape = as_matrix(parameter(model, name)).shape
                cropped = region.crop(*(shape[::-1] if slot.transposed else shape))
                self.copies.setdefault(name, []).append(Copy(cropped, slot.transposed))
        self.update_targets = {name: _split(copies) for name, copies in self.copies.items()}
        """For each parameter, a copy that the optimizer can write as it goes, and those left to stage."""

    def on_host(self, name: str) -> np.ndarray:
        """The parameter in fp32: the model's own array if it is that already."""
        array = parameter(self._model, name)
        if array.dtype == np.float32 and array.flags.c_contiguous:
            return array
        if name not in self._on_host:
            self._on_host[name] = np.ascontiguousarray(array, np.float32)
        return self._on_host[name]

    def refresh(self) -> None:
        for name, array in self._on_host.items():
            array[...] = parameter(self._model, name)
        for name, copies in self.copies.items():
            self.stage(name, copies)

    def stage(self, name: str, copies: list[Copy]) -> None:
        values = np.ascontiguousarray(as_matrix(parameter(self._model, name)), np.float32)
        for copy in copies:
            peak = copy.region.write(values, 1.0, copy.transposed)
            self._counters.weight_bytes += copy.region.nbytes
            if peak > LARGEST_WEIGHT:
                raise WeightRangeError(
                    f"{name} holds a value of {peak:g}; the device takes up to {LARGEST_WEIGHT:g}"
                )


def _split(copies: list[Copy]) -> tuple[Region | None, list[Copy]]:
    upright = next((copy for copy in copies if not copy.transposed), None)
    return upright.region if upright else None, [copy for copy in copies if copy is not upright]
