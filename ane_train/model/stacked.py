"""A weight with a matrix for each expert, whose parts stay wherever a checkpoint has them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ane_train.support.errors import Error

Part = Any
"""A matrix as it is stored: an array, or a `QuantizedWeight`, whose module needs this one."""

_PART = re.compile(r"(.+)\.band(\d)\.(\d+)\.weight")


@dataclass(frozen=True, eq=False, repr=False)
class StackedWeight:
    """[experts, rows, columns], in floats or quantised. Indexing picks experts; `np.asarray` gives fp32.

    Each expert's rows are those of the `bands`, in order. A band is one matrix that holds its rows for all
    experts, or else a matrix for each expert.
    """

    count: int
    bands: tuple[tuple[Part, ...], ...]

    def __repr__(self) -> str:
        return f"<StackedWeight {list(self.shape)}>"

    @property
    def parts(self) -> list[Part]:
        return [matrix for band in self.bands for matrix in band]

    @property
    def shape(self) -> tuple[int, int, int]:
        rows = sum(len(band[0]) * len(band) for band in self.bands) // self.count
        return self.count, rows, self.bands[0][0].shape[1]

    @property
    def ndim(self) -> int:
        return 3

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.parts)

    @property
    def dtype(self) -> np.dtype:
        return self.bands[0][0].dtype

    def reshape(self, *shape: Any) -> np.ndarray:
        return np.asarray(self).reshape(*shape)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> np.ndarray:
        return np.asarray(self, dtype)

    def copy(self) -> np.ndarray:
        """Gives one array that can be edited."""
        return np.asarray(self, np.float32 if self.dtype == np.uint32 else self.dtype)

    def named_parts(self, name: str) -> Iterator[tuple[str, Part]]:
        for number, band in enumerate(self.bands):
            yield from ((part_name(name, number, index), matrix) for index, matrix in enumerate(band))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, experts: Any) -> StackedWeight | np.ndarray:
        if isinstance(experts, int | np.integer):
            expert = range(self.count)[experts]
            values = np.asarray(self[expert : expert + 1])[0]
            values.flags.writeable = False  # An edit of this copy would be lost.
            return np.asarray(values)
        if not isinstance(experts, slice) or experts.step or not (chosen := range(self.count)[experts]):
            raise Error("a stack of experts takes a number or a slice; for more, use np.asarray(weight)")

        def cut(band: tuple[Part, ...]) -> tuple[Part, ...]:
            if len(band) > 1:
                return band[experts]
            rows = len(band[0]) // self.count
            return (band[0][chosen.start * rows : chosen.stop * rows],)

        return StackedWeight(len(chosen), tuple(map(cut, self.bands)))

    def __setitem__(self, index: object, values: object) -> NoReturn:
        raise Error("a stack of experts cannot be edited in parts; put np.asarray(weight) in its place first")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a stack of experts has no array of values to view")
        values, first = np.empty(self.shape, np.float32), 0
        for band in self.bands:
            together = self.count // len(band)
            rows = len(band[0]) // together
            for index, matrix in enumerate(band):
                own = values[index * together : (index + 1) * together, first : first + rows]
                own[...] = np.asarray(matrix).reshape(own.shape)
            first += rows
        return np.asarray(values, dtype)


def as_stacked(weight: StackedWeight | Part) -> StackedWeight:
    """Gives a weight of three axes as a stack, with no copy if it is contiguous."""
    if isinstance(weight, StackedWeight):
        return weight
    return StackedWeight(len(weight), ((weight.reshape(-1, weight.shape[-1]),),))


def matrices_of(weight: StackedWeight | Part, expert: int, pieces: int) -> list[Part]:
    """Gives one expert's rows as they are stored, cut into so many equal pieces."""
    bands = as_stacked(weight[expert : expert + 1]).parts
    rows = weight.shape[1] // pieces
    return [band[first : first + rows] for band in bands for first in range(0, len(band), rows)]


def part_name(stack: str, band: int, index: int) -> str:
    """Names a part as if it were a weight of its own, for files and for `gather_stacks`."""
    return f"{stack}.band{band}.{index}.weight"


def stack_of_part(name: str) -> str | None:
    return found[1] if (found := _PART.fullmatch(name)) else None


def gather_stacks(weights: MutableMapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Replaces the weights that are named as parts by the stacks with these `shapes`, in place."""
    found: dict[str, dict[int, dict[int, Part]]] = {}
    for match in filter(None, map(_PART.fullmatch, list(weights))):
        if len(shapes.get(match[1], ())) == 3:
            bands = found.setdefault(match[1], {})
            bands.setdefault(int(match[2]), {})[int(match[3])] = weights.pop(match[0])
    for name, bands in found.items():
        count, rows, columns = shapes[name]
        wanted = [(rows * count // len(bands) // len(band), columns) for band in bands.values()]
        for (number, band), shape in zip(bands.items(), wanted, strict=True):
            is_whole = number < len(bands) and sorted(band) in ([0], list(range(count)))
            if name in weights or not is_whole or any(each.shape != shape for each in band.values()):
                raise Error(f"the tensors of {name} do not make {count} experts of {[rows, columns]}")
        in_order = (bands[number] for number in sorted(bands))
        weights[name] = StackedWeight(count, tuple(tuple(band[i] for i in sorted(band)) for band in in_order))
