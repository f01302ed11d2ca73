"""What offloaded weights ask of the disk, and of memory for their buffers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ane_train.kernels import Spec
from ane_train.model.config import Shapes
from ane_train.runtime.offloading import Group, read_groups

DISK_RATE = 3e9
"""Bytes/s, assumed. github.com/zw5/ane-fieldfare gives 4.7e9 and more on M5, and older disks are slower."""

Size = Callable[[Shapes], float]
"""Gives the bytes in which some weights are stored."""


class Reads(NamedTuple):
    """The bytes that are read ahead of each pass, recomputation included, and those that are waited for."""

    forward: int
    backward: int
    on_demand: int


def bytes_spared(spec: Spec, size: Size) -> int:
    """Counts the weights that offloading keeps out of memory, less the buffers that they pass through."""
    network, shapes = spec.config.network, spec.config.parameter_shapes()
    spared = size({name: shapes[name] for name in {network.stem.table} - set(network.head.matrices)})
    for group, by_layer in _layer_bytes(spec, size):
        buffers = 0 if group.experts and spec.cache else min(group.buffers, len(by_layer))
        spared += sum(by_layer.values()) - buffers * max(by_layer.values())
    return int(spared)


def layers_to_keep(spec: Spec, size: Size, room: float) -> tuple[int, int]:
    """Gives how many layers fit in so much more memory, and their bytes.

    If all would, offloading was asked for to save memory, and none is kept.
    """
    if not 0 < room < (spared := bytes_spared(spec, size)):
        return 0, 0

    def extra(layers: int) -> int:
        return spared - bytes_spared(replace(spec, kept_layers=layers), size)

    layers = bisect_right(range(1, spec.config.num_hidden_layers), room, key=extra)
    return layers, extra(layers)


def bytes_read(spec: Spec, size: Size) -> Reads:
    """Counts the reads of a step, or of one token of generation.

    Each pass begins with the layers that the one before it left in the buffers.
    """
    forward = backward = on_demand = 0.0
    lowest = spec.config.num_hidden_layers - spec.backward_layers
    for group, by_layer in _layer_bytes(spec, size) if spec.offloads else ():
        sizes = list(by_layer.values())
        if group.experts and spec.cache:
            on_demand += sum(sizes) * group.experts.router.top_k / group.experts.count
            continue
        backward += sum([each for layer, each in by_layer.items() if layer >= lowest][: -group.buffers])
        is_at_hand = lowest <= min(by_layer) or len(sizes) <= group.buffers
        forward += sum(sizes[group.buffers :] if is_at_hand else sizes)
    return Reads(int(forward), int(backward), int(on_demand))


def _layer_bytes(spec: Spec, size: Size) -> list[tuple[Group, dict[int, float]]]:
    shapes = spec.config.parameter_shapes()
    return [
        (group, {layer: size({name: shapes[name] for name in own}) for layer, own in group.names.items()})
        for group in read_groups(spec)
    ]
