"""Safetensors files, one tensor at a time, so that a model is never in memory twice."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  (importing it teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ane_train.errors import Error
from ane_train.formats.files import check_finite, read_head
from ane_train.model.config import Shapes

_DTYPES = ("F32", "F16", "BF16")


def read_shapes(path: Path) -> Shapes:
    """The library checks the header against the file's length, so these shapes are safe to allocate."""
    read_head(path)
    shapes = {}
    try:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                tensor = file.get_slice(name)
                if tensor.get_dtype() not in _DTYPES:
                    raise Error(f"tensor {name} is {tensor.get_dtype()}; only {', '.join(_DTYPES)} are read")
                shapes[name] = tuple(tensor.get_shape())
    except SafetensorError as error:
        raise Error(f"is cut short, damaged or not a safetensors file ({error})") from error
    return shapes


def read_tensor(path: Path, name: str) -> np.ndarray:
    # Mapping the file anew for each tensor keeps its pages from piling up beside the copies.
    try:
        with safe_open(path, "np") as file:
            return check_finite(name, file.get_tensor(name))
    except SafetensorError as error:
        raise Error(f"tensor {name} cannot be read ({error})") from error


def write_tensors(path: Path, shapes: Shapes, tensor: Callable[[str], np.ndarray]) -> None:
    """Write fp32 tensors as they are made; the library's writer needs them all at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            file.write(check_finite(name, np.ascontiguousarray(tensor(name), "<f4").reshape(shape)).data)
