"""The Trainer: steps, accumulation and updates."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ane_train.autotune.lora_options import add_adapter
from ane_train.autotune.memory import Budget
from ane_train.autotune.units import samples_on_gpu
from ane_train.data import Batch
from ane_train.data.batch import stacked
from ane_train.inference.samples import Samples
from ane_train.model import FlatParameters, Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.batch import token_weight
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.surfaces import WeightRangeError
from ane_train.support.errors import CompileBudgetError, DivergenceError, Error
from ane_train.support.long_phases import stop_if_asked
from ane_train.training.accumulation import Accumulation
from ane_train.training.evaluator import Evaluator
from ane_train.training.folding import FoldedStep, checksum
from ane_train.training.gradient_passes import GradientPasses
from ane_train.training.losses import Loss, Weighted
from ane_train.training.muon import Muon
from ane_train.training.objectives import writes_replies
from ane_train.training.optimizers import AdamW, Optimizer, learning_rate
from ane_train.training.pieces import is_in_pieces
from ane_train.training.state import StepReport, TrainerState, objective_state

NO_TARGET = "the mask leaves no target to learn from"


class Trainer(Evaluator):
    """Trains a model in place, a step at a time, with options that have been settled for that model.

    `reads_ahead` says that steps will come with `ahead`, so that `auto` may fold them.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        *,
        ranks: Ranks | None = None,
        vocabulary: np.ndarray | None = None,
        reads_ahead: bool = False,
    ) -> None:
        if options.compact_vocab != (vocabulary is not None):
            raise Error("compact_vocab=True and vocabulary=, the ids that enter the softmax, go together")
        model.check_arrays()
        Budget.of(model).check(options)
        self.steps_done = 0
        self.skipped_updates = 0
        self.last: StepReport | None = None
        self.last_batch: Batch | None = None
        """The last that `step_over` was given."""
        self._group = Accumulation()
        self._open(model, options, ranks or Ranks(), vocabulary, backward=True, reads_ahead=reads_ahead)
        self._optimizer.prepare(self._executor.device_model, self.ranks)
        self._passes = GradientPasses(self.model, self._executor, self._gradients, self.ranks)
        self.samples = self._new_samples()

    @property
    def device_model(self) -> DeviceModel:
        """The model as it is staged on the device."""
        with self._in_use():
            if (staged := self._executor.device_model) is None:
                raise Error("this trainer runs on the GPU, so nothing is staged on a device")
            return staged

    @property
    def updates(self) -> int:
        """How many times the weights have changed."""
        return self._optimizer.updates

    @property
    def is_accumulating(self) -> bool:
        """Whether some steps' gradients wait for the next update."""
        return self._group.steps > 0

    @property
    def checked_step(self) -> int | None:
        """The steps that the GPU has vouched for. It is None where no Neural Engine needs checking."""
        return self._check.checked_step if self._check else None

    @property
    def phase_seconds(self) -> dict[str, float]:
        return dict(self.counters.phase_seconds)

    def step(
        self,
        tokens: ArrayLike | Batch,
        mask: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        ahead: Iterable[Batch] = (),
    ) -> float:
        """Runs a batch forward and backward, and gives its mean loss. Every `accum` steps it updates.

        `segments` is shaped like `tokens`: equal neighbours are one example, which sees no other.
        With `weights`, one for each target, the loss is -(weights * logprobs).sum().
        `ahead` gives the batches of the next calls. With `fold`, they share these dispatches, or run forward
        beside this step's update.
        If the batch fails, the trainer goes back to its last update.
        """
        with self._in_use():
            return self._step(self._loss(tokens, mask, segments, weights), ahead)

    def step_over(
        self,
        batches: Sequence[Batch],
        count: int,
        metrics: Mapping[str, float],
        before_update: Callable[[], None],
    ) -> None:
        """Takes one step, and one update, over any number of batches. With none, no weight changes.

        The loss is their total over `count`, which is that of all ranks. `metrics` join the step's report.
        """
        with self._in_use():
            losses = [self._loss(batch, None, None, None) for batch in batches]
            self._executor.prepare()
            if losses and self._check and self._check.is_due():
                self._check_step(losses[0])
            passes: list[FoldedStep] = []
            with self._rolling_back():
                for loss in losses:
                    stop_if_asked()
                    passes += self._accumulate([loss], closes=loss is losses[-1], follows=bool(passes))
                with self.counters.timed("generate"):
                    before_update()
            self._group.add(done := FoldedStep.of_passes(passes, count, metrics))
            self.steps_done += 1
            self.last_batch = batches[-1] if batches else self.last_batch
            lr = learning_rate(self.options, self.steps_done)
            norm = self._update(lr, None) if passes else None
            self._group = Accumulation()
            report = self._report(done, lr, norm, closed=bool(passes))
            self.last = replace(report, tokens=report.tokens * len(passes))

    def loss_and_grads(
        self,
        tokens: ArrayLike | Batch,
        mask: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> tuple[float, dict[str, np.ndarray]]:
        """Gives the loss of `step`, and its fp32 gradients by parameter name. It updates nothing."""
        with self._in_use():
            loss, buffer = self._loss(tokens, mask, segments, weights), self._gradients.buffer
            if not loss.count:
                raise Error(NO_TARGET)
            self._executor.wait_for_gradients()
            accumulated = buffer.copy() if self._group.steps else 0
            scales = self._executor.scales_to_json()
            try:
                return self._passes.alone(loss)
            finally:
                buffer[:] = accumulated
                if self.steps_done:
                    self._executor.restore_scales(scales)

    def check_steps(self, batch: Batch) -> None:
        """Has the GPU check the Neural Engine on a row of the batch now, as `step` does now and then."""
        with self._in_use():
            if self._check and self._check.checked_step != self.steps_done:
                self._check_step(self._loss(batch, None, None, None))

    def sample(self, prompt: str | list[int], max_tokens: int = 48) -> str:
        """Writes greedy text with the current weights, and leaves training undisturbed."""
        with self._in_use():
            return self.samples.write(prompt, max_tokens)

    def close(self) -> None:
        with self._lock:
            self._optimizer.close()
            self.samples.close()
            super().close()

    def state(self, copy: bool = True) -> TrainerState:
        """Gives all of training but the weights. With several ranks, all of them must call it.

        With no `copy` the arrays are views, which the next step changes.
        """
        with self._lock:
            optimizer, group = self._optimizer, self._group
            arrays = {name: flat.buffer for name, flat in optimizer.state.items()}
            if group.steps:
                self._executor.wait_for_gradients()
                buffer = self._gradients.buffer
                arrays["gradient"] = buffer if group.is_summed else self.ranks.total(buffer)
            for name, objective in self._objectives.items():
                arrays |= {f"{name}/{key}": array for key, array in objective.state().items()}
            values = {
                "steps_done": self.steps_done,
                "updates": optimizer.updates,
                "skipped_updates": self.skipped_updates,
                "accumulation": group.to_json(),
                "objectives": list(self._objectives),
                "scales": self._executor.scales_to_json(),
            }
            if copy:
                arrays = {name: array.copy() for name, array in arrays.items()}
            return TrainerState(arrays, values)

    def restore(self, state: TrainerState) -> None:
        """Goes back to what `state` gave."""
        with self._lock:
            optimizer, values = self._optimizer, state.values
            try:
                group = Accumulation.from_json(values["accumulation"])
                targets = dict(optimizer.state)
                if group.steps and self.ranks.rank == 0:
                    targets["gradient"] = self._gradients
                for name, flat in targets.items():
                    if (found := state.arrays[name]).shape != flat.buffer.shape:
                        raise ValueError(f"{name} has {found.size} values, not {flat.buffer.size}")
                counts = [int(values[name]) for name in ("steps_done", "updates", "skipped_updates")]
                self._executor.restore_scales(values["scales"])
                for name in values["objectives"]:
                    self._objective_named(name).restore(objective_state(state.arrays, name))
            except (KeyError, TypeError, ValueError) as problem:
                raise Error(f"the stored state does not fit this trainer: {problem}") from None
            self.steps_done, optimizer.updates, self.skipped_updates = counts
            self._executor.wait_for_gradients()
            if "gradient" not in targets and self._group.steps:
                self._gradients.buffer.fill(0)
            self._group = group
            for name, flat in targets.items():
                flat.buffer[:] = state.arrays[name]

    def _check_scoring(self, batch: Batch) -> None:
        """Leaves checking to the steps, which run the same forward pass."""

    def _check_step(self, loss: Loss) -> None:
        before = self.resolved_options
        try:
            self._run_check(loss.batch, self.steps_done, loss.usual_weight or 1.0)
        finally:
            if self.resolved_options != before:
                self.samples = self._new_samples()

    def _new_samples(self) -> Samples:
        model, options, is_often = self.model, self.resolved_options, writes_replies(self.options)
        is_on_gpu = self._executor.gpu_weights is not None or samples_on_gpu(
            model, self.options, options, is_often
        )
        samples = Samples(model, options, self._executor, is_on_gpu)
        if is_often and options.offload == "on":
            logging.getLogger("ane_train").warning(
                "the weights stay on disk, and each token of the replies has to read them, which is very slow"
            )
        if is_often:
            self.resolved_options = options.replace(sample_on="gpu" if samples.is_on_gpu else "device")
        return samples

    def _make_gradients(self) -> FlatParameters:
        add_adapter(self.model, self.resolved_options)
        self._parameters = self.model.trainable()
        options, layers = self.resolved_options, self.model.config.num_hidden_layers
        self._optimizer: Optimizer = (
            Muon(self._parameters, options, layers)
            if options.optimizer == "muon"
            else AdamW(self._parameters, options)
        )
        self._gradients = self._optimizer.gradients
        return self._gradients

    def _batch(self, tokens: Any, mask: Any, segments: Any, may_be_smaller: bool = False) -> Batch:
        batch = super()._batch(tokens, mask, segments, may_be_smaller)
        self._adopt_replaced_arrays()
        return batch

    def _loss(self, tokens: Any, mask: Any, segments: Any, weights: ArrayLike | None) -> Loss:
        if mask is not None and weights is not None:
            raise Error("weights take the place of mask; give a target that does not count the weight 0")
        batch = self._batch(tokens, mask, segments)
        output_shape = self.model.config.network.head.output_shape
        loss = self._own_loss(batch) if weights is None else Weighted(batch, weights, output_shape)
        if not loss.count and self.ranks.size == 1:
            raise Error(NO_TARGET)
        return loss

    def _step(self, loss: Loss, ahead: Iterable[Batch]) -> float:
        """Adds a batch's gradient to the accumulation, and updates the model if that is then complete."""
        step, left = self.steps_done + 1, self._steps_to_update()
        closes = left == 1
        losses = [loss, *self._joining(ahead, left)]
        following = self._next_fold(step, ahead) if closes else None
        self._executor.prepare()
        if self._check and not self._group.steps and self._check.is_due():
            self._check_step(loss)
        with self._rolling_back():
            done = self._take_turn(losses, left)
            if closes:
                self._passes.finish_sum(self._group)
        self._group.add(done)
        self.steps_done = step
        lr = learning_rate(self.options, step)
        norm = self._update(lr, following) if closes else None
        self.last = self._report(done, lr, norm, closes)
        if is_in_pieces(loss.batch):
            self.last = replace(self.last, tokens=loss.batch.full_mask.size * self.ranks.size)
        return self.last.loss

    def _steps_to_update(self) -> int:
        """Counts the steps that the accumulation still needs. The run's last step ends it early."""
        left = max(1, self.options.accum - self._group.steps)
        to_the_end = self.options.steps - self.steps_done
        return min(left, to_the_end) if to_the_end > 0 else left

    def _joining(self, ahead: Iterable[Batch], left: int) -> list[Loss]:
        """Gives the losses of the later steps that will share this step's dispatches."""
        if self._group.ahead:
            return []
        count = min(left, self._executor.spec.fold) - 1
        return [self._loss(batch, None, None, None) for batch in islice(ahead, count)]

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        """Goes back to the last update if the block fails, as its gradient is then half added."""
        group = self._group
        if not group.steps or group.first_scales is None:
            group.first_scales = self._executor.scales_to_json()
        try:
            yield
        except CompileBudgetError:
            raise
        except BaseException:
            self.steps_done -= group.steps
            self._reset_group(clear=True)
            self._executor.restore_scales(group.first_scales)
            raise

    def _take_turn(self, losses: Sequence[Loss], left: int) -> FoldedStep:
        """Gives the first of these steps, which is run now unless it was folded into an earlier one."""
        group = self._group
        if not group.ahead:
            group.ahead = self._accumulate(losses, closes=len(losses) == left)
        done = group.ahead.pop(0)
        # The stored checksums are those of rank 0.
        if self.ranks.rank == 0 and done.checksum != checksum(losses[0].batch):
            raise Error(
                f"step {self.steps_done + 1} was folded into an earlier one, with another batch than this. "
                "The trainer has gone back to its last update, and takes any batch from there"
            )
        return done

    def _report(self, done: FoldedStep, lr: float, norm: float | None, closed: bool) -> StepReport:
        executor, metrics = self._executor, dict(done.means)
        return StepReport(
            step=self.steps_done,
            loss=metrics.pop("loss"),
            lr=lr,
            tokens=self.options.batch_size * self.options.seq_len * self.ranks.size,
            updated=norm is not None,
            skipped=closed and norm is None,
            grad_norm=norm,
            loss_scale=executor.loss_scale,
            scale_at_floor=not done.in_range and executor.is_scale_at_floor,
            ahead=len(self._group.ahead),
            metrics=metrics,
        )

    def _next_fold(self, step: int, ahead: Iterable[Batch]) -> Batch | None:
        """Gives the rows of the first pass after this step's update, if that can begin beside the update."""
        spec = self._executor.spec
        if not self._executor.overlaps_update:
            return None
        count = min(spec.fold, self.options.accum, max(0, self.options.steps - step))
        batches = [self._batch(batch, None, None) for batch in islice(ahead, count)]
        return stacked(batches) if batches else None

    def _adopt_replaced_arrays(self) -> None:
        """Follows `model.parameters[name] = array`, or the optimizer would go on updating the old array."""
        tensors = (self._adapter or self.model).parameters
        if any(tensors.get(name) is not view for name, view in self._parameters.arrays.items()):
            self._parameters.adopt(tensors)
            self.model.revision += 1

    def _accumulate(self, losses: Sequence[Loss], closes: bool, follows: bool = False) -> list[FoldedStep]:
        """Adds the gradients of these steps in one pass, which `follows` another of the same step or not.

        The last of them `closes` the accumulation.
        """
        # A run that comes from the GPU finds its scales at the start of an update.
        has_scales = follows or (self.steps_done and (self._executor.is_calibrated or self._group.steps))
        return self._passes.add(losses, self._group, closes, finds_scales=not has_scales)

    def _update(self, lr: float, following: Batch | None) -> float | None:
        """Gives the gradient's norm, or None if the update was skipped."""
        executor, group = self._executor, self._group
        scale = 1 / (max(group.targets, 1) * token_weight(executor.spec))
        with self.counters.timed("update"):
            norm = self._optimizer.gradient_norm(scale) if group.in_range else math.inf
            good = math.isfinite(norm)
            self._reset_group(clear=not good)
        if not good:
            self.skipped_updates += 1
            return None
        weights = executor.device_model.weights if executor.device_model else None
        shares = executor.update_shares
        try:
            executor.update(
                self._optimizer.update(lr, scale, norm, weights, self.counters, shares), following
            )
        except BaseException as error:
            # Some tensors have moved: none may keep its gradient, or its old copy on the device.
            self._reset_group(clear=True)
            self.model.revision += 1
            if isinstance(error, WeightRangeError):
                raise DivergenceError.at(self.steps_done, str(error), self.options.lr) from None
            raise
        return norm

    def _reset_group(self, clear: bool) -> None:
        self._group = Accumulation()
        if clear:
            self._executor.wait_for_gradients()
            self._gradients.buffer.fill(0)
