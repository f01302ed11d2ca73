"""The description of a layer: branches off the residual stream, each a short list of nodes.

It says what is computed, and nothing of how. The parameters, the programs and both passes come from it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from ane_train.model.rope import Rotation


@dataclass(frozen=True)
class Value:
    """`width` numbers for each token. Its name is unique in its layer."""

    name: str
    width: int
    head_size: int = 0
    """Of each attention head, if its channels are read as heads."""

    @property
    def heads(self) -> int:
        return self.width // self.head_size


class Kind(IntEnum):
    """A layer's parameters are stored in this order, on which checkpoints and seeds depend."""

    WEIGHT = 0
    BIAS = 1
    HEAD_GAIN = 2
    GAIN = 3


@dataclass(frozen=True)
class Parameter:
    path: str
    """Its name in transformers; inside a layer, the part after `model.layers.N`."""
    shape: tuple[int, ...]
    kind: Kind
    start: float = 0.0
    """What a vector is filled with in a new model."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm, times a gain of `offset` plus the stored weight."""

    module: str
    epsilon: float
    offset: float = 0.0
    has_gain: bool = True
    """Only a norm over heads may have none."""
    usual: float = 1.0
    """The size of its gain in a new model, and in the self-test."""

    @property
    def path(self) -> str:
        return f"{self.module}.weight"

    def gain(self, size: int, kind: Kind = Kind.GAIN) -> Parameter:
        return Parameter(self.path, (size,), kind, start=self.usual - self.offset)


@dataclass(frozen=True)
class Node:
    """One operation inside a branch. `kernels/ops` has each kind's forward and backward."""

    inputs: tuple[Value, ...]
    result: Value

    def parameters(self) -> list[Parameter]:
        return []


@dataclass(frozen=True)
class Linear(Node):
    module: str
    bias: bool = False

    @property
    def name(self) -> str:
        """As LoRA's targets name it, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def shape(self) -> tuple[int, int]:
        return self.result.width, self.inputs[0].width

    def parameters(self) -> list[Parameter]:
        weight = Parameter(f"{self.module}.weight", self.shape, Kind.WEIGHT)
        return [weight, *[Parameter(f"{self.module}.bias", self.shape[:1], Kind.BIAS)] * self.bias]


@dataclass(frozen=True)
class Part(Node):
    """Some channels of a fused projection: `run` of them from each of `starts`. Only Parts read that one."""

    starts: tuple[int, ...]

    @property
    def run(self) -> int:
        return self.result.width // len(self.starts)


@dataclass(frozen=True)
class Times(Node):
    factor: float


@dataclass(frozen=True)
class HeadNorm(Node):
    """A norm over each head, with one gain for all heads."""

    norm: Norm

    def parameters(self) -> list[Parameter]:
        return [self.norm.gain(self.result.head_size, Kind.HEAD_GAIN)] * self.norm.has_gain


@dataclass(frozen=True)
class Rope(Node):
    """Turns each head by its token's position, and multiplies it by `scale`."""

    rotation: Rotation
    scale: float = 1.0


@dataclass(frozen=True)
class Attention(Node):
    """Causal, of queries that carry the scores' scale. A token sees the last `window`, itself included."""

    window: int | None = None


@dataclass(frozen=True)
class Glu(Node):
    """activation(gate) * up, where the activation is `silu`, `gelu_tanh` or `sigmoid`."""

    activation: str


@dataclass(frozen=True)
class Send(Node):
    """Gives its input back under another name, by which later layers may receive it."""


@dataclass(frozen=True)
class Receive(Node):
    """The value of this name that was last sent, or the layer's own LAYER_INPUT. It has no inputs."""


@dataclass(frozen=True)
class DeltaRule(Node):
    """A short convolution, the gated delta rule, and a norm over each head (see kernels/recurrence.py).

    It reads the queries, keys and values as one, then each value head's strength and its rate of decay.
    """

    module: str
    key_heads: int
    key_size: int
    taps: int
    norm: Norm

    def parameters(self) -> list[Parameter]:
        heads = (self.result.heads,)
        return [
            Parameter(f"{self.module}.conv1d.weight", (self.inputs[0].width, 1, self.taps), Kind.WEIGHT),
            Parameter(f"{self.module}.A_log", heads, Kind.BIAS),
            Parameter(f"{self.module}.dt_bias", heads, Kind.BIAS, start=-3.0),  # a memory of 20 tokens
            self.norm.gain(self.result.head_size, Kind.HEAD_GAIN),
        ]


@dataclass(frozen=True)
class Branch:
    """residual += post_norm(nodes(norm(residual))). Its last node is a Linear."""

    name: str
    norm: Norm | None
    input: Value
    nodes: tuple[Node, ...]
    post_norm: Norm | None = None
    scalar: str | None = None
    """A stored number that then multiplies the whole residual. Training leaves it as it is."""

    @property
    def output(self) -> Value:
        return self.nodes[-1].result

    @property
    def linears(self) -> list[Linear]:
        return [node for node in self.nodes if isinstance(node, Linear)]

    @property
    def is_recurrent(self) -> bool:
        """Whether it sums a sequence up in one state, which can be neither rewound nor shared."""
        return any(isinstance(node, DeltaRule) for node in self.nodes)

    def readers(self, value: Value) -> list[Node]:
        return [node for node in self.nodes if value in node.inputs]

    def parameters(self) -> list[Parameter]:
        gains = [norm.gain(self.input.width) for norm in (self.norm, self.post_norm) if norm]
        gains += [Parameter(self.scalar, (1,), Kind.GAIN, start=1.0)] if self.scalar else []
        return [*(parameter for node in self.nodes for parameter in node.parameters()), *gains]


Layer = tuple[Branch, ...]

LAYER_INPUT = "layer_input"


@dataclass(frozen=True)
class LayerInputs:
    """`width` more numbers for each token and layer, from a second table and from the embedding:

    (table[token] * sqrt(width) + norm(projection @ embedding / sqrt(the model's width))) / sqrt(2)
    """

    width: int
    table: str
    projection: str
    norm: Norm

    def parameters(self, layers: int, vocabulary: int, model_width: int) -> list[Parameter]:
        return [
            Parameter(self.table, (vocabulary, layers * self.width), Kind.WEIGHT),
            Parameter(self.projection, (layers * self.width, model_width), Kind.WEIGHT),
            self.norm.gain(self.width),
        ]


@dataclass(frozen=True)
class Network:
    """A whole model, from the embedding to the classifier's input."""

    layers: tuple[Layer, ...]
    final_norm: Norm
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    logit_cap: float = 0.0
    """Unless it is 0, each logit becomes cap * tanh(logit / cap)."""

    @property
    def is_recurrent(self) -> bool:
        return any(branch.is_recurrent for layer in self.layers for branch in layer)

    def linears(self, layer: int) -> list[Linear]:
        return [linear for branch in self.layers[layer] for linear in branch.linears]


def parameter_name(layer: int, path: str) -> str:
    return f"model.layers.{layer}.{path}"


class LayerBuilder:
    """Records one layer. An architecture calls its methods in the order of the forward pass."""

    def __init__(self, width: int) -> None:
        self.branches: list[Branch] = []
        self._width = width
        self._nodes: list[Node] = []

    @contextmanager
    def branch(self, name: str, norm: Norm | None, post_norm: Norm | None = None) -> Iterator[Value]:
        """Gives the normalised residual. The block must end with `output`."""
        self._nodes = []
        yield (normalised := Value(f"{name}_in", self._width))
        last = self._nodes.pop()
        if not isinstance(last, Linear) or last.bias or last.result.width != self._width:
            raise ValueError(f"the branch {name} must end with output(), not with {last}")
        last = dataclasses.replace(last, result=Value(f"{name}_out", self._width))
        self.branches.append(Branch(name, norm, normalised, (*self._nodes, last), post_norm))

    def linear(self, module: str, x: Value, width: int, head_size: int = 0, bias: bool = False) -> Value:
        return self.add(Linear((x,), Value(module.rpartition(".")[2], width, head_size), module, bias))

    def output(self, module: str, x: Value) -> None:
        """The projection back to the residual stream."""
        self.linear(module, x, self._width)

    def split(self, x: Value, widths: Mapping[str, int], head_size: int = 0, runs: int = 1) -> list[Value]:
        """Named parts that lie one after another in x, or in each of its `runs` equal pieces."""
        parts, first = [], 0
        for name, width in widths.items():
            starts = tuple(range(first, x.width, x.width // runs))
            parts.append(self.add(Part((x,), Value(name, width, head_size), starts)))
            first += width // runs
        return parts

    def times(self, x: Value, factor: float) -> Value:
        return self.add(Times((x,), dataclasses.replace(x, name=f"{x.name}_scaled"), factor))

    def head_norm(self, norm: Norm, x: Value) -> Value:
        return self.add(HeadNorm((x,), dataclasses.replace(x, name=norm.module.rpartition(".")[2]), norm))

    def rope(self, x: Value, rotation: Rotation, scale: float = 1.0) -> Value:
        return self.add(Rope((x,), dataclasses.replace(x, name=f"{x.name}_rotated"), rotation, scale))

    def attention(self, queries: Value, keys: Value, values: Value, window: int | None = None) -> Value:
        context = dataclasses.replace(queries, name="context")
        return self.add(Attention((queries, keys, values), context, window))

    def glu(self, gate: Value, up: Value, activation: str, name: str = "hidden") -> Value:
        return self.add(Glu((gate, up), dataclasses.replace(up, name=name), activation))

    def mlp(self, x: Value, width: int, activation: str) -> None:
        """The usual feed-forward network, which ends its branch."""
        gate, up = (self.linear(f"mlp.{name}_proj", x, width) for name in ("gate", "up"))
        self.output("mlp.down_proj", self.glu(gate, up, activation))

    def send(self, x: Value, name: str) -> Value:
        return self.add(Send((x,), dataclasses.replace(x, name=name)))

    def receive(self, value: Value) -> Value:
        return self.add(Receive((), value))

    def scale_residual(self, path: str) -> None:
        """After a branch."""
        self.branches[-1] = dataclasses.replace(self.branches[-1], scalar=path)

    def add(self, node: Node) -> Value:
        earlier = [*(each for branch in self.branches for each in branch.nodes), *self._nodes]
        if any(each.result.name == node.result.name for each in earlier):
            raise ValueError(f"this layer already has a value named {node.result.name}")
        self._nodes.append(node)
        return node.result
