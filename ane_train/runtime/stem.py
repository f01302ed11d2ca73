"""The stem, on the host: it turns tokens into the first residual, and takes that one's gradient back."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ane_train.kernels import Positions
from ane_train.model import file_copies
from ane_train.model.adapter import rows_name
from ane_train.model.network import Network
from ane_train.model.quantized import Weight, release
from ane_train.runtime.norms import Gradients, host_norm
from ane_train.runtime.schedule import Cost
from ane_train.runtime.surfaces import StagedWeights, to_float32
from ane_train.support import native

ROWS_AT_ONCE = 16

NewArray = Callable[[tuple[int, ...]], np.ndarray]


class Stem:
    """Runs the network's stem for one lane of `tokens` columns. Its norm runs with the first branch."""

    def __init__(self, network: Network, weights: StagedWeights, tokens: int, new: NewArray) -> None:
        self._own, self._weights = network.stem, weights
        self._bytes = 4 * network.stem.width * tokens
        adds_rows = network.stem.positions or network.stem.types
        self._placed = new((network.stem.width, tokens)) if adds_rows else None
        self.layer_inputs = LayerInputs(network, weights, tokens, new) if network.stem.layer_inputs else None

    def learns(self, gradients: Gradients) -> bool:
        """Says whether any table of its own trains, whole or in some rows."""
        return any(table in gradients or rows_name(table) in gradients for table in self._own.tables)

    def cost(self, backward: bool = False) -> Cost:
        """Gives the cost of `forward`, or of `backward`."""
        lookups = 1 + bool(self._own.positions) + bool(self._own.types)
        cost = self.layer_inputs.cost(self._own.width, 2 if backward else 1) if self.layer_inputs else Cost()
        return cost._replace(moved=cost.moved + (3 if backward else 2) * lookups * self._bytes)

    def forward(self, tokens: np.ndarray, positions: Positions, out: np.ndarray) -> None:
        own = self._own
        self._look_up(own.table, tokens, out)
        if own.scale != 1:
            out *= np.float32(own.scale)
        for table, rows in own.added_rows(tokens, positions.of_columns, positions.types).items():
            assert self._placed is not None
            self._look_up(table, rows, self._placed)
            out += self._placed
        if self.layer_inputs:
            self.layer_inputs.forward(tokens, out)

    def backward(
        self, tokens: np.ndarray, positions: Positions, d_out: np.ndarray, gradients: Gradients
    ) -> None:
        """Adds to the gradients of its tables, and spoils `d_out`. The layers' inputs have had their turn."""
        own = self._own
        for table, rows in own.added_rows(tokens, positions.of_columns, positions.types).items():
            if table in gradients:
                native.embed_backward(d_out, rows, gradients[table])
        if own.scale != 1:
            d_out *= np.float32(own.scale)
        _add_table_gradient(self._weights, own.table, tokens, d_out, gradients)

    def _look_up(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        table = self._weights.stored(name)
        if self._weights.reader:
            out[...] = to_float32(file_copies.read_rows(table, _within(table, rows))).T
        elif isinstance(table, np.ndarray) and table.dtype == np.float32:
            native.embed(table, _within(table, rows), out)
        else:
            out[...] = to_float32(table[_within(table, rows)]).T
        if trained := self._weights.token_rows(name):
            trained.embed(rows, out)


class LayerInputs:
    """Works out the stem's inputs to all layers at once. Of their table it reads only the tokens' rows."""

    def __init__(self, network: Network, weights: StagedWeights, tokens: int, new: NewArray) -> None:
        assert network.stem.layer_inputs
        self._own, self._weights = network.stem.layer_inputs, weights
        shape = (len(network.layers), self._own.width, tokens)
        self.values, self._projected, self._inverse_rms = new(shape), new(shape), new((shape[0], tokens))
        self._norm = host_norm(self._own.norm, "", weights, lambda: new((3, *shape[1:])))

    def cost(self, width: int, products: int) -> Cost:
        flops = 2 * products * width * self.values.size
        return Cost(moved=6 * self.values.nbytes, normalised=self.values.size, flops=flops)

    def forward(self, tokens: np.ndarray, embedded: np.ndarray) -> None:
        own, weights = self._own, self._weights
        native.gemm(
            weights.on_host(own.projection), embedded, _stacked(self._projected), alpha=len(embedded) ** -0.5
        )
        table = weights.stored(own.table)
        rows, places = np.unique(_within(table, tokens), return_inverse=True)
        native.embed(read_rows(table, rows), places.astype(np.int32), _stacked(self.values))
        if trained := weights.token_rows(own.table):
            trained.embed(tokens, _stacked(self.values))
        normalised = np.empty_like(self.values[0])
        for values, projected, inverse in zip(self.values, self._projected, self._inverse_rms, strict=True):
            self._norm.forward(projected, inverse, normalised)
            values *= np.float32(math.sqrt(own.width))
            values += normalised
            values *= np.float32(math.sqrt(0.5))

    def backward(
        self,
        tokens: np.ndarray,
        embedded: np.ndarray,
        d_values: np.ndarray,
        d_embedded: np.ndarray,
        gradients: Gradients,
    ) -> None:
        """Adds to `d_embedded`, and to the gradients of its parameters."""
        own, d_projected = self._own, self.values  # The layers have no more use for the values.
        d_values *= np.float32(math.sqrt(0.5))
        d_projected.fill(0)
        for d_sum, x, inverse, d_x in zip(
            d_values, self._projected, self._inverse_rms, d_projected, strict=True
        ):
            self._norm.backward(d_sum, x, inverse, d_x, gradients)
        d_values *= np.float32(math.sqrt(own.width))
        _add_table_gradient(self._weights, own.table, tokens, _stacked(d_values), gradients)
        d_projected, scale = _stacked(d_projected), len(embedded) ** -0.5
        if own.projection in gradients:
            native.gemm(d_projected, embedded, gradients[own.projection], False, True, scale, 1.0)
        native.gemm(self._weights.on_host(own.projection), d_projected, d_embedded, True, False, scale, 1.0)


def _within(table: Weight, tokens: np.ndarray) -> np.ndarray:
    """Gives a row of the table for each token. One that lies past its end has its real row in the adapter."""
    rows: np.ndarray = np.minimum(tokens, len(table) - 1)
    return rows


def _add_table_gradient(
    weights: StagedWeights, table: str, tokens: np.ndarray, d_out: np.ndarray, gradients: Gradients
) -> None:
    if table in gradients:
        native.embed_backward(d_out, tokens, gradients[table])
    elif trained := weights.token_rows(table):
        trained.embed_backward(tokens, d_out, gradients)


def read_rows(table: Weight, rows: np.ndarray) -> np.ndarray:
    """Reads sorted rows of a table, in fp32.

    A read maps megabytes around it, so a table's pages are given back on the way.
    """
    found = np.empty((len(rows), table.shape[1]), np.float32)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[first : first + ROWS_AT_ONCE]
        found[first : first + ROWS_AT_ONCE] = to_float32(table[some])
        release(table[some[0] : some[-1] + 1])
    return found


def _stacked(by_layer: np.ndarray) -> np.ndarray:
    return by_layer.reshape(-1, by_layer.shape[-1])
