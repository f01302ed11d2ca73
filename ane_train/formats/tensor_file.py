"""Safetensors files, one tensor at a time, so that a model is never in memory twice."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ane_train.errors import Error
from ane_train.formats.files import check_finite, read_head
from ane_train.model.config import Shapes

DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


def read_shapes(path: Path) -> Shapes:
    """The library checks the header against the file's length, so these shapes are safe to allocate."""
    read_head(path)
    shapes = {}
    try:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                tensor = file.get_slice(name)
                if tensor.get_dtype() not in DTYPES:
                    raise Error(f"tensor {name} is {tensor.get_dtype()}; only {', '.join(DTYPES)} are read")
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


def header(
    tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str] | None = None
) -> bytes:
    """All that comes before the data of these tensors, each given by its type's name and its shape."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + DTYPES[dtype].itemsize * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_tensors(path: Path, shapes: Shapes, tensor: Callable[[str], np.ndarray]) -> None:
    """Write fp32 tensors as they are made; the library's writer needs them all at once."""
    with path.open("wb") as file:
        file.write(header({name: ("F32", shape) for name, shape in shapes.items()}, {"format": "pt"}))
        for name, shape in shapes.items():
            file.write(check_finite(name, np.ascontiguousarray(tensor(name), "<f4").reshape(shape)).data)
