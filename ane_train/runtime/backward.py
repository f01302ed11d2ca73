"""The backward pass over the layers. The residual's gradient stays on the host, unscaled, in fp32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np

from ane_train import native
from ane_train.kernels import Operand, Site
from ane_train.model.config import EMBEDDING
from ane_train.model.layers import Norm
from ane_train.runtime.forward import ForwardPass, gain_name
from ane_train.runtime.pipeline import Dispatcher
from ane_train.runtime.schedule import Cost, Schedule, Turns, conversion
from ane_train.runtime.streaming import WeightStream
from ane_train.runtime.surfaces import Region
from ane_train.runtime.weight_gradients import GradientWork, WeightGradients


class BackwardPass:
    """Adds to the gradients of `work`, starting from `d_features`."""

    def __init__(self, forward: ForwardPass, work: GradientWork) -> None:
        self._pipeline = pipeline = forward.pipeline
        self._forward = forward
        self._work = work
        self._config = pipeline.plan.spec.config
        self.d_features, self._d_residual, self._d_normalised = (pipeline.stream() for _ in range(3))
        self._norm_cost = Cost(normalised=self.d_features.size)
        self._layer_done: Callable[[int], None] | None = None

        self.schedule = Schedule(pipeline.counters)
        self.schedule.add("norms", self._final_norm, self._norm_cost)
        self._weights = WeightGradients(pipeline, self.schedule, work)
        self._add_layers()
        self._weights.finish()
        if EMBEDDING in work.gradients:
            self.schedule.add("embedding", self._embedding, Cost(moved=3 * self.d_features.nbytes))

    def turns(self, audit: bool, layer_done: Callable[[int], None] | None) -> Turns:
        """`layer_done` hears of layers whose gradients are complete, while earlier layers still run."""
        self._layer_done = layer_done
        return self.schedule.turns(audit)

    def _add_layers(self) -> None:
        plan = self._pipeline.plan
        learning = (site for site in plan.sites if site.plan.spec.backward)
        layers = [list(sites) for _, sites in groupby(learning, lambda site: site.layer)][::-1]
        # The last layer's saved values are still where the forward pass left them.
        repeats = [sites if index and plan.spec.recompute else [] for index, sites in enumerate(layers)]
        order = [site for again, sites in zip(repeats, layers, strict=True) for site in again + sites[::-1]]
        stream = WeightStream(self._pipeline, self.schedule, order, held=plan.sites)
        for again, sites in zip(repeats, layers, strict=True):
            if again:
                self._weights.collect()  # It reads the saved values of the layer above.
                self._forward.repeat(again, self.schedule, stream)
            for site in reversed(sites):
                self._add_branch(site, stream)

    def _final_norm(self) -> None:
        self._d_residual.fill(0)
        x = self._forward.residuals[-1]
        self._norm_backward(self._config.network.final_norm, None, self.d_features, x, self._d_residual)

    def _embedding(self) -> None:
        if (scale := self._config.network.embedding_scale) != 1:
            self._d_residual *= np.float32(scale)
        native.embed_backward(self._d_residual, self._forward.tokens, self._work.gradients[EMBEDDING])

    def _norm_backward(
        self, norm: Norm, layer: int | None, dy: np.ndarray, x: np.ndarray, dx: np.ndarray
    ) -> None:
        """Adds to dx. The last norm to run forward must have been this one."""
        forward, d_gain = self._forward, self._work.gradients.get(gain_name(norm, layer))
        native.rmsnorm_backward(dy, x, forward.gain(norm, layer), forward.inverse_rms, dx, d_gain)

    def _add_branch(self, site: Site, stream: WeightStream) -> None:
        (number, layer, plan), schedule, scales = site, self.schedule, self._work.scales.loss
        x, norm, factor = self._forward.residuals[number], plan.branch.norm, self._config.residual_scale
        incoming = self._pipeline.workspace.home(plan.output.gradient(), layer)
        d_output = (
            self._add_post_norm(site, plan.branch.post_norm) if plan.branch.post_norm else self._d_residual
        )

        def feed() -> None:
            scales.see(number, incoming.write(d_output, scales.values[number] * factor))

        def read(operand: Operand, region: Region, base: np.ndarray | None) -> None:
            scales.watch(number, operand, region.read(self._d_normalised, 1 / scales.values[number], base))

        schedule.add("staging", feed, conversion(incoming.nbytes))
        dispatcher = Dispatcher(self._pipeline, schedule, layer, stream.next_branch())
        dispatcher.start(plan.backward)

        normalised = self._weights.begin(site, d_output, factor)
        # The layer that had the queue's operands before this one now has all of its products done.
        above = layer + self._pipeline.plan.spec.queued_layers
        if plan.branch == self._config.network.layers[layer][0] and above < self._config.num_hidden_layers:
            schedule.add("reduce", partial(self._announce, above))
        schedule.add("norms", partial(self._forward.normalise, norm, layer, x, normalised), self._norm_cost)
        dispatcher.finish()

        dispatcher.audit(scales, number, but_for=plan.input_gradients)
        for index, operand in enumerate(plan.input_gradients):
            region, base = (
                self._pipeline.workspace.home(operand, layer),
                self._d_normalised if index else None,
            )
            schedule.add(
                "staging", partial(read, operand, region, base), conversion(region.nbytes, index > 0)
            )
        self._weights.start_on_device()
        through_norm = partial(self._norm_backward, norm, layer, self._d_normalised, x, self._d_residual)
        schedule.add("norms", through_norm, self._norm_cost)

    def _add_post_norm(self, site: Site, norm: Norm) -> np.ndarray:
        """Gives the array that will hold the gradient of the branch's output, before that norm."""
        number, layer, plan = site
        saved, scales = self._pipeline.workspace.home(plan.output, layer), self._work.scales.output
        # Both are free here: the final norm has used the first, and the branch has yet to fill the second.
        d_output, output = self.d_features, self._d_normalised

        def run() -> None:
            saved.read(output, 1 / scales.values[number])
            self._forward.normalise(norm, layer, output, d_output)
            d_output.fill(0)
            self._norm_backward(norm, layer, self._d_residual, output, d_output)

        self.schedule.add(
            "norms", run, Cost(saved.nbytes, moved=5 * saved.nbytes, normalised=2 * output.size)
        )
        return d_output

    def _announce(self, layer: int) -> None:
        if self._layer_done:
            self._layer_done(layer)
