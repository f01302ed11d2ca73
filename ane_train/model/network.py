"""The description of a whole model: a stem that embeds tokens, the layers, and a head that gives outputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ane_train.model.experts import Experts, experts_of
from ane_train.model.layers import Attention, Layer, Linear, Norm, Parameter, ParameterKind
from ane_train.model.pooling import PooledToken
from ane_train.support.errors import Error

LEAST_LENGTH = 1e-12
"""A shorter vector is divided by this instead, as in PyTorch."""


@dataclass(frozen=True)
class LearnedPositions:
    """A table with a row for each position in a sequence, so no sequence can be longer than `count`."""

    table: str
    count: int
    padding_id: int | None = None
    """If given, that token takes this row and has no position, and the positions' rows come after it."""

    @property
    def first_row(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    def rows(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Gives each token's row. Examples lie along the last axis. Only padding passes the table's end."""
        if self.padding_id is None:
            return np.asarray(np.minimum(positions, self.count - 1))
        is_padding = tokens == self.padding_id
        skipped = is_padding.cumsum(axis=-1) - is_padding
        skipped -= np.take_along_axis(skipped, np.arange(tokens.shape[-1]) - positions, axis=-1)
        rows = self.first_row + np.minimum(positions - skipped, self.count - 1)
        return np.where(is_padding, self.padding_id, rows)


@dataclass(frozen=True)
class TokenTypes:
    """A table with a row for each type of token. The second text of a pair has type 1."""

    table: str
    count: int


@dataclass(frozen=True)
class LayerInputs:
    """`width` more numbers for each token and layer, from a second table and from the embedding:

    (table[token] * sqrt(width) + norm(projection @ embedding / sqrt(the model's width))) / sqrt(2)
    """

    width: int
    table: str
    projection: str
    norm: Norm


@dataclass(frozen=True)
class Stem:
    """The first residual is norm(scale * table[token] + positions[its position] + types[its type])."""

    table: str
    vocabulary: int
    width: int
    scale: float = 1.0
    positions: LearnedPositions | None = None
    layer_inputs: LayerInputs | None = None
    types: TokenTypes | None = None
    norm: Norm | None = None

    @property
    def tables(self) -> list[str]:
        """The parameters of which a pass reads only some rows."""
        return [self.table, *(each.table for each in (self.positions, self.types, self.layer_inputs) if each)]

    def added_rows(
        self, tokens: np.ndarray, positions: np.ndarray, types: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Gives each token's row in the tables of positions and of types, by their names."""
        rows = {}
        if self.positions:
            rows[self.positions.table] = self.positions.rows(tokens, positions)
        if self.types:
            rows[self.types.table] = np.zeros_like(tokens) if types is None else types
        return {table: each.astype(np.int32) for table, each in rows.items()}

    def parameters(self, layers: int) -> list[Parameter]:
        found = [Parameter(self.table, (self.vocabulary, self.width), ParameterKind.WEIGHT)]
        if positions := self.positions:
            shape = (positions.first_row + positions.count, self.width)
            found.append(Parameter(positions.table, shape, ParameterKind.WEIGHT))
        if self.types:
            found.append(Parameter(self.types.table, (self.types.count, self.width), ParameterKind.WEIGHT))
        if self.norm:
            found += self.norm.parameters(self.width)
        if inputs := self.layer_inputs:
            found.append(
                Parameter(inputs.table, (self.vocabulary, layers * inputs.width), ParameterKind.WEIGHT)
            )
            found.append(
                Parameter(inputs.projection, (layers * inputs.width, self.width), ParameterKind.WEIGHT)
            )
            found += inputs.norm.parameters(inputs.width)
        return found


@dataclass(frozen=True)
class Head:
    """The features are norm(the last residual), and the logits are scale * table @ features."""

    norm: Norm
    table: str
    """The name of its weight. In a model with tied embeddings, it is the stem's."""
    outputs: int
    scale: float = 1.0
    cap: float = 0.0
    """Unless it is 0, each logit then becomes cap * tanh(logit / cap)."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of what it gives at a token, which is one log-probability."""
        return ()

    @property
    def matrices(self) -> list[str]:
        return [self.table]

    @property
    def magnifies_rounding(self) -> bool:
        """Whether its table must stay out of fp16 and `--quantize`.

        After a norm with a bias, all logits have a large part in common, which rounding turns into noise.
        """
        return self.norm.has_bias

    def parameters(self, width: int) -> list[Parameter]:
        return [
            *self.norm.parameters(width),
            Parameter(self.table, (self.outputs, width), ParameterKind.WEIGHT),
        ]


@dataclass(frozen=True)
class Dense:
    """A layer of a pooled head: norm(activation(weight @ x + bias)). Its GELU is the exact one."""

    module: str
    inputs: int
    outputs: int
    has_bias: bool = True
    activation: Literal["tanh", "gelu"] | None = None
    norm: Norm | None = None

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}.bias"

    def parameters(self) -> list[Parameter]:
        found = [Parameter(self.weight, (self.outputs, self.inputs), ParameterKind.WEIGHT)]
        if self.has_bias:
            found.append(Parameter(self.bias, (self.outputs,), ParameterKind.BIAS))
        return found + (self.norm.parameters(self.outputs) if self.norm else [])


@dataclass(frozen=True)
class PooledHead:
    """Gives `outputs` numbers for each example: scale * normalize(layers(pooled features)) + shift.

    The features are norm(the last residual). `config.pooling` says what the outputs mean.
    """

    norm: Norm | None
    """There is none where the last branch ends with a norm of the whole residual."""
    token: PooledToken
    outputs: int
    layers: tuple[Dense, ...] = ()
    """In a classifier the last is the output layer. They train beside an adapter too."""
    normalize: bool = False
    scale: float = 1.0
    shift: float = 0.0
    idle_layers: tuple[Dense, ...] = ()
    """The model holds their parameters, for another head to start from, and never runs them."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    @property
    def matrices(self) -> list[str]:
        return [layer.weight for layer in (*self.layers, *self.idle_layers)]

    @property
    def magnifies_rounding(self) -> bool:
        """Its layers are too small for rounding to save anything."""
        return True

    def parameters(self, width: int) -> list[Parameter]:
        own = [each for layer in (*self.layers, *self.idle_layers) for each in layer.parameters()]
        return [*self.norm.parameters(width), *own] if self.norm else own


@dataclass(frozen=True)
class Network:
    """A whole model. Its parameters have transformers' names and shapes."""

    stem: Stem
    layers: tuple[Layer, ...]
    head: Head | PooledHead
    layer_prefix: str
    """What comes before a layer's number in the names of its parameters, such as `model.layers`."""
    balancing: float = 0.0
    """What multiplies the loss that spreads tokens over its experts, when every weight trains."""

    @property
    def is_recurrent(self) -> bool:
        return any(branch.is_recurrent for layer in self.layers for branch in layer)

    @cached_property
    def is_causal(self) -> bool:
        """Whether no token sees those after it. Otherwise the model is an encoder."""
        nodes = (node for layer in self.layers for branch in layer for node in branch.nodes)
        return all(node.is_causal for node in nodes if isinstance(node, Attention))

    @property
    def lm_head(self) -> Head:
        """The head, for work that only a language model can do."""
        if isinstance(self.head, PooledHead):
            raise Error(
                "this model has a pooled head, so it gives one answer for a whole text and writes none"
            )
        return self.head

    @property
    def head_layers(self) -> tuple[Dense, ...]:
        return self.head.layers if isinstance(self.head, PooledHead) else ()

    @property
    def idle_parameters(self) -> list[str]:
        """The names of those that it holds and never runs."""
        layers = self.head.idle_layers if isinstance(self.head, PooledHead) else ()
        return [each.path for layer in layers for each in layer.parameters()]

    def head_parameters(self) -> dict[str, Parameter]:
        """Gives those of a pooled head's layers, by name."""
        return {each.path: each for layer in self.head_layers for each in layer.parameters()}

    def parameter_name(self, layer: int, path: str) -> str:
        return f"{self.layer_prefix}.{layer}.{path}"

    def linears(self, layer: int) -> list[Linear]:
        return [linear for branch in self.layers[layer] for linear in branch.linears]

    @cached_property
    def experts(self) -> dict[int, Experts]:
        """The mixture of experts of each layer that has one."""
        found = ((index, experts_of(branch)) for index, layer in enumerate(self.layers) for branch in layer)
        return {index: node for index, node in found if node}

    @cached_property
    def stacks(self) -> dict[str, str]:
        """The names of the routed experts' weights, each with that of the module that holds its adapter."""
        return {
            self.parameter_name(layer, stack): self.parameter_name(layer, module)
            for layer, node in self.experts.items()
            for stack, module in node.adapter_modules.items()
        }

    @cached_property
    def routing_weights(self) -> list[str]:
        nodes = self.experts.items()
        return [self.parameter_name(layer, path) for layer, node in nodes for path in node.routing_weights]

    @cached_property
    def projections(self) -> dict[str, str]:
        """The name of each projection, by its path in a layer. Two paths may end in the same name."""
        return {each.module: each.name for layer in range(len(self.layers)) for each in self.linears(layer)}

    @property
    def token_tables(self) -> list[str]:
        """The parameters that have a row for each token: the stem's, and the head's unless it is tied."""
        inputs = [self.stem.layer_inputs.table] if self.stem.layer_inputs else []
        outputs = [self.head.table] if isinstance(self.head, Head) else []
        return list(dict.fromkeys([self.stem.table, *inputs, *outputs]))

    @cached_property
    def never_quantized(self) -> tuple[str, ...]:
        """The matrices that `--quantize` leaves in floats."""
        small = [] if self.is_causal else self.stem.tables[1:]  # An encoder's positions and types.
        return (*small, *self.routing_weights, *(self.head.matrices if self.head.magnifies_rounding else ()))

    @cached_property
    def transposed(self) -> frozenset[str]:
        """The names of the weights that are stored as [in, out]."""
        return frozenset(name for name, each in self.parameters().items() if each.is_transposed)

    def parameters(self) -> dict[str, Parameter]:
        """Gives them by name, in the order of the forward pass, with a layer's parameters together."""
        found = {each.path: each for each in self.stem.parameters(len(self.layers))}
        for index, layer in enumerate(self.layers):
            own = sorted((each for branch in layer for each in branch.parameters()), key=lambda p: p.kind)
            found |= {self.parameter_name(index, each.path): each for each in own}
        return found | {each.path: each for each in self.head.parameters(self.stem.width)}
