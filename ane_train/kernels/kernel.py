"""A kernel is a group of stages that runs as one dispatch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train import mil
from ane_train.device.base import fingerprint
from ane_train.kernels.ports import Operand, Ports, Role, packed_port, separate_ports
from ane_train.kernels.recipe import Recipe
from ane_train.kernels.scope import LayerWeights, Scope

Stage = Callable[[Scope], None]


@dataclass(frozen=True)
class Kernel:
    name: str
    recipe: Recipe
    stages: Sequence[Stage]
    inputs: Ports
    outputs: Ports
    packed: bool
    baked: Mapping[str, Operand]
    """The parameters that are constants of its program. With none, all layers share one program."""

    def graph(self, function: str = "main", weights: LayerWeights | None = None) -> mil.Graph:
        """Without `weights`, baked parameters are zeros: enough to read the text or check the rules."""
        graph = mil.Graph(function)
        scope = Scope(self.recipe, graph, self.inputs, (weights or self._zeros) if self.baked else None)
        for stage in self.stages:
            stage(scope)
        for port, kind in self.outputs.types.items():
            values = [
                graph.reshape(scope.produced[name], (1, slot.rows // kind.shape[2], *kind.shape[2:]))
                for name, slot in self.outputs.slots.items()
                if slot.port == port
            ]
            graph.output(port, graph.concat(values, axis=1))
        return graph

    def source(self, weights: LayerWeights | None = None) -> mil.Source:
        return mil.build(self.graph(weights=weights))

    @cached_property
    def digest(self) -> str:
        """Tells its program from any other, but for the values of baked weights."""
        return fingerprint(self.source())

    def _zeros(self, name: str) -> np.ndarray:
        return np.zeros((self.baked[name].rows, self.baked[name].columns), np.float32)


def make_kernels(
    recipe: Recipe,
    groups: Mapping[str, Sequence[Stage]],
    host_reads: Collection[str],
    never_packed: Collection[str] = (),
) -> dict[str, Kernel]:
    """A kernel for each group. It returns those of its values that another kernel, or the host, reads."""
    traces = {name: _trace(recipe, stages) for name, stages in groups.items()}
    wanted = set(host_reads).union(*(trace.needed for trace in traces.values()))
    kernels = {}
    for name, trace in traces.items():
        baked = {key: operand for key, operand in trace.needed.items() if _is_baked(recipe, operand)}
        inputs = [operand for key, operand in trace.needed.items() if key not in baked]
        outputs = [
            Operand(key, Role.ACTIVATION, v.shape) for key, v in trace.produced.items() if key in wanted
        ]
        packed = recipe.weights == "packed" and name not in never_packed
        if packed:
            ports = packed_port(inputs, "i", recipe.tokens), packed_port(outputs, "o", recipe.tokens)
        else:
            ports = separate_ports(inputs, "i"), separate_ports(outputs, "o")
        kernels[name] = Kernel(name, recipe, groups[name], *ports, packed, baked)
    return kernels


def _trace(recipe: Recipe, stages: Sequence[Stage]) -> Scope:
    scope = Scope(recipe, mil.Graph())
    for stage in stages:
        stage(scope)
    return scope


def _is_baked(recipe: Recipe, operand: Operand) -> bool:
    in_layer = operand.role is Role.PARAMETER and operand.name != "classifier"
    return recipe.weights == "baked" and in_layer and ".lora_" not in operand.name
