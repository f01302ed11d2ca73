"""Reads, maps and writes safetensors files so that a model is never in memory twice."""

import itertools
import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ane_train.formats.io.files import check_finite, read_head
from ane_train.model import file_copies, mapped, quantized
from ane_train.model.config import Shapes
from ane_train.support.errors import Error
from ane_train.support.interrupts import held_for_imports
from ane_train.support.long_phases import Phase

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
STORED_TYPES = DTYPES | {"U32": "uint32"}  # with the codes of quantised weights
_BY_NUMPY_NAME = {name: stored_type for stored_type, name in STORED_TYPES.items()}
FOR_PYTORCH = {"format": "pt"}  # the metadata that transformers looks for

# Mapping saves little on a smaller tensor, and a copy does not depend on its file.
_LEAST_MAPPED_BYTES = 1 << 20
# But in a file of this size, the small matrices add up: scales, biases and the weights of experts.
_LARGE_FILE_BYTES = 1 << 28

# Older versions of transformers saved these integers, 0, 1, 2 and so on, with an encoder's weights.
_INDEX_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")

# Each tensor's type, as a key of STORED_TYPES, and its shape.
Layout = Mapping[str, tuple[str, tuple[int, ...]]]


def numpy_type(stored_type: str) -> np.dtype:
    _register(stored_type)
    return np.dtype(STORED_TYPES[stored_type])


def stored_type_of(array: np.ndarray) -> str:
    """Gives the key in STORED_TYPES of an array's type."""
    return _BY_NUMPY_NAME[str(array.dtype)]


def read_shapes(path: Path) -> Shapes:
    """Gives the shape of each tensor, all of which must hold floats. They are safe to allocate."""
    shapes = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118  (not a dict)
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in DTYPES:
                raise Error(f"tensor {name} is {tensor.get_dtype()}; only {', '.join(DTYPES)} are read")
            shapes[name] = tuple(tensor.get_shape())
    return shapes


def read_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_tensor(path: Path, name: str) -> np.ndarray:
    """Gives a copy of one tensor. Opening the file anew for each keeps its pages from piling up in memory."""
    with _opened(path) as file:
        _register(file.get_slice(name).get_dtype())
        return check_finite(name, file.get_tensor(name))


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Gives every tensor, writable and in its stored type. The large ones are not read yet."""
    names = read_names(path)  # The library checks the header, but gives only copies of the tensors.
    file = mapped.MappedFile.open(path)
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:start])
    tensors = {}
    for name in names:
        entry = header[name]
        if name.endswith(_INDEX_BUFFERS):
            continue
        if entry["dtype"] not in STORED_TYPES:
            raise Error(
                f"tensor {name} is {entry['dtype']}; only {', '.join(DTYPES)} and MLX's codes are read"
            )
        try:
            tensor = file.array(start + entry["data_offsets"][0], numpy_type(entry["dtype"]), entry["shape"])
        except ValueError as error:
            raise Error(f"tensor {name} cannot be read ({error})") from error
        # MLX does not align its tensors. `expand` reads them anywhere, but BLAS takes fp32 weights directly.
        unusable = tensor.dtype == np.float32 and not tensor.flags.aligned
        is_small = tensor.nbytes < _LEAST_MAPPED_BYTES and (tensor.ndim < 2 or len(file) < _LARGE_FILE_BYTES)
        tensors[name] = tensor.copy() if unusable or is_small else tensor
    file.check_unchanged()
    return tensors


def require_finite(name: str, tensor: np.ndarray) -> None:
    """Reads a mapped tensor through, and leaves none of its pages in memory."""
    if tensor.dtype == np.uint32 or not tensor.ndim or not tensor.size:
        return
    matrix = tensor.reshape(-1, tensor.shape[-1])
    for rows in mapped.row_blocks(matrix.shape):
        block = file_copies.read(matrix[rows])
        if quantized.expand(block, np.empty(block.shape, np.float32)) == math.inf:
            check_finite(name, tensor)  # which names the place


def layout_of(tensors: Mapping[str, np.ndarray]) -> Layout:
    return {name: (stored_type_of(tensor), tensor.shape) for name, tensor in tensors.items()}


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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Gives the library's reader, which has checked the header against the file's length."""
    read_head(path)
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        raise Error(f"is cut short, damaged or not a safetensors file ({error})") from error


def _header(layout: Layout, metadata: dict[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in layout.items():
        start, end = end, end + numpy_type(dtype).itemsize * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
