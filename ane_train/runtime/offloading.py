"""Reads frozen weights that stay on disk, a layer ahead of the pass that needs them.

Each kind of branch has a buffer. Once that is expanded into the device's surfaces, other threads fill it
with the next layer's weights, which then have a whole layer's time to arrive. Routed experts are expanded one
by one while their branch runs, so they have two buffers. Generation needs few of them, and reads just those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ane_train.kernels import Spec
from ane_train.model.experts import Experts, experts_of
from ane_train.model.file_copies import FileCopy, read
from ane_train.model.quantized import Weight
from ane_train.runtime.schedule import Counters

READS_IN_FLIGHT = 2
"""A Mac's SSD is published to give 4.7 GB/s with one read in flight, and 6.7 with two."""


class Group(NamedTuple):
    """The names of the projections of one kind of branch, or else those of its routed `experts`, by layer."""

    names: dict[int, list[str]]
    experts: Experts | None = None

    @property
    def buffers(self) -> int:
        return 2 if self.experts else 1


def read_groups(spec: Spec) -> list[Group]:
    """Gives the weights that take turns in buffers. Kept layers', the head's and small ones stay put."""
    network, groups = spec.config.network, dict[tuple[str, bool], Group]()
    for layer, branches in enumerate(network.layers):
        for branch in () if spec.keeps(layer) else branches:
            if paths := [f"{linear.module}.weight" for linear in branch.linears]:
                group = groups.setdefault((branch.name, False), Group({}))
                group.names[layer] = [network.parameter_name(layer, path) for path in paths]
            if experts := experts_of(branch):
                group = groups.setdefault((branch.name, True), Group({}, experts))
                group.names[layer] = [network.parameter_name(layer, path) for path in experts.stacks]
    return list(groups.values())


class WeightReader:
    """Gives copies in memory of the weights that `mapped` gives by name."""

    def __init__(self, spec: Spec, mapped: Callable[[str], Weight], counters: Counters) -> None:
        network, self._disk = spec.config.network, _Disk(mapped, counters)
        self._rotations = [_Rotation(group, self._disk) for group in read_groups(spec)]
        self._places = {
            name: (rotation, layer)
            for rotation in self._rotations
            for layer, names in rotation.group.names.items()
            for name in names
        }
        self._looked_up = set(network.stem.tables) - set(network.head.matrices)
        self._kept: dict[str, Weight] = {}
        self._reads_all_experts = True

    def expect(self, layers: Sequence[int], all_experts: bool) -> None:
        """Starts to read for a pass that visits these layers in order."""
        self._reads_all_experts = all_experts
        for rotation in self._rotations:
            if all_experts or not rotation.group.experts:
                rotation.expect(layers)

    def weight(self, name: str) -> Weight:
        """Waits for a weight. A layer's is valid until `move_past`, or until another layer's is asked for.

        A table whose rows are only looked up is given as it is mapped.
        """
        if name in self._places:
            rotation, layer = self._places[name]
            return rotation.weights(layer)[name]
        if name in self._looked_up:
            return self._disk.mapped(name)
        if name not in self._kept:
            (buffer := _Buffer(self._disk)).start(0, [name])
            self._kept |= buffer.weights()
        return self._kept[name]

    def expert(self, name: str, expert: int) -> Weight:
        """Gives one expert of a stack, as a stack of its own."""
        if self._reads_all_experts or name not in self._places:
            return self.weight(name)[expert : expert + 1]
        found = read(self._disk.mapped(name)[expert : expert + 1])
        self._disk.counters.read_bytes += found.nbytes
        return found

    def move_past(self, name: str) -> None:
        """Hears that the projections of this weight's branch are on the device, so their buffer is free."""
        if name in self._places:
            rotation, layer = self._places[name]
            rotation.move_past(layer)

    def forget(self) -> None:
        """Drops every copy and its memory."""
        self._kept.clear()
        for rotation in self._rotations:
            rotation.forget()


class _Disk:
    """The threads that read, which take their work in the order in which it was asked for."""

    def __init__(self, mapped: Callable[[str], Weight], counters: Counters) -> None:
        self.mapped, self.counters = mapped, counters
        self._threads = ThreadPoolExecutor(READS_IN_FLIGHT, thread_name_prefix="ane_train-read")

    def fill(self, memory: np.ndarray, copy: FileCopy, reads: list[Future[None]]) -> None:
        """Appends each read to `reads` as it starts, so that an interruption loses track of none."""
        for file in copy.files:
            file.bypass_cache()
        for each in copy.reads(memory):
            reads.append(self._threads.submit(each))
        self.counters.read_bytes += copy.read_bytes


class _Buffer:
    """Memory that holds one layer's part of a group, or is being filled with it."""

    def __init__(self, disk: _Disk) -> None:
        self.layer: int | None = None
        self._disk = disk
        self._memory = np.empty(0, np.uint8)
        self._copy = FileCopy({})
        self._reads: list[Future[None]] = []
        self._weights: dict[str, Weight] | None = None

    def start(self, layer: int, names: Sequence[str]) -> None:
        self.abandon()
        self._copy = copy = FileCopy({name: self._disk.mapped(name) for name in names})
        if len(self._memory) < copy.nbytes:
            self._memory = copy.new_buffer()
        self._disk.fill(self._memory, copy, self._reads)
        self.layer = layer

    def weights(self) -> dict[str, Weight]:
        if self._weights is None:
            try:
                for each in self._reads:
                    each.result()
                self._weights = self._copy.weights_in(self._memory)
            except Exception:
                self.abandon()  # The next pass reads them again.
                raise
        return self._weights

    def abandon(self) -> None:
        """Empties it, and returns once no thread writes to it."""
        self.layer = self._weights = None
        wait([each for each in self._reads if not each.cancel()])
        self._reads.clear()


class _Rotation:
    """The buffers in which the layers of one group take turns."""

    def __init__(self, group: Group, disk: _Disk) -> None:
        self.group, self._disk = group, disk
        self._buffers = [_Buffer(disk) for _ in range(group.buffers)]
        self._following: dict[int, int] = {}

    def expect(self, layers: Sequence[int]) -> None:
        own = [layer for layer in layers if layer in self.group.names]
        self._following = dict(pairwise(own))
        if len(own) > 1 and own[-1] == min(self.group.names):
            self._following[own[-1]] = own[-2]  # The next forward pass has less time to hide its reading.
        if own and not (len(own) > 1 and self._holds(own[1])):
            self._holder(own[0])

    def weights(self, layer: int) -> dict[str, Weight]:
        following = self._following.get(layer)
        buffer = self._holder(layer, spared=following)
        if following is not None and len(self._buffers) > 1:
            self._holder(following, spared=layer)  # before the wait, so that the disk is never idle
        return buffer.weights()

    def move_past(self, layer: int) -> None:
        if layer in self._following and self._holds(layer):
            self._holder(self._following.pop(layer))

    def forget(self) -> None:
        for buffer in self._buffers:
            buffer.abandon()
        self._buffers = [_Buffer(self._disk) for _ in self._buffers]

    def _holds(self, layer: int) -> bool:
        return any(buffer.layer == layer for buffer in self._buffers)

    def _holder(self, layer: int, spared: int | None = None) -> _Buffer:
        """Gives the buffer that has a layer, or reads into one. It keeps the layer `spared` if it can."""
        for buffer in self._buffers:
            if buffer.layer == layer:
                return buffer
        buffer = min(self._buffers, key=lambda each: spared is not None and each.layer == spared)
        buffer.start(layer, self.group.names[layer])
        return buffer
