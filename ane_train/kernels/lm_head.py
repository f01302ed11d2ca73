"""The output layer's chunks of tokens and of the vocabulary, and the kernels for the device's share of it."""

from __future__ import annotations

import dataclasses

from ane_train.kernels.builder import Fragment, Kernel, Scope, make_kernels
from ane_train.kernels.operands import MATMUL_LIMIT, activation, normal, parameter
from ane_train.kernels.spec import Spec, aligned
from ane_train.model.layers import Value

MOST_CHUNK_ROWS = 8192
"""Vocabulary rows in one dispatch: within every chip's contraction limit, and under 32 MB of weights."""

LOGITS_HELD = 1 << 24


class LmHeadPlan:
    """One pair of programs serves every chunk of the vocabulary, each standing for a layer of its own."""

    def __init__(self, spec: Spec, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        spans = -(-spec.tokens // max(256, aligned(LOGITS_HELD // spec.config.vocab_size)))
        self.tokens = aligned(-(-spec.tokens // spans))
        """The tokens whose logits are held at once, so memory does not grow as vocabulary times tokens."""
        self.device_rows = 0 if spec.config.pooling else round(vocabulary * spec.classifier_share)
        """The leading rows of the vocabulary, which the device takes in nearly equal chunks."""
        count = -(-self.device_rows // MOST_CHUNK_ROWS)
        size = aligned(-(-self.device_rows // count)) if count else aligned(1)
        self.chunks = [
            slice(row, min(row + size, self.device_rows)) for row in range(0, self.device_rows, size)
        ]

        chunk, width = dataclasses.replace(spec, rows=1, seq_len=self.tokens), spec.config.hidden_size
        self.features = activation(chunk, Value("features", width), MATMUL_LIMIT)
        self.logits = activation(chunk, Value("logits", size), MATMUL_LIMIT)
        self.table = parameter("classifier", size, aligned(width), normal(width**-0.5), can_bake=False)
        groups: dict[str, list[Fragment]] = {"classifier": [self._forward]} if self.chunks else {}
        if self.chunks and spec.backward:
            groups["classifier_backward"] = [self._backward]
        own = {self.logits.name, self.logits.gradient().name, self.features.gradient().name}
        self.kernels: dict[str, Kernel] = make_kernels(
            spec, groups, own, range(len(self.chunks)), own, groups
        )

    def _forward(self, scope: Scope) -> None:
        scope[self.logits] = scope.linear(self.table, scope[self.features])

    def _backward(self, scope: Scope) -> None:
        scope[self.features.gradient()] = scope.linear(self.table, scope[self.logits.gradient()], True)
