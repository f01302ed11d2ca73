"""The backward pass over the layers. The residual's gradient stays on the host, unscaled, in fp32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np

from ane_train.kernels import Sublayer
from ane_train.model.experts import experts_of
from ane_train.model.layers import LAYER_INPUT, Norm
from ane_train.runtime.device_model import Dispatcher
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.norms import Handover
from ane_train.runtime.schedule import Cost, Schedule, Task, conversion
from ane_train.runtime.streaming import WeightStream
from ane_train.runtime.surfaces import Locks, Region
from ane_train.runtime.weight_gradients import GradientWork, WeightGradients


class BackwardPass:
    """Adds to the gradients of `work`, starting from `d_features`."""

    def __init__(self, forward: ForwardPass, work: GradientWork) -> None:
        self._device_model = device_model = forward.device_model
        self._forward = forward
        self._work = work
        self._config = device_model.plan.spec.config
        self.d_features, self._d_residual = device_model.stream(), device_model.stream()
        self._spare: np.ndarray | None = None
        self._layer_done: Callable[[int], None] | None = None

        self.schedule = Schedule(device_model.counters)
        device_model.host.learn(work.gradients, work.scales.loss, self._d_residual)
        if device_model.host.value_gradients:
            self.schedule.add("staging", device_model.host.clear_gradients)
        self._add_final_norm()
        self._weights = WeightGradients(device_model, self.schedule, work)
        self._add_layers()
        self._weights.collect()
        # The layers' products may run on. The head's read the features, and may write the embedding's.
        self.schedule.add("dw_wait", work.wait_for_table, awaits=work.table_slots)
        if device_model.host.stem.learns(work.gradients):
            self.schedule.add("embedding", self._stem, device_model.host.stem.cost(backward=True))

    def task(self, audit: bool, layer_done: Callable[[int], None] | None) -> Task:
        """Gives the pass as a task.

        `layer_done` hears of layers whose gradients are complete, while earlier layers still run.
        """
        self._layer_done = layer_done
        return self.schedule.task(audit)

    def _add_layers(self) -> None:
        plan = self._device_model.plan
        learning = (sublayer for sublayer in plan.sublayers if sublayer.plan.spec.backward)
        layers = [list(sublayers) for _, sublayers in groupby(learning, lambda sublayer: sublayer.layer)][
            ::-1
        ]
        # The last layer's saved values are still where the forward pass left them.
        repeats = [
            sublayers if index and plan.spec.recompute else [] for index, sublayers in enumerate(layers)
        ]
        order = [
            sublayer
            for again, sublayers in zip(repeats, layers, strict=True)
            for sublayer in again + sublayers[::-1]
        ]
        stream = WeightStream(self._device_model, self.schedule, order, held=plan.sublayers)
        fed = False
        for again, sublayers in zip(repeats, layers, strict=True):
            if again:
                self._weights.collect()  # It reads the saved values of the layer above.
                self._forward.repeat(again, self.schedule, stream)
            for sublayer in reversed(sublayers):
                self._add_branch(sublayer, stream, fed)
                fed = self._add_norm(sublayer)

    def _add_final_norm(self) -> None:
        norm = self._device_model.norm_before(len(self._device_model.plan.sublayers))
        x, inverse_rms = self._forward.residuals[-1], self._forward.inverse_rms[-2]

        def run() -> None:
            self._d_residual.fill(0)
            norm.backward(self.d_features, x, inverse_rms, self._d_residual, self._work.gradients)

        self.schedule.add("norms", run, Cost(moved=norm.extra_bytes, normalised=x.size))

    def _stem(self) -> None:
        host, forward, gradients = self._device_model.host, self._forward, self._work.gradients
        if inputs := host.stem.layer_inputs:
            d_values = host.value_gradients[LAYER_INPUT]
            inputs.backward(forward.tokens, forward.residuals[0], d_values, self._d_residual, gradients)
        host.stem.backward(forward.tokens, self._device_model.positions, self._d_residual, gradients)

    def _add_branch(self, sublayer: Sublayer, stream: WeightStream, is_fed: bool) -> None:
        """Schedules a branch's backward as far as its input's gradient.

        `is_fed` says that its output's gradient is staged already.
        """
        (number, layer, plan), schedule, scales = sublayer, self.schedule, self._work.scales.loss
        factor = plan.branch.factor
        if plan.branch.scalar:
            scale = partial(self._forward.times_scalar, sublayer, self._d_residual)
            schedule.add("norms", scale, Cost(moved=2 * self._d_residual.nbytes))
        d_output = (
            self._add_post_norm(sublayer, plan.branch.post_norm)
            if plan.branch.post_norm
            else self._d_residual
        )

        def feed(incoming: Region) -> None:
            scales.see(number, incoming.write(d_output, scales.values[number] * factor))

        if experts_of(plan.branch):
            self._device_model.host.d_outputs[number] = d_output
        elif not is_fed:
            incoming = self._device_model.workspace.home(plan.output.gradient(), layer)
            schedule.add("staging", partial(feed, incoming), conversion(incoming.nbytes))
        dispatcher = Dispatcher(self._device_model, schedule, sublayer, stream.next_branch())
        dispatcher.start(plan.backward)

        self._weights.begin(sublayer)
        if not is_fed and (copy := self._weights.output_gradient(sublayer)) is not None:
            keep = partial(np.multiply, d_output, np.float32(factor), copy)
            schedule.add("staging", keep, Cost(moved=2 * copy.nbytes))
        # The layer that had the queue's operands before this one ends with its first branch's products.
        above = layer + self._device_model.plan.spec.queued_layers
        if plan.branch == self._config.network.layers[layer][0] and above < self._config.num_hidden_layers:
            first = next(each for each in self._device_model.plan.sublayers if each.layer == above)
            self._weights.wait_for_queue(first)
            schedule.add("reduce", partial(self._announce, above))
        dispatcher.finish()
        dispatcher.audit(scales, number, but_for=plan.input_gradients)
        self._weights.start_on_device()

    def _add_norm(self, sublayer: Sublayer) -> bool:
        """Takes the gradient through the branch's norm, and says whether the branch below is then fed too."""
        number, layer, plan = sublayer
        forward, scales, home = self._forward, self._work.scales.loss, self._device_model.workspace.home
        norm, below = plan.branch.norm, self._device_model.plan.sublayers[number - 1]
        if not plan.input_gradients:  # Its experts have added theirs already.
            return False
        if plan.branch.follows_norm:
            self._add_norm_before(sublayer)
            return False
        if not norm:
            self._add_plain_input(sublayer)
            return False
        is_direct = not (
            below.plan.branch.post_norm or below.plan.branch.scalar or experts_of(below.plan.branch)
        )
        feeds = number > 0 and below.plan.spec.backward and is_direct
        incoming = home(below.plan.output.gradient(), below.layer) if feeds else None
        copy = self._weights.output_gradient(below) if feeds else None
        parts = [home(operand, layer) for operand in plan.input_gradients]
        x, dx, normalised = (
            forward.residuals[number],
            self._d_residual,
            self._weights.normalised_input(sublayer),
        )
        host_norm, factor = self._device_model.host.norm(norm, sublayer), below.plan.branch.factor
        locks, halves = Locks(parts, [incoming] if incoming else []), [part.values for part in parts]

        def run() -> None:
            staged = incoming.values if incoming else None
            handover = Handover(staged, scales.values[number - 1] * factor, normalised, copy, factor)
            with locks:
                peak, fed = host_norm.backward_from_device(
                    halves,
                    1 / scales.values[number],
                    x,
                    forward.inverse_rms[number],
                    dx,
                    self._work.gradients,
                    handover,
                )
            scales.watch(number, plan.input_gradients[0], peak)
            if incoming:
                scales.see(number - 1, fed)

        staged = sum(region.nbytes for region in (*parts, incoming) if region)
        moved = staged + sum(each.nbytes for each in (normalised, copy) if each is not None)
        self.schedule.add("norms", run, Cost(staged, moved + host_norm.extra_bytes, normalised=x.size))
        return feeds

    def _add_norm_before(self, sublayer: Sublayer) -> None:
        """Adds a branch's input gradient to the residual's, and takes the sum back through its norm."""
        (number, layer, plan), scales = sublayer, self._work.scales.loss
        parts = {each: self._device_model.workspace.home(each, layer) for each in plan.input_gradients}
        x, inverse_rms = self._forward.residuals[number], self._forward.inverse_rms[number]
        norm, copy = self._device_model.norm_before(number), self._weights.normalised_input(sublayer)
        dx, dy = self._d_residual, self.d_features  # The final norm is done with the second.

        def run() -> None:
            total = dx
            for operand, part in parts.items():
                scales.watch(number, operand, part.read(dy, 1 / scales.values[number], total))
                total = dy
            dx.fill(0)
            norm.backward(dy, x, inverse_rms, dx, self._work.gradients)
            if copy is not None:
                norm.forward(x, inverse_rms, copy)

        cost, passes = (
            conversion(sum(part.nbytes for part in parts.values()), adding=True),
            1 if copy is None else 2,
        )
        moved = cost.moved + passes * norm.extra_bytes
        self.schedule.add("norms", run, cost._replace(moved=moved, normalised=passes * x.size))

    def _add_plain_input(self, sublayer: Sublayer) -> None:
        """Adds a branch's input gradient to the residual's, where it has no norm for `_add_norm` to undo."""
        (number, layer, plan), scales, dx = sublayer, self._work.scales.loss, self._d_residual
        parts = {each: self._device_model.workspace.home(each, layer) for each in plan.input_gradients}
        x, copy = self._forward.residuals[number], self._weights.normalised_input(sublayer)

        def run() -> None:
            for operand, part in parts.items():
                scales.watch(number, operand, part.read(dx, 1 / scales.values[number], dx))
            if copy is not None:
                copy[...] = x

        self.schedule.add(
            "staging", run, conversion(sum(part.nbytes for part in parts.values()), adding=True)
        )

    def _add_post_norm(self, sublayer: Sublayer, norm: Norm) -> np.ndarray:
        """Gives the array that will hold the gradient of the branch's output, before that norm."""
        number, layer, plan = sublayer
        saved = self._device_model.workspace.home(plan.output, layer)
        if self._spare is None:
            self._spare = self._device_model.stream()
        d_output, output = self.d_features, self._spare  # The final norm is done with the first.
        host_norm, inverse_rms = self._device_model.host.norm(norm, sublayer), self._forward.inverse_rms[-1]

        def run() -> None:
            self._device_model.host.read_output(number, saved, output)
            host_norm.forward(output, inverse_rms, d_output)
            d_output.fill(0)
            host_norm.backward(self._d_residual, output, inverse_rms, d_output, self._work.gradients)

        moved = 5 * saved.nbytes + 2 * host_norm.extra_bytes
        self.schedule.add("norms", run, Cost(saved.nbytes, moved, normalised=2 * output.size))
        return d_output

    def _announce(self, layer: int) -> None:
        if self._layer_done:
            self._layer_done(layer)
