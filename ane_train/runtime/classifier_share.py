"""The leading rows of the vocabulary, which the device multiplies while the host does the others."""

from __future__ import annotations

import numpy as np

from ane_train.kernels import Recipe, classifier_kernels
from ane_train.kernels.offload import classifier_chunks
from ane_train.runtime import Levels, Pipeline
from ane_train.runtime.programs import Programs
from ane_train.runtime.workspace import Workspace


class DeviceShare:
    """A chunk of rows stands for a layer: it has its own weights and results, and shares the programs."""

    def __init__(self, pipeline: Pipeline, recipe: Recipe, vocabulary: int) -> None:
        device, self.counters = pipeline.device, pipeline.counters
        self.kernels = classifier_kernels(recipe, vocabulary)
        self.chunks = classifier_chunks(recipe, vocabulary)
        self.rows = self.chunks[-1].stop if self.chunks else 0
        self.programs = Programs(device, self.kernels.values(), pipeline.model, self.counters, None)
        self.workspace = Workspace(device, self.kernels.values(), kept={"logits", "d_logits", "d_features"})
        self._weights = [self.workspace.home("classifier", index) for index in range(len(self.chunks))]

    def stage(self, table: np.ndarray) -> None:
        for region, chunk in zip(self._weights, self.chunks, strict=True):
            region.crop(*table[chunk].shape).write(table[chunk])
            self.counters.weight_bytes += table[chunk].size * 2


class ShareLane:
    """One lane's surfaces and calls. With no chunk on the device, every method does nothing."""

    def __init__(self, share: DeviceShare) -> None:
        workspace, indices = share.workspace.another_lane(), range(len(share.chunks))
        self._share = share
        self._calls = {
            name: [share.programs.call(kernel, index, *workspace.ports(kernel, index)) for index in indices]
            for name, kernel in share.kernels.items()
        }
        values = {name for k in share.kernels.values() for name in (*k.inputs.slots, *k.outputs.slots)}
        self._regions = {name: [workspace.home(name, index) for index in indices] for name in values}

    def start_forward(self, features: np.ndarray) -> None:
        if self._share.chunks:
            self._write("features", 0, features, 1.0)
        for index in range(len(self._share.chunks)):
            self._start("classifier", index)

    def read_logits(self, logits: np.ndarray) -> None:
        for index, chunk in enumerate(self._share.chunks):
            self._finish("classifier", index)
            self._read("logits", index, logits[chunk], 1.0, None)

    def start_backward(self, d_logits: np.ndarray, scales: Levels) -> None:
        """The classifier's loss scale is the last of `scales`."""
        for index, chunk in enumerate(self._share.chunks):
            scales.see(-1, self._write("d_logits", index, d_logits[chunk], scales.values[-1]))
            self._start("classifier_backward", index)

    def add_gradient(self, d_features: np.ndarray, scales: Levels) -> None:
        for index in range(len(self._share.chunks)):
            self._finish("classifier_backward", index)
            scales.see(-1, self._read("d_features", index, d_features, 1 / scales.values[-1], d_features))

    def _start(self, kernel: str, index: int) -> None:
        self._calls[kernel][index].start()
        self._share.counters.dispatches += 1

    def _finish(self, kernel: str, index: int) -> None:
        self._share.programs.finish([self._calls[kernel][index]])

    def _write(self, name: str, index: int, values: np.ndarray, scale: float) -> float:
        self._share.counters.staged_bytes += values.size * 2
        return self._regions[name][index].crop(*values.shape).write(values, scale)

    def _read(
        self, name: str, index: int, target: np.ndarray, scale: float, base: np.ndarray | None
    ) -> float:
        self._share.counters.staged_bytes += target.size * 2
        return self._regions[name][index].crop(*target.shape).read(target, scale, base)
