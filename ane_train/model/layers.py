"""The description of a layer: branches off the residual stream, each a short list of nodes.

It says what is computed, and nothing of how. The parameters, the programs and both passes come from it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Literal

from ane_train.model.rope import Rotation


@dataclass(frozen=True)
class Value:
    """`width` numbers for each token. Its name is unique in its layer."""

    name: str
    width: int
    head_size: int = 0
    """The size of each attention head, if its channels are read as heads."""

    @property
    def heads(self) -> int:
        return self.width // self.head_size


class ParameterKind(IntEnum):
    """A layer's parameters are stored in this order, on which checkpoints and seeds depend."""

    WEIGHT = 0
    BIAS = 1
    HEAD_NORM_WEIGHT = 2
    NORM_WEIGHT = 3


@dataclass(frozen=True)
class Parameter:
    path: str
    """Its name in transformers; inside a layer, the part after the layer's number."""
    shape: tuple[int, ...]
    kind: ParameterKind
    start: float = 0.0
    """What a vector is filled with in a new model."""
    is_transposed: bool = False
    """Whether it is a projection's weight that is stored as [in, out]."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm or LayerNorm, times `offset` plus the stored weight, and plus a bias if it has one."""

    module: str
    epsilon: float
    offset: float = 0.0
    has_weight: bool = True
    """Only a norm over heads may have none."""
    usual: float = 1.0
    """The size of its weight in a new model, and in the self-test."""
    kind: Literal["rms", "layer"] = "rms"
    """LayerNorm takes each token's mean away first."""
    has_bias: bool = False
    weight_name: str = "weight"

    @property
    def path(self) -> str:
        return f"{self.module}.{self.weight_name}"

    @property
    def bias_path(self) -> str:
        return f"{self.module}.bias"

    @property
    def is_plain(self) -> bool:
        """Whether it is RMSNorm with no bias, the only norm that the device runs."""
        return self.kind == "rms" and not self.has_bias

    def weight(self, size: int, kind: ParameterKind = ParameterKind.NORM_WEIGHT) -> Parameter:
        return Parameter(self.path, (size,), kind, start=self.usual - self.offset)

    def parameters(self, size: int) -> list[Parameter]:
        bias = [Parameter(self.bias_path, (size,), ParameterKind.BIAS)] if self.has_bias else []
        return [self.weight(size), *bias]


@dataclass(frozen=True)
class Node:
    """One operation inside a branch. `kernels/ops` has each kind's forward and backward."""

    inputs: tuple[Value, ...]
    result: Value
    is_recurrent: ClassVar[bool] = False
    """Whether it hands a state from token to token, which generation can neither rewind nor share."""
    ends_branch: ClassVar[bool] = False
    """Whether it may end a branch, as only a projection otherwise does."""

    def parameters(self) -> list[Parameter]:
        return []


@dataclass(frozen=True)
class Linear(Node):
    module: str
    bias: bool = False
    is_transposed: bool = False
    """Whether its weight is stored as [in, out], as in transformers' Conv1D."""

    @property
    def name(self) -> str:
        """The name that LoRA's targets have for it, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and its inputs, however its weight is stored."""
        return self.result.width, self.inputs[0].width

    @property
    def bias_path(self) -> str:
        return f"{self.module}.bias"

    def parameters(self) -> list[Parameter]:
        stored = self.shape[::-1] if self.is_transposed else self.shape
        weight = Parameter(
            f"{self.module}.weight", stored, ParameterKind.WEIGHT, is_transposed=self.is_transposed
        )
        bias = [Parameter(self.bias_path, self.shape[:1], ParameterKind.BIAS)] if self.bias else []
        return [weight, *bias]


@dataclass(frozen=True)
class ChannelSlice(Node):
    """Some channels of a fused projection: `run` of them from each of `starts`. Only such slices read it."""

    starts: tuple[int, ...]

    @property
    def run(self) -> int:
        return self.result.width // len(self.starts)


@dataclass(frozen=True)
class Times(Node):
    factor: float


@dataclass(frozen=True)
class HeadNorm(Node):
    """RMSNorm over each head, with one weight for all heads, or over all heads together if it `is_whole`."""

    norm: Norm
    is_whole: bool = False

    def __post_init__(self) -> None:
        if not self.norm.is_plain:
            raise ValueError(f"{self.norm.module} lies inside a branch, so it must be RMSNorm with no bias")

    @property
    def size(self) -> int:
        """The channels that are normalised together."""
        return self.result.width if self.is_whole else self.result.head_size

    def parameters(self) -> list[Parameter]:
        return [self.norm.weight(self.size, ParameterKind.HEAD_NORM_WEIGHT)] if self.norm.has_weight else []


@dataclass(frozen=True)
class Rope(Node):
    """Turns each head by its token's position, and multiplies it by `scale`."""

    rotation: Rotation
    scale: float = 1.0


@dataclass(frozen=True)
class Attention(Node):
    """Attention of queries that carry the scores' scale. A token sees those less than `window` away."""

    window: int | None = None
    is_causal: bool = True
    """Otherwise a token also sees those after it in its example."""


@dataclass(frozen=True)
class Activation(Node):
    """Applies `silu`, `gelu`, `gelu_tanh` or `sigmoid` to each number."""

    activation: str


@dataclass(frozen=True)
class Glu(Node):
    """activation(gate) * up, where the activation is `silu`, `gelu`, `gelu_tanh` or `sigmoid`."""

    activation: str


@dataclass(frozen=True)
class Send(Node):
    """Gives its input back under another name, by which later layers may receive it."""


@dataclass(frozen=True)
class Receive(Node):
    """The value of this name that was last sent, or the layer's own LAYER_INPUT. It has no inputs."""


@dataclass(frozen=True)
class DeltaRule(Node):
    """A short convolution, the gated delta rule, and a norm over each head.

    It reads the queries, keys and values as one, then each value head's strength and its rate of decay.
    """

    module: str
    key_heads: int
    key_size: int
    taps: int
    norm: Norm
    is_recurrent = True
    L2_EPSILON = 1e-6  # It belongs to the norm that gives queries and keys a length of 1.

    def parameters(self) -> list[Parameter]:
        heads = (self.result.heads,)
        return [
            Parameter(
                f"{self.module}.conv1d.weight", (self.inputs[0].width, 1, self.taps), ParameterKind.WEIGHT
            ),
            Parameter(f"{self.module}.A_log", heads, ParameterKind.BIAS),
            Parameter(
                f"{self.module}.dt_bias", heads, ParameterKind.BIAS, start=-3.0
            ),  # a memory of 20 tokens
            self.norm.weight(self.result.head_size, ParameterKind.HEAD_NORM_WEIGHT),
        ]


@dataclass(frozen=True)
class ShortConvolution(Node):
    """Gives c * convolution(b * x), where b, c and x are the thirds of its input.

    The convolution is causal, and takes each channel by itself over the last `taps` tokens.
    """

    module: str
    taps: int
    bias: bool = False
    is_recurrent = True

    def parameters(self) -> list[Parameter]:
        weight = Parameter(f"{self.module}.weight", (self.result.width, 1, self.taps), ParameterKind.WEIGHT)
        bias = (
            [Parameter(f"{self.module}.bias", (self.result.width,), ParameterKind.BIAS)] if self.bias else []
        )
        return [weight, *bias]


@dataclass(frozen=True)
class Branch:
    """residual += factor * post_norm(nodes(norm(residual))). Its last node is a Linear, or experts."""

    name: str
    norm: Norm | None
    input: Value
    nodes: tuple[Node, ...]
    post_norm: Norm | None = None
    scalar: str | None = None
    """A stored number that then multiplies the whole residual. Training leaves it as it is."""
    factor: float = 1.0
    sum_norm: Norm | None = None
    """It then normalises the residual itself, as in a post-norm transformer."""
    follows_norm: bool = False
    """Whether its residual comes straight from a norm: the stem's, or the `sum_norm` of the branch before."""

    @property
    def output(self) -> Value:
        return self.nodes[-1].result

    @property
    def linears(self) -> list[Linear]:
        return [node for node in self.nodes if isinstance(node, Linear)]

    @property
    def bias(self) -> str | None:
        """The path of its last projection's bias, which the host adds."""
        last = self.nodes[-1]
        return last.bias_path if isinstance(last, Linear) and last.bias else None

    @property
    def is_recurrent(self) -> bool:
        return any(node.is_recurrent for node in self.nodes)

    def readers(self, value: Value) -> list[Node]:
        return [node for node in self.nodes if value in node.inputs]

    def parameters(self) -> list[Parameter]:
        found = [parameter for node in self.nodes for parameter in node.parameters()]
        for norm in filter(None, (self.norm, self.post_norm, self.sum_norm)):
            found += norm.parameters(self.input.width)
        if self.scalar:
            found.append(Parameter(self.scalar, (1,), ParameterKind.NORM_WEIGHT, start=1.0))
        return found


Layer = tuple[Branch, ...]

LAYER_INPUT = "layer_input"
RESIDUAL = "residual"
"""The name of the residual stream, where it stands among values."""


class LayerBuilder:
    """Records one layer. An architecture calls its methods in the order of the forward pass."""

    def __init__(self, width: int, branch_factor: float = 1.0, follows_norm: bool = False) -> None:
        self.branches: list[Branch] = []
        self.follows_norm = follows_norm
        """Whether the residual, after the branches so far, comes straight from a norm."""
        self._width = width
        self._factor = branch_factor
        self._nodes: list[Node] = []

    @contextmanager
    def branch(
        self, name: str, norm: Norm | None, post_norm: Norm | None = None, sum_norm: Norm | None = None
    ) -> Iterator[Value]:
        """Gives the normalised residual. The block must end with `output`."""
        if norm and self.follows_norm:
            raise ValueError(f"the branch {name} follows a norm, so it may not begin with another")
        self._nodes = []
        yield (normalised := Value(f"{name}_in", self._width))
        last = self._nodes.pop()
        if not (isinstance(last, Linear) or last.ends_branch) or last.result.width != self._width:
            raise ValueError(f"the branch {name} must end with output(), not with {last}")
        if post_norm and isinstance(last, Linear) and last.bias:
            raise ValueError(f"the branch {name} may end with a bias or with a norm, but not with both")
        last = dataclasses.replace(last, result=Value(f"{name}_out", self._width))
        branch = Branch(name, norm, normalised, (*self._nodes, last), post_norm, factor=self._factor)
        self.branches.append(dataclasses.replace(branch, sum_norm=sum_norm, follows_norm=self.follows_norm))
        self.follows_norm = sum_norm is not None

    def linear(
        self,
        module: str,
        x: Value,
        width: int,
        head_size: int = 0,
        bias: bool = False,
        transposed: bool = False,
    ) -> Value:
        result = Value(module.rpartition(".")[2], width, head_size)
        return self.add(Linear((x,), result, module, bias, transposed))

    def output(self, module: str, x: Value, bias: bool = False, transposed: bool = False) -> None:
        """Adds the projection back to the residual stream."""
        self.add(Linear((x,), Value("output", self._width), module, bias, transposed))

    def split(self, x: Value, widths: Mapping[str, int], head_size: int = 0, runs: int = 1) -> list[Value]:
        """Splits x into named slices that lie one after another in it, or in each of `runs` equal pieces."""
        parts, first = [], 0
        for name, width in widths.items():
            starts = tuple(range(first, x.width, x.width // runs))
            parts.append(self.add(ChannelSlice((x,), Value(name, width, head_size), starts)))
            first += width // runs
        return parts

    def times(self, x: Value, factor: float) -> Value:
        return self.add(Times((x,), dataclasses.replace(x, name=f"{x.name}_scaled"), factor))

    def head_norm(self, norm: Norm, x: Value, whole: bool = False) -> Value:
        result = dataclasses.replace(x, name=norm.module.rpartition(".")[2])
        return self.add(HeadNorm((x,), result, norm, whole))

    def rope(self, x: Value, rotation: Rotation, scale: float = 1.0) -> Value:
        return self.add(Rope((x,), dataclasses.replace(x, name=f"{x.name}_rotated"), rotation, scale))

    def attention(
        self, queries: Value, keys: Value, values: Value, window: int | None = None, causal: bool = True
    ) -> Value:
        context = dataclasses.replace(queries, name="context")
        return self.add(Attention((queries, keys, values), context, window, causal))

    def activation(self, x: Value, activation: str) -> Value:
        return self.add(Activation((x,), dataclasses.replace(x, name=f"{x.name}_activated"), activation))

    def glu(self, gate: Value, up: Value, activation: str, name: str = "hidden") -> Value:
        return self.add(Glu((gate, up), dataclasses.replace(up, name=name), activation))

    def mlp(self, x: Value, width: int, activation: str) -> None:
        """Adds the usual feed-forward network, which ends its branch."""
        gate, up = (self.linear(f"mlp.{name}_proj", x, width) for name in ("gate", "up"))
        self.output("mlp.down_proj", self.glu(gate, up, activation))

    def send(self, x: Value, name: str) -> Value:
        return self.add(Send((x,), dataclasses.replace(x, name=name)))

    def receive(self, value: Value) -> Value:
        return self.add(Receive((), value))

    def scale_residual(self, path: str) -> None:
        """Multiplies the residual stream by a learned scalar, after the last branch that was described."""
        self.branches[-1] = dataclasses.replace(self.branches[-1], scalar=path)

    def add(self, node: Node) -> Value:
        earlier = [*(each for branch in self.branches for each in branch.nodes), *self._nodes]
        if any(each.result.name == node.result.name for each in earlier):
            raise ValueError(f"this layer already has a value named {node.result.name}")
        self._nodes.append(node)
        return node.result
