"""Loss and gradients for one batch, with the levels that keep fp16 values in range."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ane_train import native
from ane_train.device import Device
from ane_train.errors import Error
from ane_train.kernels import Plan, Recipe
from ane_train.model import FlatParameters, Model
from ane_train.parallel.ranks import Ranks
from ane_train.runtime import Counters, ForwardPass, Levels, Pipeline, output_gains, take_turns
from ane_train.runtime.backward import BackwardPass, loss_scales
from ane_train.runtime.batch import CheckedBatch, token_weight
from ane_train.runtime.classifier import Classifier, Head, classifier_name
from ane_train.runtime.levels import ALARM, WINDOW
from ane_train.runtime.parameter_gradients import dw_scales

logger = logging.getLogger("ane_train")

MOST_TRIES = 12
FIRST_SLACK = 2.0
LATER_SLACK = 32.0
"""How far under its target a level may be before a pass is repeated, on the first and later batches."""

EASY_MISS = 0.5
"""A batch whose targets all lack less probability than this is learnt, and its gradients are tiny."""

SAFE_SQUARE_SPREAD = 2.0**12
"""Beyond this ratio between tokens' sums of squares, one scale cannot fit them all well inside fp16."""


class _Lane(NamedTuple):
    forward: ForwardPass
    head: Head


class Engine:
    """With `gradients` it runs backward too, and adds to them."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        device: Device,
        gradients: FlatParameters | None = None,
        *,
        ranks: Ranks | None = None,
        vocabulary: np.ndarray | None = None,
        budget: int | None = None,
    ) -> None:
        layers = recipe.config.num_hidden_layers
        self.recipe = recipe
        self.counters = Counters(compiles=device.compiles)
        self.gains = output_gains(layers)
        self.scales = loss_scales(layers)
        self.device_scales = dw_scales(layers if recipe.dw_share else 0)
        self._model = model
        self._device = device
        self._gradients = gradients
        self._ranks = ranks or Ranks()
        self._vocabulary = vocabulary
        self._budget = budget
        self._queue = native.GemmQueue()
        self._calibrated = False
        self._passes = 0
        self._worst_miss = 1.0
        self._build()

    @property
    def loss_scale(self) -> float:
        """The lowest of the blocks' scales."""
        return min(self.scales.values[:-1])

    def prepare(self) -> None:
        """Stages and compiles whatever is out of date."""
        self.pipeline.prepare()
        self._classifier.prepare()

    def loss(self, batch: CheckedBatch) -> float:
        """The sum over the batch's targets. It is this process's own, whatever other ranks do."""
        with self._pass():
            self._run_forward(batch, Ranks(), spread_allowance=16.0)
            with self.counters.timed("classifier"):
                take_turns([lane.head.forward() for lane in self._lanes])
        return self._loss_sum()

    def backward(
        self, batch: CheckedBatch, layer_done: Callable[[int], None] | None = None
    ) -> tuple[float, bool]:
        """Gives the sum of losses, and whether the gradient can be trusted. Then it adapts the levels."""
        loss = self._run_both(batch, self._passes % WINDOW == WINDOW - 1, layer_done)
        self._passes += 1
        self.gains.follow()
        trusted = not self._gradients_overflowed
        # Scales that followed easy batches all the way up would lose each rare hard one to an overflow.
        is_easy = self._worst_miss < EASY_MISS
        for levels in (self.scales, self.device_scales):
            if trusted:
                levels.follow(counts=not is_easy)
            else:
                levels.back_off()
        return loss, trusted

    def calibrate(self, batch: CheckedBatch) -> float:
        """Like `backward` on zeroed gradients, but repeats the batch until the loss scales suit it."""
        assert self._gradients is not None
        slack = self._slack
        for tries_left in reversed(range(MOST_TRIES)):
            loss = self._run_both(batch, not self._calibrated, None)
            overflowed = self._gradients_overflowed
            moved = tries_left and any([self.scales.centre(slack), self.device_scales.centre(slack)])
            if not moved and not overflowed:
                self._calibrated = True
                return loss
            self._gradients.buffer.fill(0)
        raise Error("the gradients overflow fp16 at every loss scale; the model's weights have diverged")

    def levels_to_json(self) -> dict[str, Any]:
        return {
            **{name: levels.to_json() for name, levels in self._levels().items()},
            "calibrated": self._calibrated,
            "passes": self._passes,
            "norm_on_device": self.recipe.norm_on_device,
        }

    def restore_levels(self, stored: dict[str, Any]) -> None:
        for name, levels in self._levels().items():
            # A run may be resumed with another share of dW on the device; those scales then start afresh.
            if name != "dw_scales" or len(stored[name]["values"]) == len(levels.values):
                levels.restore(stored[name])
        self._calibrated = bool(stored["calibrated"])
        self._passes = int(stored["passes"])
        if self.recipe.norm_on_device and not stored["norm_on_device"]:
            self._move_norms_to_host()

    def close(self) -> None:
        self._queue.wait_all()
        self.pipeline.programs.close()
        self._classifier.close()

    @property
    def _gradients_overflowed(self) -> bool:
        return self.scales.overflowed or self.device_scales.overflowed

    @property
    def _slack(self) -> float:
        return LATER_SLACK if self._calibrated else FIRST_SLACK

    def _levels(self) -> dict[str, Levels]:
        return {"gains": self.gains, "loss_scales": self.scales, "dw_scales": self.device_scales}

    def _build(self) -> None:
        recipe, plan = self.recipe, Plan(self.recipe)
        self.pipeline = Pipeline(
            self._model,
            self._device,
            plan.kernels.values(),
            self.counters,
            kept=plan.taps,
            budget=self._budget,
        )
        self._classifier = Classifier(self.pipeline, recipe, self._vocabulary)
        self._lanes: list[_Lane] = []
        self._backward: list[BackwardPass] = []
        for index in range(recipe.lanes):
            pipeline = self.pipeline.another_lane() if index else self.pipeline
            forward = ForwardPass(pipeline, recipe, plan.forward, self.gains)
            self._lanes.append(_Lane(forward, Head(self._classifier, forward.features, self._queue)))
            if self._gradients is not None:
                gradients, scales = self._gradients.arrays, (self.scales, self.device_scales)
                self._backward.append(BackwardPass(pipeline, plan, forward, self._queue, gradients, *scales))

    def _loss_sum(self) -> float:
        return sum(lane.head.loss for lane in self._lanes) / token_weight(self.recipe)

    def _move_norms_to_host(self) -> None:
        self.close()
        self.recipe = dataclasses.replace(self.recipe, norm_on_device=False)
        self._build()

    @contextmanager
    def _pass(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.pipeline.programs.drain()
            self._queue.wait_all()
            self._classifier.discard()
            raise

    def _run_forward(
        self, batch: CheckedBatch, ranks: Ranks, audit: bool = False, spread_allowance: float = 1.0
    ) -> None:
        """Forward changes nothing, so it is repeated until its gains fit and never costs an update."""
        for tries_left in reversed(range(MOST_TRIES)):
            self.prepare()
            for index, (forward, head) in enumerate(self._lanes):
                batch.lay_out(self.recipe, index, forward.tokens, head.targets, head.weights)
                self._classifier.compact(head.targets, head.weights)
            take_turns([lane.forward.turns(audit) for lane in self._lanes])
            spread = max(lane.forward.square_spread for lane in self._lanes)
            *self.gains.peaks, spread = _agree(ranks, [*self.gains.peaks, spread])
            overflowed = self.gains.overflowed
            if spread > SAFE_SQUARE_SPREAD * spread_allowance and self.recipe.norm_on_device:
                logger.warning(
                    "this model's activations span too wide a range for fp16; RMSNorm stays on the host"
                )
                self._move_norms_to_host()
            elif not (tries_left and self.gains.centre(self._slack)):
                if not overflowed:
                    return
                break
        block = next((site for site, peak in enumerate(self.gains.peaks) if peak >= ALARM), 0)
        raise Error(
            f"the activations of layer {block // 2} overflow fp16, which the device computes in. "
            "If training led here it has diverged: go back to a checkpoint, with a lower --lr"
        )

    def _run_both(self, batch: CheckedBatch, audit: bool, layer_done: Callable[[int], None] | None) -> float:
        assert self._gradients is not None
        d_table = self._gradients.arrays.get(classifier_name(self.recipe))
        with self._pass():
            self._run_forward(batch, self._ranks, audit)
            self.scales.clear()
            self.device_scales.clear()
            with self.counters.timed("classifier"):
                pairs = zip(self._lanes, self._backward, strict=True)
                take_turns(
                    [lane.head.backward(back.d_features, d_table, self.scales) for lane, back in pairs]
                )
            # A layer's gradient is complete when the last lane is done with it.
            *leading, last = self._backward
            take_turns([*(back.turns(audit, None) for back in leading), last.turns(audit, layer_done)])
            if d_table is not None:
                self._classifier.complete(d_table)
        with self.counters.timed("reduce"):  # this waits behind the sums that backward began
            miss = max(lane.head.worst_miss for lane in self._lanes)
            *self.scales.peaks, self._worst_miss = _agree(self._ranks, [*self.scales.peaks, miss])
            self.device_scales.peaks[:] = _agree(self._ranks, self.device_scales.peaks)
        return self._loss_sum()


def _agree(ranks: Ranks, peaks: list[float]) -> list[float]:
    return ranks.maximum(np.array(peaks)).tolist() if ranks.size > 1 and peaks else peaks
