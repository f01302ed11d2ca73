"""What every op provides, and the operands that join the ops of one branch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from ane_train.kernels.builder import Fragment, HostWork, Place, Scope
from ane_train.kernels.operands import LARGEST_HALF, Operand, Scale, activation, scale_operand
from ane_train.kernels.spec import Spec
from ane_train.model.layers import Branch, Node, Value

N = TypeVar("N", bound=Node)


@dataclass(frozen=True)
class Program:
    """Names the program that the fragments around it belong to."""

    name: str


class Cut:
    """Ends a program. Work on the host ends one too."""

    place = Place.HERE


CUT = Cut()

Steps = list[Fragment | HostWork | Program | Cut | Value]
"""The steps of a pass. In backward, an input stands for the steps that carry its gradient further back."""


@dataclass(frozen=True)
class GradientTerm:
    """A parameter's gradient is `factor * left @ right.T`; with no `right`, `left` is summed over tokens.

    For a projection with an adapter, the term is that of its frozen weight, as [out, in].
    """

    parameter: str
    left: Operand
    right: Operand | None = None
    factor: float = 1.0
    is_transposed: bool = False
    """Whether the parameter is stored as the transpose of that product."""
    adapter: tuple[str, str] | None = None
    """The paths of the A and the B that learn in the parameter's place."""


class Wiring:
    """The operand that holds each value of a branch on the device."""

    def __init__(
        self, spec: Spec, branch: Branch, layers: Sequence[int] = (0,), name_pattern: str = "{}"
    ) -> None:
        self.spec = spec
        self.branch = branch
        self.layers = layers
        self.name_pattern = name_pattern
        """Makes a program's name that of this branch's kernel."""
        self.operands = {branch.input: activation(spec, branch.input, LARGEST_HALF)}
        self.output_scale = scale_operand(spec, f"{branch.name}_scale", scale=Scale.OUTPUT)
        is_normalised = branch.norm or branch.follows_norm
        self.input_scale = None if is_normalised else scale_operand(spec, f"{branch.name}_input_scale")
        """What the host divided each token of the residual by to fit fp16, if the branch has no norm."""

    def gradient(self, value: Value, through: Node | None = None) -> Operand:
        """Gives the whole gradient, or the part that comes `through` one of the value's readers."""
        is_part = through is not None and len(self.branch.readers(value)) > 1
        return self.operands[value].gradient(f"_through_{through.result.name}" if through and is_part else "")


class Op(ABC, Generic[N]):
    """One node on the device. Gradients on the device all carry the branch's loss scale."""

    def __init__(self, node: N, wiring: Wiring) -> None:
        self.node = node
        self.wiring = wiring
        self.spec = wiring.spec

    @abstractmethod
    def result(self) -> Operand:
        """Gives its result's operand, with the limit that it needs itself. A reader may lower that."""

    @abstractmethod
    def forward(self) -> Steps:
        """Lists the steps that read `inputs` and write `output`."""

    @abstractmethod
    def backward(self) -> Steps:
        """Lists the steps that read `d_output` and write `d_inputs`, and then each of the node's inputs."""

    @abstractmethod
    def saves(self) -> list[Operand]:
        """Lists what its backward, and its gradient terms, read of the forward pass."""

    def largest_input(self, value: Value) -> float:
        return LARGEST_HALF

    def gather_gradient(self, value: Value) -> Steps:
        """Makes an input's whole gradient, once all that read it have run. Its first reader is asked."""
        shares = [self.wiring.gradient(value, node) for node in self.wiring.branch.readers(value)]
        return [partial(add_up, self.wiring.gradient(value), shares)] if len(shares) > 1 else []

    def gradient_terms(self) -> list[GradientTerm]:
        return []

    def cached(self) -> dict[Operand, Operand]:
        """Gives each state that it keeps in generation, and the value whose columns fill it."""
        return {}

    @property
    def inputs(self) -> list[Operand]:
        return [self.wiring.operands[value] for value in self.node.inputs]

    @property
    def output(self) -> Operand:
        return self.wiring.operands[self.node.result]

    @property
    def d_inputs(self) -> list[Operand]:
        return [self.wiring.gradient(value, through=self.node) for value in self.node.inputs]

    @property
    def d_output(self) -> Operand:
        return self.wiring.gradient(self.node.result)


def add_up(total: Operand, parts: list[Operand], scope: Scope) -> None:
    value = scope[parts[-1]]
    for part in reversed(parts[:-1]):
        value = scope.graph.add(scope[part], value)
    scope[total] = value
