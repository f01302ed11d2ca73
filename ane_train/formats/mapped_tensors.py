"""A model's safetensors file as arrays that stay in the file."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ane_train.errors import Error
from ane_train.formats.files import check_finite, read_head
from ane_train.formats.tensor_file import DTYPES, STORED_TYPES, numpy_type
from ane_train.model import mapped, quantized

# Mapping saves little on a smaller tensor, and a copy does not depend on its file.
_LEAST_MAPPED_BYTES = 1 << 20


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Every tensor, writable and in its stored type. The large ones are not read yet."""
    read_head(path)
    try:
        # The library checks the header against the file's length, but gives only copies of the tensors.
        with safe_open(path, "np") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise Error(f"is cut short, damaged or not a safetensors file ({error})") from error
    file = mapped.MappedFile.open(path)
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:start])
    tensors = {}
    for name in names:
        entry = header[name]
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
        tensors[name] = tensor.copy() if unusable or tensor.nbytes < _LEAST_MAPPED_BYTES else tensor
    return tensors


def require_finite(name: str, tensor: np.ndarray) -> None:
    """Reads a tensor of floats through, and leaves none of its pages in memory."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    for rows in mapped.row_blocks(matrix.shape):
        if quantized.expand(matrix[rows], np.empty(matrix[rows].shape, np.float32)) == math.inf:
            check_finite(name, tensor)  # which names the place
        quantized.release(matrix[rows])
