"""Rounds weights to an export's number type, a few rows at a time, unless that would undo an adapter."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ane_train.formats.io.files import check_finite
from ane_train.formats.io.tensor_file import numpy_type
from ane_train.model import Model, mapped, quantized
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error

# Each floating-point type as users name it, and as safetensors and GGUF do.
FLOAT_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
Q8_0 = "q8_0"
Q8_0_GROUP = 32

# The smallest magnitude that rounds to infinity. q8_0 keeps an fp16 scale for 127 steps.
_OVERFLOWS_AT = {"fp32": math.inf, "fp16": 65520.0, "bf16": (2 - 2**-8) * 2.0**127, Q8_0: 65520.0 * 127}
_SAMPLE_ROWS = 256
_NOTABLE_LOSS = 0.2  # of the adapter's change


def row_blocks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    return (tensor[rows] for rows in mapped.row_blocks(tensor.shape))


def rounded_blocks(name: str, tensor: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """Yields an fp32 tensor's rows as a file stores them."""
    for block in row_blocks(tensor):
        peak = float(np.maximum(block.max(), -block.min()))
        if not peak < _OVERFLOWS_AT[dtype]:
            check_finite(name, tensor)
            wider = "fp32" if dtype == "bf16" else "bf16 or fp32"
            raise Error(
                f"tensor {name} holds a value of size {peak:g}, which overflows {dtype}; "
                f"export with the dtype {wider}"
            )
        yield _encode(block, dtype)


def _encode(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "fp16" and values.ndim == 2:  # several times quicker than numpy's conversion
        halves = np.empty(values.shape, np.float16)
        quantized.expand(values, halves)
        return halves
    if dtype != Q8_0:
        return np.ascontiguousarray(values, numpy_type(FLOAT_TYPES[dtype]))
    import gguf

    return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)


def _decode(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != Q8_0:
        return np.asarray(stored, np.float32)
    import gguf

    return gguf.dequantize(stored, gguf.GGMLQuantizationType.Q8_0)


@contextmanager
def plain_weight(model: Model, name: str) -> Iterator[np.ndarray]:
    """Gives a merged weight in fp32.

    The pages of one that is mapped from a file are given back afterwards.
    """
    stored = model.parameters[name] if name in model.parameters else model.weight_in_use(name)
    if isinstance(stored, np.ndarray):
        mapped.check_unchanged(stored)
    yield model.plain_weight(name)
    quantized.release(stored)


def merged_blocks(
    model: Model, name: str, dtype: str, convert: Callable[[np.ndarray], np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    """Gives one merged weight's rows as stored. `convert` first brings it to the format's own convention."""
    with plain_weight(model, name) as weight:
        yield from rounded_blocks(name, convert(weight) if convert else weight, dtype)


def dtype_for_merging(model: Model, asked: str | None, default: str) -> str:
    """Gives the type for the merged weights. A default that would undo the adapter gives way to fp32."""
    dtype = asked or default
    if (lost := _share_lost(model, dtype)) <= _NOTABLE_LOSS:
        return dtype
    problem = f"rounding the merged weights to {dtype} loses {min(lost, 1):.0%} of the adapter's small change"
    if not asked:
        logging.getLogger("ane_train").warning(f"{problem}, so they are written in fp32")
        return "fp32"
    finer = "fp32" if dtype == "fp16" else "fp16 or fp32"
    stop_unless_allowed(
        "rounding",
        f"{problem}. To keep it, export with the dtype {finer}, or export the adapter by itself with the "
        "format peft or mlx",
    )
    return dtype


def _share_lost(model: Model, dtype: str) -> float:
    """Projects the change that survives rounding on the adapter's own, and gives the share that is missing.

    The size of the rounding error would mislead. Where the base's values lie between the type's, as
    with q8_0, the error may dwarf the change, and yet the change is kept on average.
    """
    if not model.adapter or dtype == "fp32":
        return 0.0
    config, rows = model.config, slice(_SAMPLE_ROWS)  # rounding treats all rows alike
    kept = whole = 0.0
    for name, stored in model.parameters.items():
        if (change := model.adapter_change(name)) is None:
            continue
        scale = np.float32(config.residual_scale if config.writes_to_residual(name) else 1)
        base, sample = np.asarray(model.frozen_weight(name)[rows], np.float32) * scale, change[rows] * scale
        quantized.release(stored)
        merged, stored_as = base + sample, matrix_dtype(change.shape, dtype)
        if not np.abs(merged).max() < _OVERFLOWS_AT[stored_as]:
            return 0.0  # writing it names the tensor
        before, after = (_decode(_encode(values, stored_as), stored_as) for values in (base, merged))
        share_of_rows = len(sample) / len(change)
        kept += float(np.vdot(after - before, sample)) / share_of_rows
        whole += float(np.vdot(sample, sample)) / share_of_rows
    return 1 - kept / whole if whole else 0.0


def matrix_dtype(shape: tuple[int, ...], dtype: str) -> str:
    """Gives the type that a matrix is stored in, since q8_0 needs rows of whole groups."""
    return "fp16" if dtype == Q8_0 and shape[1] % Q8_0_GROUP else dtype
