"""Runs a batch through a model on a device, for its log-probabilities and their gradients."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ane_train.data import Batch
from ane_train.device import Device
from ane_train.kernels import Plan, Spec
from ane_train.model import Model, network
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.backward import BackwardPass
from ane_train.runtime.balancing import Balancing
from ane_train.runtime.batch import counted, lane_part, lay_out, positions, token_weight
from ane_train.runtime.device_model import DeviceModel, HostMemory
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.head import Head, HeadPass
from ane_train.runtime.lm_head import LmHead
from ane_train.runtime.pooled_head import PooledHead
from ane_train.runtime.programs import Watch
from ane_train.runtime.scales import FIRST_SLACK, LATER_SLACK, MOST_TRIES, WINDOW, DynamicScales, Scales
from ane_train.runtime.schedule import Counters, Schedule, Task, interleave
from ane_train.runtime.update_order import can_overlap_update, update_shares
from ane_train.runtime.weight_gradients import GradientWork
from ane_train.support import native
from ane_train.support.errors import RangeError

logger = logging.getLogger("ane_train")

HEADS: dict[type, type[Head]] = {network.Head: LmHead, network.PooledHead: PooledHead}
"""The class that runs each kind of head."""

EASY_MISS = 0.5
"""A batch whose targets all lack less probability than this is learnt, and its gradients are tiny."""

SAFE_SQUARE_SPREAD = 2.0**12
"""Beyond this ratio between tokens' sums of squares, one scale cannot fit them all well inside fp16."""

Weigh = Callable[[Callable[[], np.ndarray]], np.ndarray]
"""Gives each target's weight, [rows, seq_len]. Its argument gives their log-probabilities, at a cost."""


class _Lane(NamedTuple):
    forward: ForwardPass
    head: HeadPass
    backward: BackwardPass | None


class Executor:
    """The passes of one spec, and the scales that keep them in range. With `gradients`, it adds to them."""

    gpu_weights = None

    _ran_ahead: object
    """The inputs of a forward pass that ran beside an update, while its results are still in place."""

    def __init__(
        self,
        model: Model,
        spec: Spec,
        device: Device,
        gradients: Mapping[str, np.ndarray] | None = None,
        *,
        ranks: Ranks | None = None,
        vocabulary: np.ndarray | None = None,
        budget: int | None = None,
        memory: HostMemory | None = None,
    ) -> None:
        self.spec = spec
        self.counters = Counters(compiles=device.compiles)
        self.scales = Scales(Plan(spec))
        self._model = model
        self._device = device
        self._work = None if gradients is None else GradientWork(gradients, self.scales, native.GemmQueue())
        self._ranks = ranks or Ranks()
        self._vocabulary = vocabulary
        self._budget = budget
        self._memory = memory
        self.is_calibrated = False
        self._passes = 0
        self._worst_miss = 1.0
        self._build()

    @property
    def loss_scale(self) -> float:
        """The lowest of the scales of the branches that learn."""
        return min(
            self.scales.loss.values[sublayer.number]
            for sublayer in self.device_model.plan.sublayers
            if sublayer.plan.spec.backward
        )

    @property
    def on_device(self) -> Executor:
        """The executor that runs the device's rows, which here is all of them."""
        return self

    @property
    def is_scale_at_floor(self) -> bool:
        return self.loss_scale <= self.scales.loss.least

    @property
    def overlaps_update(self) -> bool:
        """Whether `update` makes use of the following batch."""
        return can_overlap_update(self.spec)

    def prepare(self) -> None:
        """Stages and compiles whatever is out of date."""
        self.device_model.prepare()
        self.head.prepare()

    def admit(self, batch: Batch) -> None:
        """Changes to programs that take their mask as an input, at the first batch that has segments."""
        if batch.parents is not None and not self.spec.branching:
            self.rebuild(segmented=True, branching=True)
        elif batch.segments is not None and not self.spec.segmented:
            self.rebuild(segmented=True)

    def logprobs(self, batch: Batch) -> np.ndarray:
        """Gives the log-probability of each target that counts, and 0 elsewhere. Other ranks play no part."""
        with self._pass():
            self._run_forward(batch, Ranks(), spread_allowance=16.0)
            return self._run_head(batch, counted(batch), gradient=False)

    def logprobs_with(self, batch: Batch, adapter: Mapping[str, np.ndarray] | None) -> np.ndarray:
        """Gives `logprobs` with another adapter's tensors in place of the model's, or with none."""
        self.prepare()
        device_model = self.device_model
        with device_model.weights.with_adapter(adapter):
            logprobs = self.logprobs(batch)
        # A pass that had to build other programs has staged the model's own adapter in those.
        return logprobs if self.device_model is device_model else self.logprobs_with(batch, adapter)

    def features(self, batch: Batch) -> np.ndarray:
        """Gives the head's input for each target that counts, [targets, width].

        Every batch starts from the scales that the first has found, so their order changes no bit.
        """
        assert not self._work
        with self.keeping_scales() if self.is_calibrated else nullcontext(), self._pass():
            self._run_forward(batch, Ranks(), spread_allowance=16.0)
        self.is_calibrated = True
        found = []
        for index, lane in enumerate(self._lanes):
            counts = np.zeros(self.spec.tokens, bool)
            lay_out(self.spec, lane_part(self.spec, index, counted(batch)), counts)
            found.append(lane.forward.features[:, counts].T)
        return np.concatenate(found)

    @contextmanager
    def keeping_scales(self) -> Iterator[None]:
        """Puts the scales of the forward pass back afterwards, so that scoring leaves training as it was."""
        before = self.scales.output.to_json()
        try:
            yield
        finally:
            self.scales.output.restore(before)

    @contextmanager
    def watched_by(self, watch: Watch) -> Iterator[None]:
        """Shows each dispatch of the layers and the head to `watch`, once it is finished."""
        watched = [each for each in (self.device_model.programs, self.head.programs) if each]
        try:
            for programs in watched:
                programs.watch = watch
            yield
        finally:
            for programs in watched:
                programs.watch = None

    def backward(
        self,
        batch: Batch,
        weigh: Weigh,
        layer_done: Callable[[int], None] | None = None,
        wait: bool = True,
        usual_weight: float | None = None,
        balancing: Balancing | None = None,
    ) -> tuple[np.ndarray, bool]:
        """Adds the gradient of -(weights * logprobs).sum(), times `token_weight`, and adapts the scales.

        Gives the log-probabilities, and whether the gradient is in range. Without `wait`, the last layers'
        products run on into the next pass, and the gradients must be left alone until `wait_for_gradients`.
        A batch whose weights are all far below `usual_weight` is learnt, like one whose targets are likely.
        """
        logprobs = self._run_both(batch, weigh, self._audit_is_due, layer_done, usual_weight, balancing)
        if wait:
            self.wait_for_gradients()
        self._passes += 1
        self.scales.output.follow()
        in_range = not self._gradients_overflowed
        if in_range:
            self.scales.dw.raise_unfitted()  # A resumed run may give the device other layers' gradients.
        # Scales that followed easy batches all the way up would lose each rare hard one to an overflow.
        is_easy = self._worst_miss < EASY_MISS
        for scales in (self.scales.loss, self.scales.dw):
            if in_range:
                scales.follow(counts=not is_easy)
            else:
                scales.back_off()
        return logprobs, in_range

    def calibrate(self, batch: Batch, weigh: Weigh, balancing: Balancing | None = None) -> np.ndarray:
        """Runs `backward` on zeroed gradients, and repeats the batch until the loss scales suit it."""
        assert self._work
        slack = self._slack
        for tries_left in reversed(range(MOST_TRIES)):
            logprobs = self._run_both(batch, weigh, not self.is_calibrated, None, balancing=balancing)
            self.wait_for_gradients()
            overflowed = self._gradients_overflowed
            moved = tries_left and any([self.scales.loss.centre(slack), self.scales.dw.centre(slack)])
            if not moved and not overflowed:
                self.is_calibrated = True
                return logprobs
            for gradient in self._work.gradients.values():
                gradient.fill(0)
        raise RangeError("the gradients overflow fp16 at every loss scale; the model's weights have diverged")

    def wait_for_gradients(self) -> None:
        if self._work:
            with self.counters.timed("dw_wait"):
                self._work.queue.wait_all()

    def update(self, task: Task, following: Batch | None = None) -> None:
        """Runs an update, which pauses after each of `update_shares`, and restages what it changes.

        The device meanwhile runs the `following` batch forward, and the next pass on that batch starts there.
        """
        with self.counters.timed("update"):
            next(task)
        try:
            if following:
                with self._pass():
                    self._forward_once(following, self._audit_is_due, task)
        finally:
            with self.counters.timed("update"):
                interleave([task])
        before = self._model.revision
        self.device_model.mark_updated(baked_too=self.spec.trains_base)
        if self._work and self._work.gradients.keys().isdisjoint(self.head.description.matrices):
            self.head.mark_frozen(before)
        self._ran_ahead = self._inputs_of_forward(following, self._audit_is_due) if following else None

    def schedules(self) -> list[list[list[Schedule]]]:
        """Gives the parts of a step whose targets all count, in order, each with what every lane runs."""
        parts = [[[lane.forward.schedule] for lane in self._lanes]]
        parts.append([lane.head.schedules(gradient=bool(self._work)) for lane in self._lanes])
        return [*parts, [[lane.backward.schedule] for lane in self._lanes if lane.backward]]

    def _stored_scales(self) -> dict[str, DynamicScales]:
        """Gives the scales by the names that checkpoints have for them."""
        return {"gains": self.scales.output, "loss_scales": self.scales.loss, "dw_scales": self.scales.dw}

    def scales_to_json(self) -> dict[str, Any]:
        return {
            **{name: scales.to_json() for name, scales in self._stored_scales().items()},
            "calibrated": self.is_calibrated,
            "passes": self._passes,
            "norm_on_device": self.spec.norm_on_device,
        }

    def restore_scales(self, stored: dict[str, Any]) -> None:
        if not stored:
            return  # The run has been on the GPU, which has no scales.
        for name, scales in self._stored_scales().items():
            # A run may be resumed with another share of dW on the device; those scales then start afresh.
            if scales is not self.scales.dw or len(stored[name]["values"]) == len(scales.values):
                scales.restore(stored[name])
        self.is_calibrated = bool(stored["calibrated"])
        self._passes = int(stored["passes"])
        if self.spec.norm_on_device and not stored["norm_on_device"]:
            self.rebuild(norm_on_device=False)

    def rebuild(self, **changes: Any) -> None:
        """Changes the spec, and builds other programs for the same model and batch. The scales stay."""
        self.close()
        before, self.spec = self.spec, dataclasses.replace(self.spec, **changes)
        if self.spec.dw_share != before.dw_share:  # Other weights have one.
            self.scales.dw = Scales(Plan(self.spec)).dw
        self._build()

    def close(self) -> None:
        if self._work:
            self._work.queue.wait_all()
        self.device_model.programs.close()
        if reader := self.device_model.weights.reader:
            reader.forget()
        self.head.close()

    @property
    def _gradients_overflowed(self) -> bool:
        return self.scales.loss.overflowed or self.scales.dw.overflowed

    @property
    def _audit_is_due(self) -> bool:
        return self._passes % WINDOW == WINDOW - 1

    @property
    def _slack(self) -> float:
        return LATER_SLACK if self.is_calibrated else FIRST_SLACK

    def _build(self) -> None:
        plan = Plan(self.spec, None if self._vocabulary is None else len(self._vocabulary))
        self.device_model = DeviceModel(
            self._model, self._device, plan, self.counters, budget=self._budget, memory=self._memory
        )
        self.head = HEADS[type(self.spec.config.network.head)](self.device_model, self._vocabulary)
        trained = self._work.gradients if self._work else {}
        self.update_shares = update_shares(plan, {name: each.shape for name, each in trained.items()})
        self._ran_ahead = None
        self._lanes: list[_Lane] = []
        if self._work:
            self._work.table_slots.clear()
        for index in range(self.spec.lanes):
            forward = ForwardPass(
                self.device_model.another_lane() if index else self.device_model, self.scales.output
            )
            backward = BackwardPass(forward, self._work) if self._work else None
            d_features = backward.d_features if backward else None
            self._lanes.append(
                _Lane(forward, self.head.lane(forward.features, self._work, d_features), backward)
            )

    @contextmanager
    def _pass(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.device_model.programs.drain()
            if self._work:
                self._work.queue.wait_all()
            self.head.discard()
            raise

    def _run_forward(
        self, batch: Batch, ranks: Ranks, audit: bool = False, spread_allowance: float = 1.0
    ) -> None:
        scales = self.scales.output

        def run() -> None:
            self.prepare()
            ran_ahead, self._ran_ahead = self._ran_ahead, None
            if not ran_ahead or ran_ahead != self._inputs_of_forward(batch, audit):
                self._forward_once(batch, audit)
            spread = max(lane.forward.square_spread for lane in self._lanes)
            *scales.peaks, spread = ranks.largest(*scales.peaks, spread)
            if spread > SAFE_SQUARE_SPREAD * spread_allowance and self.spec.norm_on_device:
                logger.warning(
                    "this model's activations span too wide a range for fp16; RMSNorm stays on the host"
                )
                self.rebuild(norm_on_device=False)
                run()

        self.scales.fit_outputs(run, self._slack)

    def _forward_once(self, batch: Batch, audit: bool, update: Task | None = None) -> None:
        for index, lane in enumerate(self._lanes):
            lay_out(self.spec, lane_part(self.spec, index, batch.tokens[:, :-1]), lane.forward.tokens)
            lane.forward.place(positions(self.spec, index, batch))
        interleave([lane.forward.task(audit, update) for lane in self._lanes])

    def _inputs_of_forward(self, batch: Batch, audit: bool) -> object:
        """Gives all that the pass's results depend on."""
        arrays = [
            each.tolist()
            for each in (batch.tokens, batch.segments, batch.parents, batch.token_types, batch.mask)
            if each is not None
        ]
        return arrays, audit, self._model.revision, list(self.scales.output.values)

    def _balance(self, balancing: Balancing | None) -> None:
        """Gives each lane's routers the gradient of the balancing loss, or none."""
        routings = [lane.forward.device_model.host.routing for lane in self._lanes]
        for routing in routings:
            routing.d_probabilities = None
        if balancing:
            usage = np.concatenate([routing.usage() for routing in routings])
            gradient = balancing.d_probabilities(usage) * np.float32(token_weight(self.spec))
            for index, routing in enumerate(routings):
                routing.d_probabilities = lane_part(self.spec, index, gradient)

    def _run_head(self, batch: Batch, weights: np.ndarray, gradient: bool) -> np.ndarray:
        spec, tasks, each_output = self.spec, [], self.head.description.output_shape
        logprobs = np.zeros((spec.lanes, spec.tokens, *each_output), np.float32)
        for index, lane in enumerate(self._lanes):
            targets = np.zeros(spec.tokens, np.int32)
            own_weights = np.zeros((spec.tokens, *weights.shape[2:]), np.float32)
            lay_out(spec, lane_part(spec, index, self.head.targets(batch)), targets)
            lay_out(spec, lane_part(spec, index, weights) * token_weight(spec), own_weights)
            tasks.append(lane.head.task(targets, own_weights, logprobs[index], gradient))
            rows = slice(index * spec.rows, (index + 1) * spec.rows)
            lane.head.soft_targets = batch.soft_targets and batch.soft_targets.only(rows)
        interleave(tasks)
        return logprobs.reshape(spec.step_rows, -1, *each_output)[: len(weights), : weights.shape[1]]

    def _run_both(
        self,
        batch: Batch,
        weigh: Weigh,
        audit: bool,
        layer_done: Callable[[int], None] | None,
        usual_weight: float | None = None,
        balancing: Balancing | None = None,
    ) -> np.ndarray:
        assert self._work
        scales, asked = self.scales, list[np.ndarray]()

        def logprobs_first() -> np.ndarray:
            asked[:] = asked or [self._run_head(batch, counted(batch), gradient=False)]
            return asked[0]

        with self._pass():
            self._run_forward(batch, self._ranks, audit)
            self._balance(balancing)
            scales.loss.clear()
            scales.dw.clear()
            logprobs = self._run_head(batch, weights := weigh(logprobs_first), gradient=True)
            # A layer's gradient is complete when the last lane is done with it.
            *leading, last = (lane.backward for lane in self._lanes if lane.backward)
            interleave([*(each.task(audit, None) for each in leading), last.task(audit, layer_done)])
            self.head.complete(self._work)
        with self.counters.timed("reduce"):  # this waits behind the sums that backward began
            miss = self.head.worst_miss(logprobs)
            miss *= min(1.0, float(np.abs(weights).max()) / usual_weight) if usual_weight else 1.0
            *scales.loss.peaks, self._worst_miss = self._ranks.largest(*scales.loss.peaks, miss)
            scales.dw.peaks[:] = self._ranks.largest(*scales.dw.peaks)
        return asked[0] if asked else logprobs
