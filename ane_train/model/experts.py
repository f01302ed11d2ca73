"""A mixture of experts: the node that sends each token through a few of many feed-forward networks."""

from __future__ import annotations

from dataclasses import dataclass

from ane_train.model.layers import RESIDUAL, Branch, LayerBuilder, Node, Norm, Parameter, ParameterKind, Value

EXPERTS = "experts"
"""The name of their branch, and the target by which LoRA adapts the routed ones."""


@dataclass(frozen=True)
class Router:
    """Gives each expert a probability, softmax(factor * weight @ x), and chooses the `top_k` likeliest."""

    module: str
    top_k: int
    renormalises: bool = True
    """Whether the chosen experts' probabilities are divided by their sum."""
    norm: Norm | None = None
    """Its own norm of the residual. With none, it reads what the experts read."""
    factor: float = 1.0
    expert_scales: str | None = None
    """The path of a learned factor for each expert's result."""

    @property
    def path(self) -> str:
        return f"{self.module}.weight"


@dataclass(frozen=True)
class Experts(Node):
    """Adds up the GLUs that the router chooses for each token, each times its probability.

    It reads the residual itself, through `norm`, and ends its branch. A second input is the result of the
    shared expert, which every token takes and the branch's other nodes describe.
    """

    module: str
    count: int
    width: int
    """The hidden width of one expert."""
    activation: str
    norm: Norm
    router: Router
    routed_norm: Norm | None = None
    shared_norm: Norm | None = None
    """These two normalise the routed experts' sum and the shared expert's result, before those are added."""
    shared_gate: str | None = None
    """The path of a weight with one row, whose sigmoid multiplies the shared expert's result."""
    ends_branch = True

    @property
    def shared(self) -> Value | None:
        return self.inputs[1] if len(self.inputs) > 1 else None

    @property
    def stacks(self) -> dict[str, tuple[int, int, int]]:
        """The shapes of its two weights by path: each expert's gate above its up, and then its down."""
        outer = self.result.width
        return {
            f"{self.module}.gate_up_proj": (self.count, 2 * self.width, outer),
            f"{self.module}.down_proj": (self.count, outer, self.width),
        }

    @property
    def adapter_modules(self) -> dict[str, str]:
        """The module under which PEFT keeps each stack's adapter. It wraps the first, and then that again."""
        return dict(zip(self.stacks, (f"{self.module}.base_layer", self.module), strict=True))

    @property
    def routing_weights(self) -> list[str]:
        """The paths of its small matrices, which decide too much to be rounded."""
        return [self.router.path, *filter(None, [self.shared_gate])]

    @property
    def values_per_expert(self) -> int:
        return 3 * self.width * self.result.width

    def parameters(self) -> list[Parameter]:
        outer, router = self.result.width, self.router
        shapes: dict[str, tuple[int, ...]] = {router.path: (self.count, outer), **self.stacks}
        if self.shared_gate:
            shapes[self.shared_gate] = (1, outer)
        found = [Parameter(path, shape, ParameterKind.WEIGHT) for path, shape in shapes.items()]
        if router.expert_scales:
            found.append(Parameter(router.expert_scales, (self.count,), ParameterKind.NORM_WEIGHT, start=1.0))
        for norm in filter(None, (self.norm, router.norm, self.routed_norm, self.shared_norm)):
            found += norm.parameters(outer)
        return found


def experts_of(branch: Branch) -> Experts | None:
    last = branch.nodes[-1]
    return last if isinstance(last, Experts) else None


def mixing(x: Value, shared: Value | None = None) -> tuple[tuple[Value, ...], Value]:
    """Gives the inputs and the result for the `Experts` of the branch whose input is x."""
    return (Value(RESIDUAL, x.width), *filter(None, [shared])), Value("mixed", x.width)


def shared_expert(b: LayerBuilder, module: str, x: Value, width: int, activation: str) -> Value:
    """Adds the feed-forward network that every token takes, and gives its result."""
    gate, up = (b.linear(f"{module}.{name}_proj", x, width) for name in ("gate", "up"))
    return b.linear(f"{module}.down_proj", b.glu(gate, up, activation), x.width)
