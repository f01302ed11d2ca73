"""The KL divergence between a teacher's logits and a student's, on the GPU."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from ane_train.gpu.matrices import Dense, Matrix, Quantized
from ane_train.gpu.weights import GROUP_SIZES, GpuWeights
from ane_train.model.quantized import QuantizedWeight, Weight, release
from ane_train.runtime.soft_targets import TeacherHead

_tables: WeakKeyDictionary[GpuWeights, tuple[TeacherHead, Matrix]] = WeakKeyDictionary()
"""The teacher's table stays on the GPU for as long as its student's weights do."""


def divergence(student: GpuWeights, logits: mx.array, head: TeacherHead, features: np.ndarray) -> mx.array:
    """Gives each target's divergence. The student's `logits` and the teacher's `features` have a row each."""
    if student not in _tables or _tables[student][0] is not head:
        _tables[student] = head, _matrix(head.table[: head.outputs])
    teacher = _logits(head, _tables[student][1], mx.array(np.asarray(features, np.float32)))
    own, other = (x - mx.logsumexp(x, axis=-1, keepdims=True) for x in (teacher, logits[:, : head.outputs]))
    if head.is_reverse:
        own, other = other, own
    return (mx.exp(own) * (own - other)).sum(axis=-1)


def _logits(head: TeacherHead, table: Matrix, features: mx.array) -> mx.array:
    logits = table.times(features * head.scale)
    ids, values = head.own_rows()
    if len(ids):
        logits = mx.pad(logits, [(0, 0), (0, head.outputs - logits.shape[1])])
        own = features * head.scale @ mx.array(values).T
        logits = mx.put_along_axis(logits, mx.array(ids)[None], own, axis=1)
    return head.cap * mx.tanh(logits / head.cap) if head.cap else logits


def _matrix(table: Weight) -> Matrix:
    matrix: Matrix
    if not isinstance(table, QuantizedWeight):
        matrix = Dense(mx.array(np.asarray(table)))
    elif table.group_size in GROUP_SIZES:
        codes, scales, biases = map(mx.array, (table.codes, table.scales, table.biases))
        matrix = Quantized(codes, scales, biases, table.group_size, table.bits)
    else:
        matrix = Dense(mx.array(np.asarray(table, np.float32)))
    release(table)
    return matrix
