"""Spreads an update of the weights over the next forward pass, so that the device need not wait for it."""

from __future__ import annotations

import math
from collections import Counter

from ane_train.kernels import Plan, Spec
from ane_train.model.config import CLASSIFIER, Shapes
from ane_train.model.layers import parameter_name


def can_overlap_update(spec: Spec) -> bool:
    """Only folded steps know the next batch. An adapter's update is too short to matter."""
    return spec.fold > 1 and spec.trains_base and spec.weights != "baked"


def update_shares(plan: Plan, shapes: Shapes) -> list[list[str]]:
    """The tensors to update before the pass, and then while each branch of each lane runs.

    Each layer's are spread evenly over the layer below it, and the classifier's over the last layer.
    """
    if not can_overlap_update(plan.spec):
        return [list(shapes)]
    turns = Counter(site.layer for site in plan.sites for _ in range(plan.spec.lanes))
    shares: list[list[str]] = []
    for layer, count in turns.items():
        prefix = parameter_name(layer + 1, "") if layer + 1 in turns else CLASSIFIER
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if name.startswith(prefix)}
        own, done, total = [list[str]() for _ in range(count)], 0, sum(sizes.values())
        for name, size in sizes.items():
            own[(done + size // 2) * count // total].append(name)
            done += size
        shares += own
    later = {name for share in shares for name in share}
    return [[name for name in shapes if name not in later], *shares]
