"""The forward pass. The residual stream stays on the host in fp32; the branches run on the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from ane_train.device import Surface
from ane_train.kernels import Operand, Positions, Role, Scale, Sublayer
from ane_train.kernels.operands import ALARM, LARGEST_HALF
from ane_train.kernels.ops.norm import LARGEST_SQUARE_SUM, ResidualNorm
from ane_train.model.layers import Branch
from ane_train.runtime.device_model import DeviceModel, Dispatcher
from ane_train.runtime.norms import HostNorm
from ane_train.runtime.scales import DynamicScales
from ane_train.runtime.schedule import Cost, Schedule, Task, conversion
from ane_train.runtime.streaming import WeightStream
from ane_train.runtime.surfaces import Region, ScaleInput
from ane_train.runtime.update_order import can_overlap_update

PLAIN_PEAK = 1024.0
"""The most that a residual with no norm may be on the device, and the most that it is scaled by."""

LEAST_PLAIN_PEAK = 8.0
"""A smaller token is raised to about this, where a norm would put it. An embedding may be 100 times less."""


class ForwardPass:
    """Turns `tokens` into `features`, the head's input, [width, tokens]."""

    def __init__(self, device_model: DeviceModel, output_scales: DynamicScales) -> None:
        plan, memory = device_model.plan, device_model.memory
        self.device_model = device_model
        self._scales = output_scales
        self.tokens = memory.full((plan.spec.tokens,), dtype=np.int32)
        self.inverse_rms = memory.full((len(plan.sublayers) + 2, plan.spec.tokens))
        """What a norm's backward needs: of each residual, and last of the latest post-norm's input."""
        self.features = device_model.stream()
        self.residuals = self._make_residuals()
        """The input of each branch and of the final norm. Only those that backward needs are kept apart.

        Where a branch follows a norm, this is that norm's input.
        """
        follows_norm = any(sublayer.plan.branch.follows_norm for sublayer in plan.sublayers)
        self._normalised = device_model.stream() if follows_norm else self.features
        """The residual of the running branch, if that follows a norm."""
        device_model.host.follow(self.residuals, output_scales)
        self.square_spread = 0.0
        """The largest ratio between two tokens' sums of squares, if norms run on the device."""
        self._update: Task = iter(())

        self.schedule = Schedule(device_model.counters)
        self._add_position_inputs()
        stream = WeightStream(device_model, self.schedule, plan.sublayers)
        self.schedule.add("embedding", self._embed, device_model.host.stem.cost())
        for before, sublayer in zip([None, *plan.sublayers], plan.sublayers, strict=False):
            dispatcher = self._add_branch(before, sublayer, self.schedule, stream)
            # The scan runs beside the next branch's kernels, unless these write the very surface.
            if before and before.plan.watched != sublayer.plan.watched:
                self._watch_last_input(before)
            if can_overlap_update(plan.spec):
                self.schedule.add("update", lambda: next(self._update, None))
            dispatcher.finish()
            following = plan.sublayers[sublayer.number + 1 : sublayer.number + 2]
            if all(each.plan.watched == sublayer.plan.watched for each in following):
                self._watch_last_input(sublayer)
            dispatcher.audit(
                self._scales, sublayer.number, but_for=[sublayer.plan.output, sublayer.plan.watched]
            )
        self._add_final_norm(plan.sublayers[-1])

    def place(self, positions: Positions) -> None:
        """Says where the next passes' columns lie in their sequence."""
        self.device_model.positions = positions

    def task(self, audit: bool = False, update: Task | None = None) -> Task:
        """Gives the pass as a task. An `update` of the weights goes on by one share beside each branch."""
        self._update = update or iter(())
        self._scales.clear()
        self.square_spread = 0.0
        return self.schedule.task(audit)

    def repeat(self, sublayers: Sequence[Sublayer], schedule: Schedule, stream: WeightStream) -> None:
        """Adds one layer's branches to the backward pass, which has kept only that layer's input."""
        for before, sublayer in zip([None, *sublayers], sublayers, strict=False):
            self._add_branch(before, sublayer, schedule, stream, is_repeat=True).finish()

    def times_scalar(self, sublayer: Sublayer, stream: np.ndarray) -> None:
        """Multiplies the residual after a branch, or its gradient, by that branch's learned scalar."""
        assert sublayer.plan.branch.scalar
        stream *= self.device_model.weights.on_host(sublayer.parameter_name(sublayer.plan.branch.scalar))

    def _make_residuals(self) -> list[np.ndarray]:
        device_model, sublayers = self.device_model, self.device_model.plan.sublayers
        residuals = [device_model.stream()]
        # With recomputation, all layers share those between their own branches.
        between: dict[str, np.ndarray] = defaultdict(device_model.stream)
        for sublayer, following in zip_longest(sublayers, sublayers[1:]):
            if not sublayer.plan.spec.backward:
                residuals.append(residuals[-1])
            elif device_model.plan.spec.recompute and following and following.layer == sublayer.layer:
                residuals.append(between[sublayer.plan.branch.name])
            else:
                residuals.append(device_model.stream())
        return residuals

    def _add_position_inputs(self) -> None:
        """Schedules the inputs that depend on positions, such as masks.

        Each is worked out once. Only packed programs need a copy of it for every layer.
        """
        device_model = self.device_model
        homes: dict[Operand, dict[Surface, Region]] = defaultdict(dict)
        for operand, layer in device_model.plan.operands(Role.ACTIVATION):
            if operand.from_positions:
                region = device_model.workspace.home(operand, layer)
                homes[operand][region.surface] = region

        def write(operand: Operand) -> None:
            assert operand.from_positions
            values = np.asarray(operand.from_positions(device_model.positions), np.float32)
            for region in homes[operand].values():
                region.write(values.reshape(region.values.shape))

        for operand, regions in homes.items():
            cost = conversion(sum(region.nbytes for region in regions.values()))
            self.schedule.add("staging", partial(write, operand), cost)

    def _embed(self) -> None:
        self.device_model.host.stem.forward(self.tokens, self.device_model.positions, self.residuals[0])

    def _add_final_norm(self, last: Sublayer) -> None:
        norm = self.device_model.norm_before(last.number + 1)
        run, cost = self._residual_norm(last, last.number + 1, norm, self.features, self.schedule)
        self.schedule.add("norms", run, cost)

    def _add_branch(
        self,
        before: Sublayer | None,
        sublayer: Sublayer,
        schedule: Schedule,
        stream: WeightStream,
        is_repeat: bool = False,
    ) -> Dispatcher:
        """Schedules a branch up to the start of its kernels.

        It begins with the output of the branch `before`, or else with its own residual.
        """
        number, layer, plan = sublayer
        scale_input = ScaleInput(self.device_model.workspace.home(plan.output_scale, layer))
        if before and (plan.device_norm or plan.input_scale):
            self._add_result(before, schedule)
        if plan.device_norm:
            feed, cost = self._scaled_feed(sublayer, plan.device_norm), Cost(normalised=self.features.size)
        elif plan.input_scale:
            feed, cost = (
                self._plain_feed(sublayer, plan.input_scale),
                Cost(moved=11 * self.features.nbytes // 2),
            )
        elif plan.branch.follows_norm:
            feed, cost = self._normalised_feed(before, sublayer, schedule)
        else:
            feed, cost = self._feed(before, sublayer, schedule)

        def begin() -> None:
            scale_input.set(self._scales.values[number])
            feed()

        staged = self.device_model.workspace.home(plan.output, layer).nbytes
        dispatcher = Dispatcher(self.device_model, schedule, sublayer, stream.next_branch(), is_repeat)
        schedule.add("norms", begin, cost._replace(staged=cost.staged + staged))
        dispatcher.start(plan.forward)
        return dispatcher

    def _watch_last_input(self, sublayer: Sublayer) -> None:
        """Schedules a check for overflow in the input of a branch's last projection.

        From M4 on a matmul reads an inf as 65,536, so small weights would hide it from the output.
        """
        (number, layer, plan), scales = sublayer, self._scales
        operand, region = plan.watched, self.device_model.workspace.home(plan.watched, layer)

        def watch() -> None:
            scales.watch(number, operand, peak := region.peak())
            if operand.scale is not Scale.OUTPUT:  # The kernel goes on to scale it.
                scales.see(number, peak * scales.values[number] * ALARM / LARGEST_HALF)

        self.schedule.add("staging", watch, Cost(region.nbytes, moved=region.nbytes))

    def _residual_norm(
        self, before: Sublayer | None, number: int, norm: HostNorm, out: np.ndarray, schedule: Schedule
    ) -> tuple[Callable[[], float], Cost]:
        """Normalises that residual into `out`, and gives the peak there.

        The same pass makes the residual from the output of the branch `before`, if nothing else follows that.
        """
        y, inverse_rms, scales = self.residuals[number], self.inverse_rms[number], self._scales
        if before and not _is_plain_sum(before.plan.branch):
            self._add_result(before, schedule)
            before = None

        cost = Cost(moved=norm.extra_bytes, normalised=y.size)
        if not before:
            return partial(norm.forward, y, inverse_rms, out), cost
        x, output = (
            self.residuals[number - 1],
            self.device_model.workspace.home(before.plan.output, before.layer),
        )
        factor = before.plan.branch.factor

        def add_and_normalise() -> float:
            scale = factor / scales.values[number - 1]
            with output.surface.locked(write=False):
                added, peak = norm.add_and_forward(x, output.values, scale, y, inverse_rms, out)
            scales.see(number - 1, added)
            return peak

        return add_and_normalise, cost._replace(staged=output.nbytes, moved=cost.moved + 3 * output.nbytes)

    def _add_result(self, sublayer: Sublayer, schedule: Schedule) -> None:
        """Adds the branch's output to the residual stream."""
        (number, layer, plan), scales = sublayer, self._scales
        x, y = self.residuals[number : number + 2]
        output, branch = self.device_model.workspace.home(plan.output, layer), plan.branch
        if branch.follows_norm:
            x = self._normalised

        def add() -> None:
            scales.see(number, output.read(y, branch.factor / scales.values[number], x))

        def normalise_and_add(norm: HostNorm) -> None:
            result = self.features if y is x else y  # `features` is free until the final norm.
            scales.see(number, self.device_model.host.read_output(number, output, result))
            norm.forward(result, self.inverse_rms[-1], result)
            np.add(x, result, out=y)

        def add_bias(name: str) -> None:
            np.add(y, branch.factor * self.device_model.weights.on_host(name)[:, None], out=y)

        if branch.post_norm:
            norm = self.device_model.host.norm(branch.post_norm, sublayer)
            cost = Cost(output.nbytes, moved=9 * output.nbytes + norm.extra_bytes, normalised=x.size)
            schedule.add("norms", partial(normalise_and_add, norm), cost)
        else:
            schedule.add("staging", add, conversion(output.nbytes, adding=True))
        if branch.bias:
            schedule.add(
                "norms", partial(add_bias, sublayer.parameter_name(branch.bias)), Cost(moved=2 * y.nbytes)
            )
        if branch.scalar:
            schedule.add("norms", partial(self.times_scalar, sublayer, y), Cost(moved=2 * y.nbytes))

    def _feed(
        self, before: Sublayer | None, sublayer: Sublayer, schedule: Schedule
    ) -> tuple[Callable[[], None], Cost]:
        number, layer, plan = sublayer
        region = self.device_model.workspace.home(plan.input, layer)
        assert plan.branch.norm
        norm = self.device_model.host.norm(plan.branch.norm, sublayer)
        normalise, cost = self._residual_norm(before, number, norm, region.values, schedule)

        def write() -> None:
            with region.surface.locked(write=True):
                self._scales.watch(number, plan.input, normalise())

        return write, cost

    def _normalised_feed(
        self, before: Sublayer | None, sublayer: Sublayer, schedule: Schedule
    ) -> tuple[Callable[[], None], Cost]:
        """Gives the action that runs the norm which a branch follows, and stages its result."""
        number, layer, plan = sublayer
        region, norm = (
            self.device_model.workspace.home(plan.input, layer),
            self.device_model.norm_before(number),
        )
        normalise, cost = self._residual_norm(before, number, norm, self._normalised, schedule)

        def write() -> None:
            normalise()
            self._scales.watch(number, plan.input, region.write(self._normalised))

        return write, cost._replace(moved=cost.moved + 3 * region.nbytes)

    def _plain_feed(self, sublayer: Sublayer, input_scale: Operand) -> Callable[[], None]:
        """Gives the action that stages the residual for a branch with no norm.

        Large and small tokens are scaled, and its projections undo that. A residual may then reach
        67 million, but a projection's result must stay under 32,768.
        """
        region, scale_row = (
            self.device_model.workspace.home(each, sublayer.layer)
            for each in (sublayer.plan.input, input_scale)
        )
        x = self.residuals[sublayer.number]

        def write() -> None:
            scales = _plain_scales(x)
            peak = region.write(x / scales)
            scale_row.fill(scales)
            self._scales.watch(sublayer.number, sublayer.plan.input, peak)

        return write

    def _scaled_feed(self, sublayer: Sublayer, norm: ResidualNorm) -> Callable[[], None]:
        """Gives the action that stages the residual for a norm on the device.

        It is scaled so that no token's sum of squares can overflow.
        """
        region = self.device_model.workspace.home(norm.residual, sublayer.layer)
        floor_input = ScaleInput(self.device_model.workspace.home(norm.floor, sublayer.layer))
        x, inverse_rms = self.residuals[sublayer.number], self.inverse_rms[sublayer.number]
        assert sublayer.plan.branch.norm
        floor = len(x) * sublayer.plan.branch.norm.epsilon

        def write() -> None:
            squares = np.einsum("ct,ct->t", x, x)
            inverse_rms[:] = ((squares + floor) / len(x)) ** -0.5
            least, most = float(squares.min()) + floor, float(squares.max()) + floor
            scale = 1.0
            if math.isfinite(most) and least > 0:
                self.square_spread = max(self.square_spread, most / least)
                scale = 2.0 ** math.floor(math.log2(LARGEST_SQUARE_SUM / most) / 2)
            floor_input.set(floor * scale * scale)
            region.write(x, scale)

        return write


def _is_plain_sum(branch: Branch) -> bool:
    """Says whether the next residual is just the branch's own plus its output."""
    return not (branch.post_norm or branch.scalar or branch.bias or branch.follows_norm)


def _plain_scales(x: np.ndarray) -> np.ndarray:
    """Gives each token a power of two: above 1 if it could overflow, below 1 if it could underflow."""
    peaks = np.maximum(x.max(axis=0), -x.min(axis=0))
    scales = peaks / peaks.clip(LEAST_PLAIN_PEAK, PLAIN_PEAK)
    return np.exp2(np.ceil(np.log2(scales.clip(1 / PLAIN_PEAK, PLAIN_PEAK))))
