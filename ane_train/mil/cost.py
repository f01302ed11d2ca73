"""A model of how long one dispatch takes: a floor, plus the longer of its arithmetic and its memory traffic.

Every constant is a published figure in `chips.py`. The result is an estimate, never a measurement, and it
leaves out the host's staging. docs/hardware-rules.md says what the model can and cannot tell.
"""

from __future__ import annotations

from dataclasses import dataclass

from ane_train.mil.chips import Chip
from ane_train.mil.ir import Function, Op, surface_bytes
from ane_train.mil.ops import ATTENTION

# About what the smallest kernel moves among those for which the floor of a training kernel was published:
# a 768 x 768 projection of 256 tokens. The floor of a smaller program is interpolated.
_TRAINING_KERNEL_BYTES = 768 * (768 + 2 * 256) * 2


@dataclass(frozen=True)
class Cost:
    flops: int
    """Of the matmuls and convs; a multiply and an add count as two."""
    bytes: int
    """Inputs and outputs with their row padding, and constants as they are stored."""
    seconds: float


def estimate(function: Function, chip: Chip) -> Cost:
    speed = chip.speed
    ports = (*function.inputs.values(), *function.outputs.values())
    stored = (part.type for constant in function.constants.values() for part in constant.stored_parts())
    traffic = sum(map(surface_bytes, ports)) + sum(part.nbytes for part in stored)

    flops, arithmetic_seconds = 0, 0.0
    for op in function.ops:
        op_flops = _flops(op, function)
        baked = op.kind != ATTENTION and any(name in function.constants for name in op.inputs)
        flops += op_flops
        arithmetic_seconds += op_flops / (speed.baked_flops if baked else speed.matmul_flops)

    memory_seconds = traffic / (speed.bandwidth if flops else speed.elementwise_bandwidth)
    seconds = speed.dispatch_seconds + max(arithmetic_seconds, memory_seconds)
    size = min(1.0, traffic / _TRAINING_KERNEL_BYTES)
    floor = speed.dispatch_seconds + size * (speed.kernel_seconds - speed.dispatch_seconds)
    return Cost(flops, traffic, max(seconds, floor))


def _flops(op: Op, function: Function) -> int:
    operands = [function.types[name] for name in op.inputs]
    result = function.types[op.output]
    if op.kind == "matmul":
        return 2 * result.size * operands[0].shape[-2 if op.params["transpose_x"] else -1]
    if op.kind == "conv":
        return 2 * result.size * (operands[1].size // operands[1].shape[0])
    if op.kind == ATTENTION:
        keys, key_size = operands[1].shape[-2:]
        return 2 * (result.size // result.shape[-1]) * keys * (key_size + result.shape[-1])
    return 0
