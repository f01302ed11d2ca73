"""Weights as they are stored, in floats or in MLX's affine codes, and the ways between the two."""

import math
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ane_train.model import mapped
from ane_train.model.stacked import StackedWeight, as_stacked, gather_stacks, stack_of_part
from ane_train.support import native
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase, stop_if_asked

BITS = (2, 3, 4, 5, 6, 8)
BITS_OF = {"int4": 4, "int8": 8}
"""The bits for each value of `--quantize`."""
GROUP_SIZE = 64
FLOAT_TYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix whose values are scale * code + bias, with one scale and bias for each group of a row.

    `codes` is uint32 [rows, columns * bits / 32], filled from the lowest bit. `scales` and `biases` are
    floats [rows, groups]. Indexing picks rows and keeps them quantised; `np.asarray` gives fp32 values.
    """

    codes: np.ndarray
    scales: np.ndarray
    biases: np.ndarray
    bits: int

    def __post_init__(self) -> None:
        codes, scales, biases = self.codes, self.scales, self.biases
        if self.bits not in BITS:
            raise Error(f"codes of {self.bits} bits are not read; those of {', '.join(map(str, BITS))} are")
        if codes.dtype != np.uint32 or not _is_float(scales) or not _is_float(biases):
            raise Error(
                f"the codes must be uint32, and the scales and biases floats, not {codes.dtype}, "
                f"{scales.dtype} and {biases.dtype}"
            )
        if not (
            codes.ndim == scales.ndim == 2
            and scales.shape == biases.shape
            and len(scales) == len(codes)
            and codes.shape[1] * scales.shape[1] > 0
            and codes.shape[1] * 32 % (self.bits * scales.shape[1] * 8) == 0
        ):
            raise Error(
                f"{self.bits}-bit codes {list(codes.shape)}, scales {list(scales.shape)} and biases "
                f"{list(biases.shape)} do not make rows of groups of a multiple of 8 values"
            )

    def __repr__(self) -> str:
        return f"<QuantizedWeight {list(self.shape)}: {self.bits} bits in groups of {self.group_size}>"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 32 // self.bits

    @property
    def ndim(self) -> int:
        return 2

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.biases.nbytes

    @property
    def dtype(self) -> np.dtype:
        """The type of the codes, as in the file, so that no one takes this for an array of floats."""
        return self.codes.dtype

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def T(self) -> np.ndarray:
        return np.asarray(self).T

    def reshape(self, *shape: Any) -> np.ndarray:
        return np.asarray(self).reshape(*shape)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> np.ndarray:
        return np.asarray(self, dtype)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "QuantizedWeight":
        if not isinstance(rows, slice) and (isinstance(rows, tuple) or np.ndim(rows) != 1):
            raise Error(
                "a quantised weight takes a slice or a list of rows; for more, use np.asarray(weight)"
            )
        mapped.check_unchanged(self.codes)
        return QuantizedWeight(self.codes[rows], self.scales[rows], self.biases[rows], self.bits)

    def __setitem__(self, index: object, values: object) -> NoReturn:
        raise Error("a quantised weight cannot be edited; put np.asarray(weight) in its place first")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a quantised weight has no array of values to view")
        values = np.empty(self.shape, np.float16 if dtype == np.float16 else np.float32)
        expand(self, values)
        return np.asarray(values, dtype)


Matrix = np.ndarray | QuantizedWeight
Weight = Matrix | StackedWeight


def first_part(weight: Weight) -> Matrix:
    """Gives the weight, or of a stack the first matrix, which tells how the stack is stored."""
    return weight.bands[0][0] if isinstance(weight, StackedWeight) else weight


def is_quantized(weight: Weight) -> bool:
    return isinstance(first_part(weight), QuantizedWeight)


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """Gives one matrix with the rows of all these, which are stored alike. Only several are copied."""
    first, *others = matrices
    if not others:
        return first
    arrays = [np.concatenate(each) for each in zip(*map(arrays_of, matrices), strict=True)]
    return (
        QuantizedWeight(arrays[0], arrays[1], arrays[2], first.bits)
        if isinstance(first, QuantizedWeight)
        else arrays[0]
    )


def expand(weight: Weight, out: np.ndarray) -> float:
    """Writes a stored matrix to `out`, fp16 or fp32 with any row stride, and returns the peak of `out`.

    It uses all cores and releases the GIL. The peak is inf if a value is not finite or does not fit.
    """
    assert not isinstance(weight, StackedWeight)
    for array in arrays_of(weight):
        mapped.check_unchanged(array)
    if isinstance(weight, QuantizedWeight):
        return native.expand(weight.codes, out, weight.scales, weight.biases, weight.bits)
    return native.expand(_readable(weight), out)


def release(weight: Weight) -> None:
    """Gives back the memory of a weight, or of some rows of one, that is mapped from a file."""
    for array in arrays_of(weight):
        mapped.release_pages(array)


def sample_rows(table: Weight, most: int = 1024) -> np.ndarray:
    """Gives evenly spaced rows in fp32, which tell what is usual in a table without reading all of it."""
    rows = np.array(table[:: len(table) // most + 1], np.float32)
    release(table)
    return rows


def quantize(weight: np.ndarray, bits: int, group_size: int = GROUP_SIZE) -> QuantizedWeight:
    """Rounds a matrix to 4 or 8 bits, as `mlx.core.quantize` does. A mapped one is released as it is read."""
    rows, columns = weight.shape
    if bits not in (4, 8):
        raise Error(f"weights are quantised to 4 or 8 bits, not {bits}")
    if group_size < 8 or group_size % 8 or columns % group_size:
        raise Error(
            f"rows of {columns} cannot be cut into groups of {group_size}, which must be a multiple of 8"
        )
    mapped.check_unchanged(weight)
    codes = np.empty((rows, columns * bits // 32), np.uint32)
    groups = np.empty((2, rows, columns // group_size), weight.dtype if _is_float(weight) else np.float32)
    for block in mapped.row_blocks(weight.shape):
        scales, biases = exact = np.empty(groups[:, block].shape, np.float32)
        if native.quantize(_readable(weight[block]), bits, codes[block], scales, biases) == math.inf:
            raise Error("a weight that is not finite cannot be quantised")
        groups[:, block] = exact
        release(weight[block])
    return QuantizedWeight(codes, groups[0], groups[1], bits)


def is_quantizable(shape: tuple[int, ...], group_size: int = GROUP_SIZE) -> bool:
    """Applies mlx-lm's rule: any matrix, or stack of them, whose rows are whole groups, even an embedding."""
    return len(shape) >= 2 and shape[-1] % group_size == 0


def quantize_parameter(name: str, weight: Weight, bits: int) -> Weight:
    """Quantises a parameter. One that is quantised already, or cannot be, stays as it is."""
    if is_quantized(weight) or not is_quantizable(weight.shape):
        return weight
    try:
        if weight.ndim == 2:
            return quantize(np.asarray(weight), bits)
        bands = (
            tuple(quantize(np.asarray(each), bits) for each in band) for band in as_stacked(weight).bands
        )
        return StackedWeight(len(weight), tuple(bands))
    except Error as error:
        raise Error(f"{name}: {error}") from None


def quantize_parameters(
    parameters: MutableMapping[str, Weight], bits: int, but_for: Collection[str] = ()
) -> None:
    """Quantises a model's weights one by one, in place."""
    for name, weight in Phase("Quantising", len(parameters)).over(parameters.items()):
        stop_if_asked()
        if name not in but_for:
            parameters[name] = quantize_parameter(name, weight, bits)


def stored_tensors(parameters: Mapping[str, Weight]) -> dict[str, np.ndarray]:
    """Gives the arrays behind the weights, under MLX's names, to hash or to save.

    Floats are passed through.
    """
    tensors: dict[str, np.ndarray] = {}
    for name, weight in parameters.items():
        for part, matrix in (
            weight.named_parts(name) if isinstance(weight, StackedWeight) else [(name, weight)]
        ):
            tensors.update(zip((part, *group_names(part)), arrays_of(matrix), strict=False))
    return tensors


def from_stored_tensors(
    tensors: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Weight]:
    """Undoes `stored_tensors`. The `shapes` of the weights settle their bits and group sizes."""
    weights: dict[str, Weight] = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype != np.uint32 or not (
            shape := shapes.get(name) or shapes.get(stack_of_part(name) or "")
        ):
            continue
        if missing := [part for part in group_names(name) if part not in tensors]:
            raise Error(f"tensor {name} holds quantised codes, but {missing[0]} is missing")
        if len(shape) < 2 or codes.ndim != 2 or codes.shape[1] * 32 % shape[-1]:
            raise Error(f"tensor {name}: codes {list(codes.shape)} do not pack a weight of {list(shape)}")
        scales, biases = (np.asarray(weights.pop(part)) for part in group_names(name))
        try:
            weights[name] = QuantizedWeight(codes, scales, biases, codes.shape[1] * 32 // shape[-1])
        except Error as error:
            raise Error(f"tensor {name}, a weight of {list(shape)}: {error}") from None
    gather_stacks(weights, shapes)
    return weights


def group_names(name: str) -> tuple[str, str]:
    """Gives the names under which MLX stores a weight's scales and biases."""
    module = name.removesuffix(".weight")
    return f"{module}.scales", f"{module}.biases"


def arrays_of(weight: Weight) -> tuple[np.ndarray, ...]:
    """Gives the arrays that a weight is stored in."""
    if isinstance(weight, StackedWeight):
        return tuple(array for matrix in weight.parts for array in arrays_of(matrix))
    return (weight.codes, weight.scales, weight.biases) if isinstance(weight, QuantizedWeight) else (weight,)


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.type.__name__ in FLOAT_TYPES and array.dtype.isnative


def _readable(weight: np.ndarray) -> np.ndarray:
    """Gives an array that native code can read, since a program may supply float64 or a transposed view."""
    if _is_float(weight) and weight.strides[-1] == weight.itemsize:
        return weight
    return np.ascontiguousarray(weight, np.float32)
