"""A model of how long one dispatch takes, from the shapes of its ops.

The result is an estimate, never a measurement, and it leaves out the host's staging.
Each chip's rates are in chips.py. The slowing of deep sums, large weights and unlucky sizes is from
github.com/kasper0406/stablehlo-coreml, pull request 110. docs/internals/cost-model.md gives the error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ane_train.mil.chips import Chip, Speed
from ane_train.mil.ir import Function, Op, surface_bytes
from ane_train.mil.ops import ATTENTION

# About what the smallest kernel moves among those for which the floor of a training kernel was published:
# a 768 x 768 projection of 256 tokens. The floor of a smaller program is interpolated.
_TRAINING_KERNEL_BYTES = 768 * (768 + 2 * 256) * 2

WEIGHT_BUFFER = 8 << 20
"""The bytes of one op's weight that stay on the chip."""

CORES = 16
NOTCH, NOTCH_WIDTH, NOTCH_BANDWIDTH = 1 << 20, 16 << 10, 18e9
"""A weight is read this slowly if each core's share of it is so near a multiple of 1 MiB."""

_VIEWS = frozenset({"reshape", "slice_by_size", "slice_by_index", "split", "concat", "identity"})


@dataclass(frozen=True)
class Cost:
    flops: int
    """The operations of the matmuls and convs; a multiply and an add count as two."""
    bytes: int
    """Inputs and outputs with their row padding, and constants as they are stored."""
    seconds: float


class Product(NamedTuple):
    """A weight of [outputs, depth] times activations of [depth, tokens]."""

    outputs: int
    depth: int
    tokens: int
    baked: bool = False
    item_bytes: int = 2

    @property
    def flops(self) -> int:
        return 2 * self.outputs * self.depth * self.tokens

    @property
    def is_in_notch(self) -> bool:
        share = -(-self.outputs // CORES) * self.depth * self.item_bytes
        return abs(share - max(1, round(share / NOTCH)) * NOTCH) <= NOTCH_WIDTH

    def seconds(self, speed: Speed) -> float:
        """Estimates the product's time.

        Reading the weight takes as long for one token as for many, so few tokens mean a low rate.
        """
        weight = self.outputs * self.depth * self.item_bytes
        rate = speed.baked_flops if self.baked else speed.matmul_flops
        rate /= max(1.0, self.depth / speed.full_rate_depth)
        rate /= max(1.0, weight / WEIGHT_BUFFER) ** speed.spill_exponent
        return self.flops / rate + weight / (NOTCH_BANDWIDTH if self.is_in_notch else speed.bandwidth)


@dataclass
class Work:
    """What one dispatch asks of the chip."""

    traffic: int
    products: list[Product] = field(default_factory=list)
    attention_flops: int = 0
    elementwise_bytes: int = 0

    @property
    def flops(self) -> int:
        return self.attention_flops + sum(product.flops for product in self.products)

    def seconds(self, speed: Speed) -> float:
        ops = sum(product.seconds(speed) for product in self.products)
        ops += self.attention_flops / speed.attention_flops
        ops += self.elementwise_bytes / speed.elementwise_bandwidth
        memory = self.traffic / (speed.bandwidth if self.flops else speed.elementwise_bandwidth)
        size = min(1.0, self.traffic / _TRAINING_KERNEL_BYTES)
        floor = size * (speed.kernel_seconds - speed.dispatch_seconds)
        return speed.dispatch_seconds + max(ops, memory, floor)


def estimate(function: Function, chip: Chip) -> Cost:
    work = work_of(function)
    return Cost(work.flops, work.traffic, work.seconds(chip.speed))


def work_of(function: Function) -> Work:
    types = function.types
    ports = (*function.inputs.values(), *function.outputs.values())
    stored = (part.type for constant in function.constants.values() for part in constant.stored_parts())
    work = Work(sum(map(surface_bytes, ports)) + sum(part.nbytes for part in stored))
    by_head = [
        op for op in function.ops if op.kind == "matmul" and math.prod(types[op.output].shape[:-2]) > 1
    ]
    on_scores = _ops_on_scores(function, by_head)  # Attention's published rate takes them in.
    results: set[str] = set()
    sums: set[str] = set()
    for op in function.ops:
        if op.kind == ATTENTION or op in by_head:
            work.attention_flops += _attention_flops(op, function)
        elif op.kind in ("matmul", "conv"):
            work.products.append(_product(op, function))
            sums.add(op.output)
        elif op.kind in _VIEWS:
            results.update(op.outputs if results.issuperset(op.inputs) else ())
            sums.update(op.outputs if sums.issuperset(op.inputs) else ())
            continue
        elif op.kind == "add" and sums.issuperset(op.inputs):
            sums.add(op.output)  # The published rates of tiled products take in their partial sums.
        elif not _rides_along(op, function, results) and op.output not in on_scores:
            work.elementwise_bytes += max(types[name].nbytes for name in (*op.inputs, op.output))
        results.update(op.outputs)
    return work


def _ops_on_scores(function: Function, by_head: list[Op]) -> set[str]:
    """Names the results that hold attention's scores, or what is made of them.

    Queries may be just as large, so it also leaves out all that leads from a projection or to one.
    """
    types = function.types
    size = max((types[name].size for op in by_head for name in (*op.inputs, op.output)), default=0)
    others = [op for op in function.ops if op not in by_head]
    after: set[str] = set()
    before: set[str] = set()
    for op in others:
        if op.kind in ("matmul", "conv") or after.intersection(op.inputs):
            after.update(op.outputs)
    for op in reversed(others):
        if op.kind in ("matmul", "conv") or before.intersection(op.outputs):
            before.update(op.inputs)
    as_large = {op.outputs[0] for op in others if types[op.outputs[0]].size == size}
    return {name for name in as_large if types[name].shape[-2] > 1} - after - before


def _rides_along(op: Op, function: Function, results: set[str]) -> bool:
    """Says whether an op costs no pass of its own.

    A function of one result, and of numbers, is taken to be applied as that result is written.
    """
    tensors = {name for name in op.inputs if function.types[name].shape}
    same_shape = all(function.types[name].shape == function.types[op.output].shape for name in tensors)
    return len(tensors) == 1 and tensors <= results and same_shape and op.kind not in ("transpose", "softmax")


def _product(op: Op, function: Function) -> Product:
    """Describes a matmul or conv, whose weight is the constant or else the left operand."""
    left, result = function.types[op.inputs[0]], function.types[op.output]
    on_right = op.kind == "conv" or op.inputs[1] in function.constants
    name = op.inputs[on_right]
    if op.kind == "conv":
        outputs, depth = result.shape[1], left.shape[1]
    else:
        outputs, depth = (
            result.shape[-1 if on_right else -2],
            left.shape[-2 if op.params["transpose_x"] else -1],
        )
    constant = function.constants.get(name)
    item_bytes = next(constant.stored_parts()).type.numpy_dtype.itemsize if constant else 2
    return Product(outputs, depth, result.size // outputs, constant is not None, item_bytes)


def _attention_flops(op: Op, function: Function) -> int:
    first, second, result = (function.types[name] for name in (*op.inputs[:2], op.output))
    if op.kind == "matmul":
        return 2 * result.size * first.shape[-2 if op.params["transpose_x"] else -1]
    keys, key_size = second.shape[-2:]
    return 2 * (result.size // result.shape[-1]) * keys * (key_size + result.shape[-1])
