"""What a stage sees while it adds its ops to a graph: named values, and weights wherever they live."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ane_train.kernels.ports import Operand, Ports, Role
from ane_train.kernels.recipe import PROJECTIONS, Projection, Recipe, aligned
from ane_train.mil import Graph, Value

LayerWeights = Callable[[str], np.ndarray]
"""Gives a parameter of one layer by its name below the layer, such as `mlp.up_proj.weight`."""

ADAPTER_BOOST = 16.0
"""A young adapter's B is tiny, and M1 and M3 would drop its products if its input were not raised."""


class Scope:
    """Without `ports` it only traces: `needed` then lists the operands that the stages asked for."""

    def __init__(
        self, recipe: Recipe, graph: Graph, ports: Ports | None = None, baked: LayerWeights | None = None
    ) -> None:
        self.recipe = recipe
        self.graph = graph
        self.needed: dict[str, Operand] = {}
        self.produced: dict[str, Value] = {}
        self._ports = ports
        self._inputs = ports.declare(graph) if ports else {}
        self._baked = baked
        self._fetched: dict[str, tuple[Value, bool]] = {}

    def __getitem__(self, name: str) -> Value:
        return self.take(name, (1, self.recipe.channels(name), 1, self.recipe.tokens))

    def __setitem__(self, name: str, value: Value) -> None:
        self.produced[name] = value

    def take(self, name: str, shape: tuple[int, ...], role: Role = Role.ACTIVATION) -> Value:
        """A value from an earlier stage of this kernel, or else from an input."""
        if name in self.produced:
            return self.produced[name]
        return self.graph.reshape(self._fetch(Operand(name, role, shape))[0], shape)

    def level(self, name: str) -> Value:
        """One number, repeated for each token: a row is the broadcast that hardware is known to take."""
        return self._fetch(Operand(name, Role.LEVEL, (1, 1, 1, self.recipe.tokens)))[0]

    def vector(self, name: str, size: int) -> Value:
        """A bias or a norm's gain, as [1, size, 1, 1]."""
        if self._baked:
            return self.graph.constant(_padded(self._baked(name).reshape(-1, 1), size, 1)[None, :, None])
        return self._fetch(Operand(name, Role.PARAMETER, (1, size, 1, 1)))[0]

    def linear(self, name: str, x: Value, boost: float = ADAPTER_BOOST) -> Value:
        projection, graph, recipe = PROJECTIONS[name], self.graph, self.recipe
        y = self._base(projection, x, backward=False)
        if recipe.config.qkv_bias and projection.source == "attn_in":
            y = graph.add(y, self.vector(f"{projection.path}.bias", y.shape[1]))
        if name in recipe.lora_targets:
            down, up = self._adapter(projection)
            narrow = self.multiply(down, x)
            narrow = narrow if boost == 1 else graph.mul(narrow, boost)
            y = graph.add(y, graph.mul(self.multiply(up, narrow), recipe.lora_scale / boost))
        return y

    def linear_backward(self, name: str, dy: Value) -> Value:
        projection, graph, recipe = PROJECTIONS[name], self.graph, self.recipe
        dx = self._base(projection, dy, backward=True)
        if name in recipe.lora_targets:
            down, up = self._adapter(projection)
            narrow = graph.mul(self.multiply(up, dy, transpose=True), recipe.lora_scale)
            dx = graph.add(dx, self.multiply(down, narrow, transpose=True))
        return dx

    def multiply(self, weight: Operand, x: Value, transpose: bool = False) -> Value:
        """A runtime weight, or its transpose, times channel-first activations."""
        graph, tokens = self.graph, x.shape[3]
        matrix, stored_transposed = self._fetch(weight)
        matrix = graph.reshape(matrix, (1, 1, matrix.shape[1], matrix.shape[3]))
        columns = graph.reshape(x, (1, 1, x.shape[1], tokens))
        product = graph.matmul(matrix, columns, transpose_x=transpose != stored_transposed)
        return graph.reshape(product, (1, product.shape[2], 1, tokens))

    def _base(self, projection: Projection, x: Value, backward: bool) -> Value:
        name = f"{projection.path}.weight"
        rows, columns = self.recipe.channels(projection.result), self.recipe.channels(projection.source)
        if not self._baked:
            return self.multiply(Operand(name, Role.PARAMETER, (1, rows, 1, columns)), x, backward)
        weight = _padded(self._baked(name), rows, columns)
        if self.recipe.quantize == "int8":
            return self._int8_conv(weight, x, backward)
        return self.graph.conv(x, self.graph.constant((weight.T if backward else weight)[:, :, None, None]))

    def _int8_conv(self, weight: np.ndarray, x: Value, backward: bool) -> Value:
        graph = self.graph
        codes, scales = quantize_rows(weight)
        if not backward:
            return graph.conv(x, graph.quantized_constant(codes[:, :, None, None], scales))
        # A scale can only follow axis 0, so the transpose keeps the same codes and scales its input instead.
        x = graph.mul(x, graph.constant((scales * 128).reshape(1, -1, 1, 1)))
        even = np.full(codes.shape[1], 1 / 128, np.float16)
        return graph.conv(x, graph.quantized_constant(np.ascontiguousarray(codes.T)[:, :, None, None], even))

    def _adapter(self, projection: Projection) -> tuple[Operand, Operand]:
        rank = aligned(self.recipe.lora_rank)
        rows, columns = self.recipe.channels(projection.result), self.recipe.channels(projection.source)
        return (
            Operand(f"{projection.path}.lora_A.weight", Role.PARAMETER, (1, rank, 1, columns)),
            Operand(f"{projection.path}.lora_B.weight", Role.PARAMETER, (1, rows, 1, rank)),
        )

    def _fetch(self, operand: Operand) -> tuple[Value, bool]:
        """The operand as it is stored, and whether that is its transpose."""
        if operand.name not in self._fetched:
            self.needed[operand.name] = operand
            self._fetched[operand.name] = self._cut(operand)
        return self._fetched[operand.name]

    def _cut(self, operand: Operand) -> tuple[Value, bool]:
        if self._ports is None:
            return self.graph.input(f"i{len(self.needed):02d}", operand.shape), False
        slot = self._ports.slots[operand.name]
        port = self._inputs[slot.port]
        size = (1, slot.rows // port.shape[2], port.shape[2], slot.columns)
        return self.graph.slice_by_size(port, (0, slot.row, 0, slot.column), size), slot.transposed


def quantize_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 codes, and an fp16 scale for each row."""
    smallest = np.finfo(np.float16).smallest_subnormal
    scales = np.maximum((np.abs(weight).max(axis=1) / 127).astype(np.float16), smallest)
    codes = np.rint(weight / scales[:, None].astype(np.float32))
    return codes.clip(-127, 127).astype(np.int8), scales


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    matrix = matrix.astype(np.float32, copy=False)
    if matrix.shape == (rows, columns):
        return matrix
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))
