"""Spreads an update of the weights over the next forward pass, so that the device need not wait for it."""

from __future__ import annotations

import math
from collections import Counter

from ane_train.kernels import Plan, Spec
from ane_train.model.config import Shapes


def can_overlap_update(spec: Spec) -> bool:
    """Says whether an update may run beside the next forward pass.

    Only folded steps know the next batch. An adapter's update is too short to matter.
    """
    return spec.fold > 1 and spec.trains_base and spec.weights != "baked"


def update_shares(plan: Plan, shapes: Shapes) -> list[list[str]]:
    """Gives the tensors to update before the pass, and then while each branch of each lane runs.

    Each layer's are spread evenly over the layer below it, and the head's own table over the last layer.
    """
    if not can_overlap_update(plan.spec):
        return [list(shapes)]
    pauses = Counter(sublayer.layer for sublayer in plan.sublayers for _ in range(plan.spec.lanes))
    network, shares = plan.spec.config.network, list[list[str]]()
    for layer, count in pauses.items():
        if layer + 1 in pauses:
            names = [name for name in shapes if name.startswith(network.parameter_name(layer + 1, ""))]
        else:
            names = [name for name in network.head.matrices if name != network.stem.table]
        sizes = {name: math.prod(shapes[name]) for name in names if name in shapes}
        own, done, total = [list[str]() for _ in range(count)], 0, sum(sizes.values())
        for name, size in sizes.items():
            own[(done + size // 2) * count // total].append(name)
            done += size
        shares += own
    later = {name for share in shares for name in share}
    return [[name for name in shapes if name not in later], *shares]
