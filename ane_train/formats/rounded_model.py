"""A model's merged weights as an export stores them, made a few rows at a time."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ane_train.formats import codes as coding
from ane_train.formats import rounding as floats
from ane_train.formats.codes import Codes
from ane_train.formats.hf import towers
from ane_train.formats.io import tensor_file
from ane_train.formats.rounding import FLOAT_TYPES, Q8_0
from ane_train.model import Model, mapped, quantized
from ane_train.model.config import Shapes
from ane_train.model.quantized import QuantizedWeight
from ane_train.model.stacked import StackedWeight, matrices_of, part_name
from ane_train.model.towers import Towers

Block = np.ndarray | QuantizedWeight
"""Some rows of a weight. A stack of matrices has the rows of one after those of another."""

_SAMPLE_VALUES = 1 << 18


@dataclass(frozen=True)
class Rounding:
    """Says how an export stores its weights."""

    dtype: str = "fp32"
    """The type of the floats, and of the codes' scales."""
    codes: Codes | None = None
    """The codes of each matrix whose rows are whole groups."""
    changed_bits: int | None = None
    """The bits that the matrices get instead if the fine-tune has changed them."""
    is_stochastic: bool = False
    """Whether it is so everywhere. On the grid of a quantised base it always is."""
    matrices_only: bool = False
    """Whether all else stays in fp32, as llama.cpp and llama2.c want."""
    uncoded: frozenset[str] = frozenset()
    """Further matrices that the format cannot hold as codes."""

    def __str__(self) -> str:
        if not self.codes:
            return self.dtype
        more = f", and {self.changed_bits} in the trained matrices" if self.changed_bits else ""
        return f"{self.codes.bits} bits{more}"

    @property
    def is_exact(self) -> bool:
        return self.dtype == "fp32" and not self.codes


class Piece(NamedTuple):
    """The tensors of a file that hold the weight `name`, or one of `bands` parts of each expert's rows."""

    name: str
    stored: Mapping[str, tuple[int, ...]]
    """In the order of the values. A weight in codes has only one."""
    band: int = 0
    bands: int = 1


@dataclass(frozen=True, eq=False)
class RoundedModel:
    """`base` is the model before its fine-tune, if that is known."""

    model: Model
    rounding: Rounding = Rounding()
    base: Model | None = None

    @cached_property
    def shapes(self) -> Shapes:
        """The shapes in the file. Formats with codes have every projection as [out, in]."""
        shapes = self.model.config.parameter_shapes()
        return shapes | {name: shapes[name][::-1] for name in self._turned}

    def is_matrix(self, name: str) -> bool:
        """Says whether a weight is a matrix or a stack of them, and so no norm, bias or convolution."""
        return len(self.shapes[name]) == 2 or name in self.model.config.network.stacks

    def codes_of(self, name: str) -> Codes | None:
        codes, bits = self.rounding.codes, self.rounding.changed_bits
        if not codes or not self.is_matrix(name) or self.shapes[name][-1] % codes.group_size:
            return None
        if name in self._uncoded:
            return None
        return replace(codes, bits=bits) if bits and self._is_changed(name) else codes

    def dtype_of(self, name: str) -> str:
        """Gives the type of a weight's floats, or of its scales."""
        is_small = name in self._added_tables or name in self.model.config.network.routing_weights
        if self.rounding.matrices_only and (is_small or not self.is_matrix(name)):
            return "fp32"
        return self.rounding.dtype

    def blocks(self, name: str, band: int = 0, bands: int = 1) -> Iterator[Block]:
        """Yields a weight's rows, and gives back the pages of the files that they come from.

        Of a stack, it can yield one of so many equal `bands` of each expert's rows.
        """
        for rows in mapped.row_blocks(self.shapes[name]):
            block = self._rounded(name, rows)
            if bands > 1:
                by_band = np.arange(len(block)).reshape(rows.stop - rows.start, bands, -1)
                block = block[by_band[:, band].ravel()]
            yield block

    def of_base(self) -> RoundedModel:
        """Gives the base, rounded alike."""
        assert self.base
        return replace(self, model=self.base)

    def write(
        self,
        path: Path,
        pieces: Sequence[Piece],
        metadata: dict[str, str] | None = None,
        rest: Towers | None = None,
    ) -> None:
        """Writes safetensors in MLX's layout with these pieces, and then the `rest` as it is."""
        layout: dict[str, tuple[str, tuple[int, ...]]] = {}
        for piece in pieces:
            codes, kind = self.codes_of(piece.name), FLOAT_TYPES[self.dtype_of(piece.name)]
            for stored, shape in piece.stored.items():
                if not codes:
                    layout[stored] = kind, shape
                    continue
                *rows, columns = shape
                layout[stored] = "U32", (*rows, columns * codes.bits // 32)
                groups = (*rows, columns // codes.group_size)
                layout |= dict.fromkeys(
                    quantized.group_names(stored), ("F32" if codes.is_symmetric else kind, groups)
                )
        layout |= tensor_file.layout_of(rest.tensors if rest else {})
        arrays = chain(self._arrays(pieces), towers.arrays_of(rest) if rest else ())
        tensor_file.write_tensors(path, layout, arrays, metadata)

    def as_model(self, path: Path) -> Model:
        """Gives the model that a reader of the export has. Its weights lie in a new file at `path`."""
        pieces = []
        for name, shape in self.shapes.items():
            is_stack = len(shape) == 3 and self.is_matrix(name)
            stored = {part_name(name, 0, 0): (shape[0] * shape[1], shape[2])} if is_stack else {name: shape}
            pieces.append(Piece(name, stored))
        self.write(path, pieces)
        weights = quantized.from_stored_tensors(tensor_file.map_tensors(path), self.shapes)
        weights |= {name: np.asarray(weights[name]).T.copy() for name in self._turned}
        return self.model.with_plain_weights(weights)

    def share_of_change(self) -> tuple[float, float] | None:
        """Projects the change that survives on the fine-tune's own. Gives the share and its standard error.

        The size of the rounding error would mislead. It may dwarf the change, which is still kept on average.
        """
        if not self.base:
            return None
        base, sums, products = self.of_base(), np.zeros(2), np.zeros((2, 2))
        for name in filter(self._is_changed, filter(self.is_matrix, self.shapes)):
            count, *row = self.shapes[name]
            rows = slice(0, min(count, max(1, _SAMPLE_VALUES // math.prod(row))))  # All are rounded alike.
            change = (self._values(name, rows) - base._values(name, rows)).reshape(-1, row[-1])
            after, before = (np.asarray(each._rounded(name, rows), np.float32) for each in (self, base))
            weighted = change.astype(np.float64) * (count / rows.stop)
            by_row = np.vecdot([(after - before).reshape(change.shape), change], weighted)
            sums += by_row.sum(axis=1)
            products += by_row @ by_row.T
        kept, whole = sums
        if not whole:
            return None
        missing = np.array([1, -kept / whole])  # A row's part of `kept`, less its due share of `whole`.
        return float(kept / whole), float(math.sqrt(max(0, missing @ products @ missing)) / whole)

    @cached_property
    def _turned(self) -> frozenset[str]:
        turns = self.rounding.codes or self.rounding.matrices_only
        return self.model.config.network.transposed if turns else frozenset()

    @cached_property
    def _added_tables(self) -> list[str]:
        """The tables of positions and of types, whose rows are added to the tokens'."""
        network = self.model.config.network
        return [table for table in network.stem.tables if table not in network.token_tables]

    @cached_property
    def _uncoded(self) -> set[str]:
        return {*self._added_tables, *self.model.config.network.never_quantized, *self.rounding.uncoded}

    def _is_changed(self, name: str) -> bool:
        """Says whether all of a matrix has trained. A few rows of a table do not count."""
        adapter = self.model.adapter
        if not adapter:
            return self.base is not None
        return adapter.adapts(self.model.config.network.stacks.get(name, name))

    def _values(self, name: str, rows: slice) -> np.ndarray:
        if name in self._turned:
            return np.ascontiguousarray(self.model.plain_weight(name).T[rows])
        return self.model.plain_weight(name, rows)

    def _rounded(self, name: str, rows: slice) -> Block:
        values, codes, dtype = self._values(name, rows), self.codes_of(name), self.dtype_of(name)
        floats.check_fits(name, values, Q8_0 if codes and codes.is_symmetric and dtype == "fp16" else dtype)
        if self.is_matrix(name):
            values = values.reshape(-1, values.shape[-1])
        grid = self._grid(name, rows, codes) if codes else None
        chance = None
        if grid is not None or (self.rounding.is_stochastic and (codes or dtype != "fp32")):
            # The same export gives the same bytes, and the base's errors are those of the tuned model.
            random = np.random.default_rng([zlib.crc32(name.encode()), rows.start])
            chance = random.random(values.shape, np.float32)
        block: Block
        if not codes:
            block = floats.rounded(values, dtype, chance)
        elif grid is not None and chance is not None:
            block = coding.rounded_on_grid(values, grid, codes, floats.float_type(dtype), chance)
        else:
            block = coding.rounded(values, codes, floats.float_type(dtype), chance)
        self._release(name, rows)
        return block

    def _grid(self, name: str, rows: slice, codes: Codes) -> QuantizedWeight | None:
        """Gives these rows of the base, if it is quantised and the codes can hold it exactly."""
        base = self.base or self.model
        if name in self._turned or name not in base.parameters or rows.start >= len(base.parameters[name]):
            return None
        frozen = base.frozen_weight(name, rows)
        grid = _as_one_matrix(frozen) if isinstance(frozen, StackedWeight) else frozen
        return grid if isinstance(grid, QuantizedWeight) and codes.can_hold(grid) else None

    def _release(self, name: str, rows: slice) -> None:
        for model in filter(None, (self.model, self.base)):
            if (stored := model.parameters.get(name)) is not None:
                mapped.check_all([stored])
                is_part = name not in self._turned and rows.start < len(stored)
                quantized.release(stored[rows] if is_part else stored)

    def _arrays(self, pieces: Sequence[Piece]) -> Iterator[np.ndarray]:
        for name, _, band, bands in pieces:
            scales, biases = [], []
            for block in self.blocks(name, band, bands):
                if isinstance(block, QuantizedWeight):
                    scales.append(block.scales)
                    biases.append(block.biases)
                yield block.codes if isinstance(block, QuantizedWeight) else block
            yield from scales + biases


def _as_one_matrix(stack: StackedWeight) -> QuantizedWeight | None:
    """Joins a stack's rows, if they are all in codes of one kind."""
    parts = [part for expert in range(len(stack)) for part in matrices_of(stack, expert, len(stack.bands))]
    coded = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(coded) < len(parts) or len({(part.bits, part.group_size) for part in coded}) > 1:
        return None
    codes, scales, biases = map(np.concatenate, zip(*map(quantized.arrays_of, coded), strict=True))
    return QuantizedWeight(codes, scales, biases, coded[0].bits)
