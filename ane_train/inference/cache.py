"""The KV cache: for each layer, two surfaces of [KV channels, positions] that attention reads in place."""

from __future__ import annotations

import numpy as np

from ane_train.errors import Error
from ane_train.kernels.decode import CACHED
from ane_train.runtime import Region
from ane_train.runtime.forward import TAP_LIMITS
from ane_train.runtime.workspace import Workspace


class KVCache:
    def __init__(self, workspace: Workspace, layers: int) -> None:
        self.length = 0
        """The positions that every layer holds. What is written goes just after them."""
        self._made = [{name: workspace.home(name, layer) for name in CACHED} for layer in range(layers)]
        self.regions = [
            {name: workspace.home(cached, layer) for name, cached in CACHED.items()}
            for layer in range(layers)
        ]

    def clear(self) -> None:
        """A mask does not hide an inf that an earlier sequence left behind."""
        self.length = 0
        for regions in self.regions:
            for region in regions.values():
                with region.surface.locked(write=True):
                    region.values.fill(0)

    def copy_chunk(self, layer: int, count: int) -> bool:
        """Takes the first `count` keys and values that the device just made, and says if they fit."""
        return all(
            self._next(layer, name, count).copy_from(made.crop(len(made.values), count)) < TAP_LIMITS[name]
            for name, made in self._made[layer].items()
        )

    def write(self, layer: int, name: str, values: np.ndarray) -> None:
        """Takes fp32 keys or values that were made elsewhere."""
        if self._next(layer, name, values.shape[1]).write(values) >= TAP_LIMITS[name]:
            raise overflow(layer)

    def _next(self, layer: int, name: str, count: int) -> Region:
        region = self.regions[layer][name]
        return Region(region.surface, region.values[:, self.length : self.length + count])


def overflow(layer: int) -> Error:
    return Error(
        f"the activations of layer {layer} overflow fp16, which the device computes in; "
        "if training led to these weights it has diverged, so use an earlier checkpoint"
    )
