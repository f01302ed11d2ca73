"""Runs a prompt on the GPU, and hands its keys, values and states to the Neural Engine's decoder."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from ane_train.gpu import gpu_errors, network
from ane_train.gpu.scope import Scope
from ane_train.gpu.sequences import Rows, State
from ane_train.gpu.weights import GpuWeights, weights_like
from ane_train.inference.decoder import Decoder
from ane_train.inference.slots import History
from ane_train.kernels.ops.delta_rule import DeltaState
from ane_train.model import Model
from ane_train.model.layers import Branch, DeltaRule


class GpuPrefill:
    """Computes with the weights that the decoder has, however those are rounded."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights: GpuWeights | None = None

    def fill(self, decoder: Decoder, history: History) -> None:
        """Puts the keys and values of a whole sequence into its slots of the decoder's cache."""
        spec, count = decoder.plan.spec, len(history.tokens)
        self._weights = self._weights or weights_like(self._model, spec, holds=not spec.offloads)
        states: dict[int, State] = {}
        rows = Rows(np.arange(count)[None], np.full((1, count), history.is_long), states=states)
        largest_outputs = []
        with gpu_errors():
            self._weights.prepare()
            branches = network.run_layers(Scope(self._weights, rows), np.array([history.tokens]))
            for done, sublayer in zip(branches, decoder.plan.sublayers, strict=True):
                layer, branch = sublayer.layer, done.branch
                made = {state: done.values[each.name][0] for state, each in sublayer.plan.cached.items()}
                output = done.values[branch.output.name]
                if branch.bias:  # The host adds that.
                    output = output - done.scope.parameter(branch.bias)
                mx.eval(done.sent, made, peak := mx.abs(output).max())
                largest_outputs.append(float(peak))
                for state, values in made.items():
                    decoder.store(history, state, layer, np.ascontiguousarray(np.asarray(values).T))
                if branch.is_recurrent:
                    decoder.states[layer] = {count: _on_host(branch, states.pop(layer))}
        decoder.note_outputs(largest_outputs)


def _on_host(branch: Branch, state: State) -> np.ndarray | DeltaState:
    tail, *matrices = (np.array(each[0]) for each in state)
    for node in branch.nodes:
        if isinstance(node, DeltaRule):
            return DeltaState(*map(np.ascontiguousarray, (matrices[0].reshape(-1, node.key_size), tail.T)))
    return tail.T
