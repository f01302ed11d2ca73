"""Safetensors files, one tensor at a time, so that a model is never in memory twice."""

import itertools
import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ane_train.errors import Error
from ane_train.formats.files import check_finite, read_head
from ane_train.interrupts import held_for_imports
from ane_train.long_phases import Phase
from ane_train.model.config import Shapes

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
STORED_TYPES = DTYPES | {"U32": "uint32"}  # with the codes of quantised weights
_BY_NUMPY_NAME = {name: stored_type for stored_type, name in STORED_TYPES.items()}
FOR_PYTORCH = {"format": "pt"}  # the metadata that transformers looks for

# Each tensor's type, as a key of STORED_TYPES, and its shape.
Layout = Mapping[str, tuple[str, tuple[int, ...]]]


def numpy_type(stored_type: str) -> np.dtype:
    _register(stored_type)
    return np.dtype(STORED_TYPES[stored_type])


def stored_type_of(array: np.ndarray) -> str:
    """Its key in STORED_TYPES."""
    return _BY_NUMPY_NAME[str(array.dtype)]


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


def read_metadata(path: Path) -> dict[str, str]:
    """Of a file whose shapes have been read."""
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def read_tensor(path: Path, name: str) -> np.ndarray:
    # Mapping the file anew for each tensor keeps its pages from piling up beside the copies.
    try:
        with safe_open(path, "np") as file:
            _register(file.get_slice(name).get_dtype())
            return check_finite(name, file.get_tensor(name))
    except SafetensorError as error:
        raise Error(f"tensor {name} cannot be read ({error})") from error


def write_tensors(
    path: Path,
    layout: Layout,
    arrays: Iterable[np.ndarray],
    metadata: dict[str, str] | None = None,
    on_write: Callable[[memoryview], None] | None = None,
) -> None:
    """Write tensors as they are made, whole or in blocks of rows; the library's writer needs all at once.

    `arrays` come in the order and the types of `layout`. `on_write` sees every byte, for a checksum.
    """
    header = _header(layout, metadata)
    size = sum(numpy_type(dtype).itemsize * math.prod(shape) for dtype, shape in layout.values())
    phase = Phase(f"Writing {path.name}", len(header) + size)
    with path.open("wb") as file:
        for part in itertools.chain([memoryview(header)], map(bytes_of, arrays)):
            phase.advance(file.write(part))
            if on_write:
                on_write(part)


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _register(stored_type: str) -> None:
    """Teaches numpy bfloat16 when it is first needed, since that takes longer than all other imports."""
    if stored_type == "BF16":
        with held_for_imports():
            import ml_dtypes  # noqa: F401  (importing it registers the type)


def _header(layout: Layout, metadata: dict[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in layout.items():
        start, end = end, end + numpy_type(dtype).itemsize * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
