"""The surfaces of a set of kernels, and which of them holds each value of each layer."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ane_train.device import Device, Surface, surface_bytes
from ane_train.kernels import Kernel, Role, Slot
from ane_train.kernels.ports import Ports
from ane_train.runtime.region import Region

SurfaceKey = tuple[str, int | None]


class Workspace:
    """An unpacked value has one surface, so one kernel's output is the next one's input with no copy.

    Parameters and the values in `kept` have a surface for each layer; all layers share the rest.
    An unpacked parameter that `lender` holds keeps that surface.
    """

    def __init__(
        self,
        device: Device,
        kernels: Iterable[Kernel],
        kept: Collection[str] = (),
        lender: Workspace | None = None,
    ) -> None:
        self._device = device
        self._kernels = list(kernels)
        self._kept = kept
        self.surfaces: dict[SurfaceKey, Surface] = {}
        if lender:
            slots = (item for kernel in self._kernels for item in kernel.inputs.slots.items())
            parameters = {name for name, slot in slots if slot.operand.role is Role.PARAMETER}
            self.surfaces = {key: surface for key, surface in lender.surfaces.items() if key[0] in parameters}

    def another_lane(self) -> Workspace:
        """It shares the unpacked parameters that are in place by now."""
        return Workspace(self._device, self._kernels, self._kept, lender=self)

    def ports(self, kernel: Kernel, layer: int) -> tuple[dict[str, Surface], dict[str, Surface]]:
        inputs, outputs = (
            {port: self._surface(kernel, ports, port, layer) for port in ports.types}
            for ports in (kernel.inputs, kernel.outputs)
        )
        return inputs, outputs

    def home(self, value: str, layer: int) -> Region:
        """Where a kernel leaves the value; if the host makes it, where its first reader expects it."""
        sides = [(k, k.outputs) for k in self._kernels] + [(k, k.inputs) for k in self._kernels]
        kernel, ports = next((kernel, ports) for kernel, ports in sides if value in ports.slots)
        return self._region(kernel, ports, ports.slots[value], layer)

    def copies(self, kernel: Kernel, layer: int) -> Iterator[tuple[Region, Region]]:
        """(source, target) for each input that lies elsewhere, as packed inputs do."""
        for name, slot in kernel.inputs.slots.items():
            if slot.operand.role is Role.ACTIVATION:
                source, target = self.home(name, layer), self._region(kernel, kernel.inputs, slot, layer)
                if source.surface is not target.surface:
                    yield source, target

    def parameters(self, layer: int) -> Iterator[tuple[Slot, Region]]:
        """Every staged copy of the layer's parameters."""
        seen = set()
        for kernel in self._kernels:
            for name, slot in kernel.inputs.slots.items():
                if slot.operand.role is Role.PARAMETER and (kernel.packed or name not in seen):
                    seen.add(name)
                    yield slot, self._region(kernel, kernel.inputs, slot, layer)

    def _region(self, kernel: Kernel, ports: Ports, slot: Slot, layer: int) -> Region:
        surface = self._surface(kernel, ports, slot.port, layer)
        rows = surface.rows(ports.types[slot.port])
        return Region(
            surface, rows[slot.row : slot.row + slot.rows, slot.column : slot.column + slot.columns]
        )

    def _surface(self, kernel: Kernel, ports: Ports, port: str, layer: int) -> Surface:
        key = _key(kernel, ports, port, layer, self._kept)
        if key not in self.surfaces:
            self.surfaces[key] = self._device.surface(surface_bytes(ports.types[port]))
        return self.surfaces[key]


def workspace_bytes(kernels: Iterable[Kernel], kept: Collection[str], layers: int, lanes: int = 1) -> int:
    """What the surfaces of that many lanes would take."""
    sizes = {
        _key(kernel, ports, slot.port, 0, kept): surface_bytes(ports.types[slot.port])
        * (1 if slot.operand.role is Role.PARAMETER else lanes)
        for kernel in kernels
        for ports in (kernel.inputs, kernel.outputs)
        for slot in ports.slots.values()
    }
    return sum(size * (1 if layer is None else layers) for (_, layer), size in sizes.items())


def _key(kernel: Kernel, ports: Ports, port: str, layer: int, kept: Collection[str]) -> SurfaceKey:
    held = [slot.operand for slot in ports.slots.values() if slot.port == port]
    # A packed input is a copy made just before the dispatch, so only weights tie it to a layer.
    may_keep = not kernel.packed or ports is kernel.outputs
    per_layer = any(o.role is not Role.ACTIVATION or (may_keep and o.name in kept) for o in held)
    return f"{kernel.name}.{port}" if kernel.packed else held[0].name, layer if per_layer else None
