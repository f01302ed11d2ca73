"""A rectangle of a surface, and the host's ways in and out of it: lock, convert, unlock."""

from __future__ import annotations

import numpy as np

from ane_train import native
from ane_train.device import Surface


class Region:
    """Each transfer returns the peak: the largest magnitude on the fp16 side."""

    def __init__(self, surface: Surface, values: np.ndarray) -> None:
        self.surface = surface
        self.values = values
        self.nbytes = values.nbytes

    def crop(self, rows: int, columns: int | None = None) -> Region:
        """The part that holds numbers; the padding around it stays zero."""
        return Region(self.surface, self.values[:rows, :columns])

    def write(self, source: np.ndarray, scale: float = 1.0, transpose: bool = False) -> float:
        self.surface.lock(True)
        try:
            return native.stage(source, self.values, scale, transpose)
        finally:
            self.surface.unlock(True)

    def write_normalised(
        self, x: np.ndarray, gain: np.ndarray, epsilon: float, inverse_rms: np.ndarray
    ) -> float:
        self.surface.lock(True)
        try:
            return native.rmsnorm_forward(x, gain, epsilon, inverse_rms, self.values)
        finally:
            self.surface.unlock(True)

    def read(self, target: np.ndarray, scale: float = 1.0, base: np.ndarray | None = None) -> float:
        """target = base + scale * values."""
        self.surface.lock(False)
        try:
            return native.unstage(self.values, target, scale, base)
        finally:
            self.surface.unlock(False)

    def copy_from(self, source: Region) -> float:
        with source.surface.locked(write=False), self.surface.locked(write=True):
            return native.copy_half(source.values, self.values)

    def peak(self) -> float:
        with self.surface.locked(write=False):
            return native.peak(self.values)


class LevelInput:
    """One number that a kernel reads, written only when it changes."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._written: float | None = None

    def set(self, value: float) -> None:
        if value != self._written:
            with self._region.surface.locked(write=True):
                self._region.values[...] = value
            self._written = value
