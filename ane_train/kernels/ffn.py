"""The stages of the SwiGLU block, forward and backward."""

from __future__ import annotations

from ane_train.kernels.scope import Scope
from ane_train.mil import Value


def swiglu(scope: Scope) -> None:
    """`hidden` carries the block's gain, which also keeps this product of two projections inside fp16."""
    graph = scope.graph
    scope["gate"] = gate = scope.linear("gate_proj", scope["ffn_in"])
    scope["up"] = up = scope.linear("up_proj", scope["ffn_in"])
    scope["hidden"] = graph.mul(
        graph.mul(gate, _sigmoid(scope, gate)), graph.mul(up, scope.level("ffn_gain"))
    )


def project_hidden(scope: Scope) -> None:
    scope["ffn_out"] = scope.linear("down_proj", scope["hidden"], boost=1)


def project_hidden_backward(scope: Scope) -> None:
    scope["d_hidden"] = scope.linear_backward("down_proj", scope["d_ffn_out"])


def silu_backward(scope: Scope) -> None:
    graph, gate, d_hidden = scope.graph, scope["gate"], scope["d_hidden"]
    sigmoid = _sigmoid(scope, gate)
    silu = graph.mul(gate, sigmoid)
    slope = graph.add(sigmoid, graph.mul(silu, graph.sub(1.0, sigmoid)))
    scope["d_gate"] = graph.mul(d_hidden, graph.mul(scope["up"], slope))
    scope["d_up"] = graph.mul(d_hidden, silu)


def project_gate_up_backward(scope: Scope) -> None:
    through_gate = scope.linear_backward("gate_proj", scope["d_gate"])
    scope["d_ffn_in"] = scope.graph.add(through_gate, scope.linear_backward("up_proj", scope["d_up"]))


def _sigmoid(scope: Scope, x: Value) -> Value:
    """From `exp` by default: the hardware's own sigmoid is a coarse table that spoils gradients."""
    graph = scope.graph
    if scope.recipe.activation == "sigmoid":
        return graph.sigmoid(x)
    return graph.real_div(1.0, graph.add(graph.exp(graph.mul(x, -1.0)), 1.0))
