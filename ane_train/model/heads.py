"""Gives a model a pooled head in place of the one that it has."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ane_train.model.config import ModelConfig
from ane_train.model.model import Model
from ane_train.model.parameters import INITIAL_DEVIATION, generator, uniform
from ane_train.model.pooling import UNNAMED, Pooling
from ane_train.model.quantized import Weight


def set_head(model: Model, pooling: Pooling, seed: int = 42) -> None:
    """Keeps the layers that the two heads share, such as BERT's pooler, and draws the others anew.

    An adapter holds the new head, so that the base under it stays as it was loaded.
    """
    old = model.config
    if pooling == old.pooling:
        return
    config, adapter, random = replace(old, pooling=pooling), model.adapter, generator(seed)
    had = {**model.parameters, **(adapter.parameters if adapter else {})}
    kept = old.parameter_shapes()
    if old.pooling and old.pooling.labels:
        output = old.network.head_layers[-1]
        kept = {name: shape for name, shape in kept.items() if name not in (output.weight, output.bias)}
    head: dict[str, np.ndarray] = {}
    for name, parameter in config.network.head_parameters().items():
        if kept.get(name) == parameter.shape:
            head[name] = np.array(had[name], np.float32)
        elif len(parameter.shape) == 1:
            head[name] = np.full(parameter.shape, parameter.start, np.float32)
        else:
            head[name] = uniform(random, parameter.shape, math.sqrt(3) * INITIAL_DEVIATION)
    _carry_outputs_over(old, config, had, head)
    if adapter:
        base, tensors = model.base_config, adapter.parameters | head
        tables = config.network.token_tables
        ids = {table: each for table, each in adapter.token_ids.items() if table in tables}
        adapter = model.adapter = replace(
            adapter, token_ids=ids, has_own_head=True, base_pooling=base.pooling
        )
        adapter.parameters = {name: tensors[name] for name in adapter.parameter_shapes(config)}
    else:
        model.parameters = {name: (had | head)[name] for name in config.parameter_shapes()}
        model.origin = model.provenance = None
    model.config = config
    model.revision += 1


def _carry_outputs_over(
    old: ModelConfig, new: ModelConfig, had: Mapping[str, Weight], head: dict[str, np.ndarray]
) -> None:
    """Makes each output that both heads have give what it gave. A reranker's has no name to go by."""
    before, after = old.pooling, new.pooling
    if not (before and after and before.labels and before.loss == after.loss):
        return
    shared = [name for name in after.labels if name in before.labels]
    rows, old_rows = ([each.labels.index(name) for name in shared] for each in (after, before))
    if before.labels == UNNAMED or before.answer == after.answer == "probability":
        rows = old_rows = [0]
    output = new.network.head_layers[-1]
    for name, offset in ((output.weight, 0.0), (output.bias, before.shift - after.shift)):
        if name in head:
            head[name][rows] = (
                np.asarray(had[name], np.float32)[old_rows] * before.scale + offset
            ) / after.scale
