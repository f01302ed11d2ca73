"""A model's weights in MLX's memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ane_train.gpu.matrices import Dense, Matrix, Quantized
from ane_train.kernels import Spec
from ane_train.kernels.builder import quantize_rows
from ane_train.model import Model, file_copies, mapped
from ane_train.model.adapter import rows_name
from ane_train.model.quantized import (
    BITS_OF,
    FLOAT_TYPES,
    QuantizedWeight,
    Weight,
    arrays_of,
    first_part,
    joined,
    release,
)
from ane_train.model.quantized import Matrix as StoredMatrix
from ane_train.model.stacked import StackedWeight, as_stacked
from ane_train.runtime.stem import read_rows
from ane_train.runtime.token_rows import TokenRows
from ane_train.support.long_phases import Phase, stop_if_asked

GROUP_SIZES = (32, 64, 128)
"""Those that MLX has kernels for. A weight with another is expanded."""


class GpuWeights:
    """Holds the projections and the output layer, and follows the model's revisions.

    MLX cannot compute from memory that it does not own. So that there is one copy, the model's frozen weights
    become views of MLX's, and a device with which it `is_shared` streams from those.
    `for_generation` holds each in the form that is quickest for a few tokens. Unless it `holds` them, each is
    copied when it is needed, which suits a single pass.
    """

    def __init__(
        self,
        model: Model,
        quantize: str = "none",
        *,
        is_shared: bool = False,
        for_generation: bool = False,
        holds: bool = True,
    ) -> None:
        self._is_shared, self._holds = is_shared, holds
        self.model, self.network = model, model.config.network
        self._bits, self._for_generation = BITS_OF.get(quantize), for_generation
        self._matrices: dict[str, Matrix] = {}
        self._stacks: dict[str, list[Matrix]] = {}
        self._arrays: dict[str, mx.array] = {}
        self._adapter: Mapping[str, np.ndarray] = {}
        self._adapter_arrays: dict[str, mx.array] = {}
        self._revision: int | None = None
        self._base_revision: int | None = None

    def prepare(self) -> None:
        """Brings its copies up to the model's revision."""
        model, network = self.model, self.network
        if self._holds and self._base_revision != model.base_revision:
            self.clear()
            names = [
                network.parameter_name(layer, f"{linear.module}.weight")
                for layer in range(len(network.layers))
                for linear in network.linears(layer)
            ]
            names += [] if model.config.pooling else network.head.matrices
            names += network.stacks
            for name in Phase("Loading onto the GPU", len(names)).over(names):
                stop_if_asked()
                (self.stack if name in network.stacks else self.matrix)(name)
            self._base_revision = model.base_revision
            mx.clear_cache()
        if self._revision != model.revision:
            self._use_adapter(model.adapter.parameters if model.adapter else {})
            self._revision = model.revision

    def clear(self) -> None:
        self._matrices, self._stacks, self._arrays, self._base_revision = {}, {}, {}, None

    @contextmanager
    def with_adapter(self, tensors: Mapping[str, np.ndarray] | None) -> Iterator[None]:
        """Computes with another adapter's tensors for a while, or with none the base."""
        self.prepare()
        own, tables = self._adapter, self.model.adapter.token_ids if self.model.adapter else ()
        self._use_adapter(tensors or {rows_name(table): self.model.base_rows(table) for table in tables})
        try:
            yield
        finally:
            self._use_adapter(own)

    def matrix(self, name: str) -> Matrix:
        if name not in self._matrices:
            if not self._holds:
                self.clear()
            self._matrices[name] = self._load(name)
        return self._matrices[name]

    def stack(self, name: str) -> list[Matrix]:
        """Gives the bands of a stack of experts, each with the rows of all experts."""
        if name not in self._stacks:
            if not self._holds:
                self.clear()
            self._stacks[name] = self._load_stack(name)
        return self._stacks[name]

    def array(self, name: str) -> mx.array:
        """Gives a tensor of the adapter, a vector or a weight that trains, in fp32."""
        if name in self._adapter_arrays:
            return self._adapter_arrays[name]
        if name not in self._arrays:
            held = self._matrices.get(name)
            if isinstance(held, Dense) and held.values.dtype == mx.float32:
                return held.values
            self._arrays[name] = mx.array(np.asarray(self.stored(name), np.float32))
        return self._arrays[name]

    def in_adapter(self, name: str) -> bool:
        return name in self._adapter_arrays

    def stored(self, name: str) -> Weight:
        return self.model.frozen_weights(self._bits)[name]

    def token_rows(self, table: str) -> TokenRows | None:
        """Gives the rows that replace some of a table's, if the adapter has any."""
        adapter = self.model.adapter
        if not adapter or not (ids := adapter.token_ids.get(table)):
            return None
        return TokenRows(table, np.array(ids), np.asarray(self._adapter[rows_name(table)], np.float32))

    def look_up(self, table: str, tokens: np.ndarray) -> mx.array:
        """Gives a row for each of `tokens`. The host reads them, so that the GPU need not hold the table."""
        stored, flat = self.stored(table), tokens.ravel()
        ids, places = np.unique(np.minimum(flat, len(stored) - 1), return_inverse=True)
        rows = read_rows(stored, ids)[places]
        if trained := self.token_rows(table):
            trained.embed(flat, rows.T)
        return mx.array(rows.reshape(*tokens.shape, -1))

    def _use_adapter(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._adapter = tensors
        self._adapter_arrays = {
            name: mx.array(np.asarray(each, np.float32)) for name, each in tensors.items()
        }

    def _load(self, name: str) -> Matrix:
        weight = self._to_copy(name)
        matrix, viewed = self._copied(name, weight, self._is_mapped(weight))
        if viewed is not None:
            self.model.move_frozen_weight(name, viewed, self._bits)
        release(weight)
        return matrix

    def _load_stack(self, name: str) -> list[Matrix]:
        weight = self._to_copy(name)
        if isinstance(weight, np.ndarray) and weight.dtype == np.float32:
            mx.eval(values := self.array(name).flatten(0, 1))  # Another thread may be the one to use it.
            return [Dense(values)]
        copies = [
            self._copied(name, joined(band), self._is_mapped(weight)) for band in as_stacked(weight).bands
        ]
        if views := tuple((viewed,) for _, viewed in copies if viewed is not None):
            self.model.move_frozen_weight(name, StackedWeight(len(weight), views), self._bits)
        release(weight)
        return [matrix for matrix, _ in copies]

    def _to_copy(self, name: str) -> Weight:
        """Gives a stored weight. A single pass reads it, since mapped pages would pile up on macOS."""
        return self.stored(name) if self._holds else file_copies.read(self.stored(name))

    def _is_mapped(self, weight: Weight) -> bool:
        return mapped.is_mapped(arrays_of(first_part(weight))[0])

    def _copied(self, name: str, weight: Weight, is_mapped: bool) -> tuple[Matrix, StoredMatrix | None]:
        """Gives MLX's copy of a matrix, and a view of that if the model is to take it for its own."""
        is_transposed = name in self.network.transposed
        if isinstance(weight, QuantizedWeight) and weight.group_size in GROUP_SIZES:
            codes, viewed_codes = _moved(weight.codes)
            # Activations are fp32, and MLX would widen the scales for every token.
            dtype = mx.float32 if self._for_generation else None
            scales, viewed_scales = _moved(weight.scales, dtype)
            biases, viewed_biases = _moved(weight.biases, dtype)
            matrix = Quantized(codes, scales, biases, weight.group_size, weight.bits, is_transposed)
            # A mapped weight that nothing reads takes no memory.
            if self._holds and (self._is_shared or not is_mapped):
                return matrix, replace(weight, codes=viewed_codes, scales=viewed_scales, biases=viewed_biases)
            return matrix, None
        if not isinstance(weight, np.ndarray) or weight.dtype.type.__name__ not in FLOAT_TYPES:
            return Dense(mx.array(np.asarray(weight, np.float32)), is_transposed), None
        values, view = _moved(weight, self._dtype_of(name) if weight.itemsize == 2 else None)
        # An array that is not mapped may be one that the caller edits.
        return Dense(values, is_transposed), view if self._holds and self._is_shared and is_mapped else None

    def _dtype_of(self, name: str) -> mx.Dtype | None:
        """Gives the type in which to hold a 16-bit matrix, or None for its own."""
        if not self._for_generation:
            return None
        # Products come out in the weight's type, and those in bf16 are coarse enough to change the text.
        return mx.float32 if name in self.network.never_quantized else mx.float16


class _BakedInt8(GpuWeights):
    """Rounds the projections as baked programs have them."""

    def stored(self, name: str) -> Weight:
        weight, network = super().stored(name), self.network
        if (
            weight.ndim != 2
            or name in network.never_quantized
            or not name.startswith(f"{network.layer_prefix}.")
        ):
            return weight
        axes = (1, 0) if name in network.transposed else (0, 1)
        codes, scales = quantize_rows(np.asarray(weight, np.float32).transpose(axes))
        return np.ascontiguousarray((codes * scales[:, None]).transpose(axes), np.float32)


def weights_like(model: Model, spec: Spec, holds: bool = True) -> GpuWeights:
    """Gives the weights that a device has under this spec, however those are rounded."""
    if spec.quantize != "none" and not spec.streams:
        return _BakedInt8(model, holds=holds)
    return GpuWeights(model, spec.quantize, is_shared=spec.streams, holds=holds)


def _moved(array: np.ndarray, dtype: mx.Dtype | None = None) -> tuple[mx.array, np.ndarray]:
    """Copies an array to MLX. Gives that, and a view of it if it has the same type, or else the array."""
    mapped.check_unchanged(array)
    copy = mx.array(np.ascontiguousarray(array))
    if dtype is not None and dtype != copy.dtype:
        mx.eval(copy := copy.astype(dtype))
        return copy, array
    return copy, np.asarray(copy.view(mx.uint8)).view(array.dtype)
