"""Lays codes out in llama.cpp's blocks of 32. Q4_1 and Q5_1 have a scale and a bias, as MLX's codes do."""

from collections.abc import Callable

import numpy as np

from ane_train.formats.codes import SYMMETRIC_ZERO, Codes, unpack
from ane_train.model.quantized import QuantizedWeight

GROUP_SIZE = 32
TYPES = {
    Codes(4, GROUP_SIZE): "Q4_1",
    Codes(5, GROUP_SIZE): "Q5_1",
    Codes(8, GROUP_SIZE, is_symmetric=True): "Q8_0",
}


def encoded(weight: QuantizedWeight) -> np.ndarray:
    """Gives the bytes of each block, as [rows, groups, bytes]."""
    codes = unpack(weight).reshape(len(weight), -1, GROUP_SIZE)
    scales = _halves(weight.scales)
    if weight.bits == 8:
        return np.concatenate([scales, codes ^ np.uint8(SYMMETRIC_ZERO)], axis=2)
    parts = [scales, _halves(weight.biases)]
    if weight.bits == 5:
        parts.append(np.packbits(codes >> 4, axis=2, bitorder="little"))
    first, second = np.split(codes, 2, axis=2)
    return np.concatenate([*parts, first & 15 | second << 4], axis=2)


def reordered(blocks: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Moves whole blocks to where `convert` would move their values."""
    rows, groups, size = blocks.shape
    numbers = np.repeat(np.arange(rows * groups, dtype=np.int32), GROUP_SIZE).reshape(rows, -1)
    return blocks.reshape(-1, size)[convert(numbers)[:, ::GROUP_SIZE]]


def _halves(values: np.ndarray) -> np.ndarray:
    return values.astype("<f2")[..., None].view(np.uint8)
