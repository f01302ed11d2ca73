"""Rounds weights to the floating-point types that files hold."""

import math
from collections.abc import Iterator

import numpy as np

from ane_train.formats.io.files import check_finite
from ane_train.formats.io.tensor_file import numpy_type
from ane_train.model import mapped, quantized
from ane_train.support.errors import Error

# Each floating-point type as users name it, and as safetensors and GGUF do.
FLOAT_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
Q8_0 = "q8_0"

# The smallest magnitude that rounds to infinity. q8_0 keeps an fp16 scale for 127 steps.
_OVERFLOWS_AT = {"fp32": math.inf, "fp16": 65520.0, "bf16": (2 - 2**-8) * 2.0**127, Q8_0: 65520.0 * 127}
# The bits of the significand, and the exponent of the smallest step.
_PRECISION = {"fp16": (11, -24), "bf16": (8, -133)}


def float_type(dtype: str) -> np.dtype:
    return numpy_type(FLOAT_TYPES[dtype])


def row_blocks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    return (tensor[rows] for rows in mapped.row_blocks(tensor.shape))


def rounded_blocks(name: str, tensor: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """Yields an fp32 tensor's rows as a file stores them."""
    check_finite(name, tensor)
    for block in row_blocks(tensor):
        check_fits(name, block, dtype)
        yield rounded(block, dtype)


def check_fits(name: str, values: np.ndarray, dtype: str) -> None:
    """Refuses values that are not finite, or would not be in this type."""
    peak = float(np.maximum(values.max(), -values.min()))
    if not math.isfinite(peak):
        raise Error(f"tensor {name} is not finite: it holds {values[~np.isfinite(values)][0]}")
    if peak >= _OVERFLOWS_AT[dtype]:
        wider = "fp32" if dtype == "bf16" else "bf16 or fp32"
        raise Error(
            f"tensor {name} holds a value of size {peak:g}, which overflows {dtype}; "
            f"export with the dtype {wider}"
        )


def rounded(values: np.ndarray, dtype: str, chance: np.ndarray | None = None) -> np.ndarray:
    """Rounds to the nearest value, or with `chance`, uniform in [0, 1), stochastically."""
    if chance is not None and dtype in _PRECISION:
        digits, least = _PRECISION[dtype]
        exponents = np.maximum(np.frexp(values)[1] - digits, least)
        steps = np.ldexp(values, -exponents)
        below = np.floor(steps)
        moved = np.ldexp(below + (chance < steps - below), exponents)
        values = np.where(np.abs(moved) < _OVERFLOWS_AT[dtype], moved, values)
    if dtype == "fp16" and values.ndim == 2:  # several times quicker than numpy's conversion
        halves = np.empty(values.shape, np.float16)
        quantized.expand(values, halves)
        return halves
    return np.ascontiguousarray(values, float_type(dtype))
