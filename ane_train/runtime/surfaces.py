"""The memory of a model on a device: which surface holds each operand, and the staged weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard, TypeVar

import numpy as np

from ane_train import mil
from ane_train.device import Device, Surface, surface_bytes
from ane_train.kernels import Kernel, Operand, Role, Slot, Spec
from ane_train.kernels.ports import Ports
from ane_train.model import Model, mapped
from ane_train.model.adapter import rows_name
from ane_train.model.quantized import BITS_OF, Weight, expand
from ane_train.runtime.offloading import WeightReader
from ane_train.runtime.schedule import Counters
from ane_train.runtime.token_rows import TokenRows
from ane_train.support import native
from ane_train.support.errors import Error

Stored = TypeVar("Stored", bound=Weight)


class Region:
    """A rectangle of a surface. Each transfer gives the peak: the largest magnitude on the fp16 side."""

    def __init__(self, surface: Surface, values: np.ndarray) -> None:
        self.surface = surface
        self.values = values
        self.nbytes = values.nbytes

    def crop(self, rows: int, columns: int | None = None) -> Region:
        """Gives the part that holds numbers; the padding around it stays zero."""
        return Region(self.surface, self.values[:rows, :columns])

    def write(self, source: np.ndarray, scale: float = 1.0, transpose: bool = False) -> float:
        self.surface.lock(True)
        try:
            return native.stage(source, self.values, scale, transpose)
        finally:
            self.surface.unlock(True)

    def read(
        self, target: np.ndarray, scale: float = 1.0, base: np.ndarray | None = None, uncached: bool = False
    ) -> float:
        """Computes target = base + scale * values, and gives the values' peak."""
        self.surface.lock(False)
        try:
            return native.unstage(self.values, target, scale, base, uncached)
        finally:
            self.surface.unlock(False)

    def copy_from(self, source: Region) -> float:
        with source.surface.locked(write=False), self.surface.locked(write=True):
            return native.copy_half(source.values, self.values)

    def fill(self, value: float | np.ndarray) -> None:
        with self.surface.locked(write=True):
            self.values[...] = value

    def peak(self) -> float:
        with self.surface.locked(write=False):
            return native.peak(self.values)


class Locks:
    """Holds the surfaces of some regions for the host, each once. It may be entered again and again."""

    def __init__(self, reads: Iterable[Region] = (), writes: Iterable[Region] = ()) -> None:
        modes = {each.surface: False for each in reads} | {each.surface: True for each in writes}
        self._modes = list(modes.items())
        self._held: list[tuple[Surface, bool]] = []

    def __enter__(self) -> None:
        try:
            for surface, write in self._modes:
                surface.lock(write)
                self._held.append((surface, write))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        while self._held:
            surface, write = self._held.pop()
            surface.unlock(write)


class ScaleInput:
    """One number that a kernel reads, written only when it changes."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._written: float | None = None

    def set(self, value: float) -> None:
        if value != self._written:
            self._region.fill(value)
            self._written = value


Owner = Callable[[Operand, int], int]
"""Gives the layer whose surface a layer uses, for an operand that it could have had to itself."""


def is_streamed(spec: Spec, operand: Operand) -> bool:
    return spec.streams and operand.can_bake and operand.columns > 1 and not operand.repeats


def owner_in(spec: Spec, weight_sets: int) -> Owner:
    """Gives the rule for which layers share a surface.

    Saved values that are worked out again need only one layer's surfaces, and streamed weights one or two's.
    """

    def owner(operand: Operand, layer: int) -> int:
        if operand.role is Role.ACTIVATION:
            return 0 if spec.recompute else layer
        return layer % weight_sets if is_streamed(spec, operand) else layer

    return owner


class Workspace:
    """The surfaces of some kernels. An unpacked operand has one, so an output is the next input uncopied.

    Parameters and saved operands have a surface for each layer that is an `owner`; all layers share the rest.
    An unpacked parameter that `lender` holds keeps that surface.
    """

    def __init__(
        self,
        device: Device,
        kernels: Iterable[Kernel],
        lender: Workspace | None = None,
        owner: Owner = lambda _, layer: layer,
    ) -> None:
        self._device = device
        self._owner = owner
        self._kernels = list(kernels)
        self._surfaces: dict[tuple[object, ...], Surface] = {}
        self._places: dict[str, list[tuple[Kernel, Ports]]] = defaultdict(list)
        sides = [(k, k.outputs) for k in self._kernels] + [(k, k.inputs) for k in self._kernels]
        for kernel, ports in sides:
            for name in ports.slots:
                self._places[name].append((kernel, ports))
        if lender:
            self._surfaces = {key: each for key, each in lender._surfaces.items() if key[0] is Role.PARAMETER}

    def another_lane(self) -> Workspace:
        """Gives a workspace for another lane, which shares the unpacked parameters that are in place."""
        return Workspace(self._device, self._kernels, self, self._owner)

    def adopt(self, operand: Operand, surface: Surface) -> None:
        """Keeps an unpacked operand that all layers share in a surface from elsewhere."""
        self._surfaces[operand.role, operand.name, operand.shape, None] = surface

    def ports(self, kernel: Kernel, layer: int) -> tuple[dict[str, Surface], dict[str, Surface]]:
        inputs, outputs = (
            {port: self._surface(kernel, ports, port, layer) for port in ports.types}
            for ports in (kernel.inputs, kernel.outputs)
        )
        return inputs, outputs

    def home(self, operand: Operand, layer: int) -> Region:
        """Gives the region that holds an operand, without its padding.

        That is where a kernel leaves it or, if the host makes it, where its first reader expects it.
        """
        return self._home(operand, layer).crop(operand.size)

    def copies(self, kernel: Kernel, layer: int) -> Iterator[tuple[Region, Region]]:
        """Yields (source, target) for each input that lies elsewhere, as packed inputs do."""
        for slot in kernel.inputs.slots.values():
            if slot.operand.role in (Role.ACTIVATION, Role.SCALE):
                source, target = (
                    self._home(slot.operand, layer),
                    self._region(kernel, kernel.inputs, slot, layer),
                )
                if source.surface is not target.surface:
                    yield source, target

    def parameters(self) -> Iterator[tuple[int, Slot, Region]]:
        """Yields every staged copy of every layer's parameters."""
        seen = set()
        for kernel in self._kernels:
            for name, slot in kernel.inputs.slots.items():
                for layer in kernel.layers if slot.operand.role is Role.PARAMETER else ():
                    if kernel.packed or (name, layer) not in seen:
                        seen.add(None if kernel.packed else (name, layer))
                        yield layer, slot, self._region(kernel, kernel.inputs, slot, layer)

    def _home(self, operand: Operand, layer: int) -> Region:
        for kernel, ports in self._places[operand.name]:
            if layer in kernel.layers:
                return self._region(kernel, ports, ports.slots[operand.name], layer)
        # Only the host touches it, as it does the experts' output, or a cache that attention reads in blocks.
        is_saved = any(operand.name in each.saved and layer in each.layers for each in self._kernels)
        owner = self._owner(operand, layer) if is_saved or operand.role is Role.STATE else None
        port = mil.TensorType("fp16", operand.shape)
        if (key := (operand.role, operand.name, operand.shape, owner)) not in self._surfaces:
            self._surfaces[key] = self._device.surface(surface_bytes(port))
        return Region(self._surfaces[key], self._surfaces[key].rows(port))

    def _region(self, kernel: Kernel, ports: Ports, slot: Slot, layer: int) -> Region:
        surface = self._surface(kernel, ports, slot.port, layer)
        rows = surface.rows(ports.types[slot.port])
        return Region(
            surface, rows[slot.row : slot.row + slot.rows, slot.column : slot.column + slot.columns]
        )

    def _surface(self, kernel: Kernel, ports: Ports, port: str, layer: int) -> Surface:
        held = [slot.operand for slot in ports.slots.values() if slot.port == port]
        # A packed input is a copy made just before the dispatch, so only weights tie it to a layer.
        saved = kernel.saved if not kernel.packed or ports is kernel.outputs else ()
        kept = (each for each in held if each.role is not Role.ACTIVATION or each.name in saved)
        owner = max((self._owner(each, layer) for each in kept), default=None)
        what = (kernel.name, port) if kernel.packed else (held[0].role, held[0].name, held[0].shape)
        if (key := (*what, owner)) not in self._surfaces:
            self._surfaces[key] = self._device.surface(surface_bytes(ports.types[port]))
        return self._surfaces[key]


class WeightRangeError(Error):
    """A weight is too large for the device."""


def parameter(model: Model, name: str) -> Weight:
    adapted = model.adapter.parameters if model.adapter else {}
    return adapted[name] if name in adapted else model.parameters[name]


def as_matrix(array: Stored) -> Stored | np.ndarray:
    return array if array.ndim == 2 else array.reshape(array.shape[0], -1)


def to_float32(weight: Weight, out: np.ndarray | None = None) -> np.ndarray:
    """Gives a stored weight of any kind, in `out` or in a new array."""
    out = np.empty(weight.shape, np.float32) if out is None else out
    expand(weight if weight.ndim == 2 else np.asarray(weight)[None], out.reshape(-1, out.shape[-1]))
    return out


@dataclass(frozen=True)
class StagedCopy:
    region: Region
    slot: Slot


class StagedWeights:
    """Keeps the fp16 copies of a model's parameters, and the host's fp32 ones, in step with the model."""

    def __init__(self, model: Model, spec: Spec, workspace: Workspace, counters: Counters) -> None:
        self._model = model
        self._bits = BITS_OF.get(spec.quantize) if spec.streams else None
        self._counters = counters
        in_use = partial(model.weight_in_use, bits=self._bits)
        self.reader = WeightReader(spec, in_use, counters) if spec.offloads else None
        self._read_revision: int | None = None
        self._on_host: dict[str, np.ndarray] = {}
        self.copies: dict[str, list[StagedCopy]] = {}
        self.streamed: set[str] = set()
        """The weights that take turns in their surfaces. `bring` stages them."""
        self._brought: dict[Surface, str] = {}
        self._other_rows: dict[str, np.ndarray] = {}
        self._other_matrices: Mapping[str, np.ndarray] | None = {}
        for layer, slot, region in workspace.parameters():
            name = spec.config.network.parameter_name(layer, slot.operand.name)
            if is_streamed(spec, slot.operand):
                self.streamed.add(name)
            shape = as_matrix(parameter(model, name)).shape
            shape = (shape[0], slot.columns) if slot.operand.repeats else shape
            cropped = region.crop(*(shape[::-1] if slot.transposed else shape))
            self.copies.setdefault(name, []).append(StagedCopy(cropped, slot))
        self.update_targets = {name: _split(copies) for name, copies in self.copies.items()}
        """Each parameter's copy that the optimizer can write as it goes, and its copies left to stage."""

    def stored(self, name: str) -> Weight:
        """Gives a parameter as the passes use it: the model's own, or what `--quantize` makes of it."""
        weight = self._model.weight_in_use(name, self._bits)
        if self.reader and weight is self._model.parameters.get(name):
            weight = self.reader.weight(name)
        if isinstance(weight, np.ndarray):
            mapped.check_unchanged(weight)
        return weight

    def of_expert(self, name: str, expert: int) -> Weight:
        """Gives one expert's part of `stored`, as a stack of one."""
        return self.reader.expert(name, expert) if self.reader else self.stored(name)[expert : expert + 1]

    def of_adapter(self, name: str) -> np.ndarray:
        """Gives an A or a B that has no staged copy, as those of routed experts have none."""
        own, others = np.asarray(self.stored(name), np.float32), self._other_matrices
        return (
            np.zeros(own.shape, np.float32)
            if others is None
            else np.asarray(others.get(name, own), np.float32)
        )

    def token_rows(self, table: str) -> TokenRows | None:
        """Gives the rows that replace some of a table's, if the adapter has any."""
        adapter = self._model.adapter
        if not adapter or not (ids := adapter.token_ids.get(table)):
            return None
        values = self._other_rows.get(table, adapter.parameters[rows_name(table)])
        return TokenRows(table, np.array(ids), np.asarray(values, np.float32))

    def on_host(self, name: str, offset: float = 0.0) -> np.ndarray:
        """Gives the parameter in fp32, plus `offset`: the model's own array if it is that already."""
        array = self.stored(name)
        if not _is_ready(array):
            if name not in self._on_host:
                self._on_host[name] = to_float32(array)
            array = self._on_host[name]
        return np.asarray(array) + np.float32(offset) if offset else np.asarray(array)

    def refresh(self) -> None:
        if self.reader and self._read_revision != self._model.base_revision:
            self.reader.forget()
            self._read_revision = self._model.base_revision
        for name, array in self._on_host.items():
            to_float32(self.stored(name), array)
        for name, copies in self.copies.items():
            if name not in self.streamed:
                self.stage(name, copies)
        self.forget_streamed()

    def forget_streamed(self) -> None:
        """Makes the next pass expand even those weights that are still in their surfaces."""
        self._brought.clear()

    def wait_for_disk(self, names: Iterable[str]) -> None:
        """Waits until `bring` can expand these offloaded weights."""
        for name in names:
            if self._brought.get(self.copies[name][0].region.surface) != name:
                self.stored(name)

    def bring(self, names: Sequence[str]) -> None:
        """Expands those of a branch's streamed weights that are not in their surfaces."""
        for name in names:
            if self._brought.get(surface := self.copies[name][0].region.surface) != name:
                self._brought.pop(surface, None)  # If it is cut short, the surface holds neither.
                self.stage(name, self.copies[name])
                self._brought[surface] = name
        if self.reader:
            self.reader.move_past(names[0])

    def stage(self, name: str, copies: list[StagedCopy]) -> None:
        self._stage_values(name, self.stored(name), copies)

    def _stage_values(self, name: str, weight: Weight, copies: list[StagedCopy]) -> None:
        values = as_matrix(weight)
        for copy in copies:
            if copy.slot.operand.repeats:
                peak = expand(values, column := np.empty(values.shape, np.float16))
                copy.region.fill(column)
            elif copy.slot.transposed:
                peak = copy.region.write(values if _is_ready(values) else to_float32(values), transpose=True)
            else:
                with copy.region.surface.locked(write=True):
                    peak = expand(values, copy.region.values)
            self._counters.weight_bytes += copy.region.nbytes
            if peak > (limit := copy.slot.operand.limit):
                raise WeightRangeError(f"{name} holds a value of {peak:g}; the device takes up to {limit:g}")

    @contextmanager
    def with_adapter(self, matrices: Mapping[str, np.ndarray] | None) -> Iterator[None]:
        """Makes the device compute with another adapter's tensors for a while, or with none the base."""
        adapter = self._model.adapter
        tables = {rows_name(table): table for table in (adapter.token_ids if adapter else ())}
        names = [name for name in (adapter.parameters if adapter else ()) if name in self.copies]
        try:
            self._other_matrices = matrices
            for name, table in tables.items():
                self._other_rows[table] = matrices[name] if matrices else self._model.base_rows(table)
            for name in names:
                if matrices is None:
                    for copy in self.copies[name]:
                        copy.region.fill(0)
                else:
                    self._stage_values(name, matrices[name], self.copies[name])
            yield
        finally:
            self._other_rows.clear()
            self._other_matrices = {}
            for name in names:
                self.stage(name, self.copies[name])


def _is_ready(weight: Weight) -> TypeGuard[np.ndarray]:
    """Whether the host's fp32 routines take it as it is."""
    return isinstance(weight, np.ndarray) and weight.dtype == np.float32 and weight.flags.c_contiguous


def _split(copies: list[StagedCopy]) -> tuple[Region | None, list[StagedCopy]]:
    upright = next((each for each in copies if not (each.slot.transposed or each.slot.operand.repeats)), None)
    return upright.region if upright else None, [copy for copy in copies if copy is not upright]
