"""The Trainer: steps, accumulation and updates."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ane_train import formats
from ane_train.device import open_device
from ane_train.errors import CompileBudgetError, Error
from ane_train.formats.stored_state import ACCUMULATION
from ane_train.inference.samples import Samples
from ane_train.model import Model
from ane_train.options import Options, check_lora_options, with_adapter
from ane_train.parallel.ranks import Ranks
from ane_train.runs import health, setup
from ane_train.runs.callbacks import Callback, History
from ane_train.runs.trainer import StepReport, TrainerState
from ane_train.runtime import Counters, Pipeline
from ane_train.runtime.batch import CheckedBatch, check_batch, check_vocabulary, token_weight
from ane_train.runtime.executor import Engine
from ane_train.runtime.weights import WeightRangeError
from ane_train.training.optimizer import AdamW, learning_rate
from ane_train.training.reduction import GradientReduction
from ane_train.tuning.autotuner import choose
from ane_train.tuning.choices import make_recipe
from ane_train.tuning.memory import check_memory


@dataclass
class _Accumulation:
    steps: int = 0
    targets: int = 0
    trusted: bool = True
    first_levels: dict[str, Any] | None = None


class Trainer:
    """Trains a model in place. Keywords are the options of `ane-train train`, such as `seq_len=256`."""

    def __init__(
        self,
        model: Model,
        options: Options | None = None,
        *,
        ranks: Ranks | None = None,
        vocabulary: np.ndarray | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise Error(f"Trainer takes the result of ane_train.load(...), not a {type(model).__name__}")
        if not isinstance(options, Options | None):
            raise Error(f"Trainer takes its options as keywords, such as seq_len=256, not as {options!r}")
        self.model = model
        self.options = _apply_to_model(model, (options or Options()).replace(**keywords), keywords.keys())
        if self.options.compact_vocab != (vocabulary is not None):
            raise Error("compact_vocab=True and vocabulary=, the ids that enter the softmax, go together")
        check_memory(model.config, self.options)
        self.ranks = ranks or Ranks()
        self.steps_done = 0
        self.skipped_updates = 0
        self.last: StepReport | None = None
        self.device = open_device(self.options.device, self.options.chip)
        vocabulary = None if vocabulary is None else check_vocabulary(model.config, vocabulary)
        rows = None if vocabulary is None else len(vocabulary)
        options = choose(model, self.options, self.device, ranks=self.ranks, vocabulary=rows)
        self.resolved_options = options
        if options.lora_rank and model.adapter is None:
            model.add_adapter(options.lora_rank, options.lora_alpha, options.lora_targets, options.seed)
        self._adapter = model.adapter
        self._parameters = model.trainable()
        self._optimizer = AdamW(self._parameters, options)
        self._gradients = self._optimizer.gradients
        self._reduction = GradientReduction(self.ranks, self._gradients)
        self._group = _Accumulation()
        self._samples = Samples(options)
        self._closed = False
        self._engine = Engine(
            model,
            make_recipe(model.config, options),
            self.device,
            self._gradients,
            ranks=self.ranks,
            vocabulary=vocabulary,
            budget=options.compile_budget,
        )

    @property
    def counters(self) -> Counters:
        return self._engine.counters

    @property
    def pipeline(self) -> Pipeline:
        """The model as it is staged on the device."""
        self._require_open()
        return self._engine.pipeline

    @property
    def phase_seconds(self) -> dict[str, float]:
        return dict(self.counters.phase_seconds)

    def step(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> float:
        """One batch, forward and backward; every `accum` steps it updates the model. Gives the mean loss.

        If the batch fails, the trainer goes back to its last update.
        """
        batch = self._check(tokens, mask)
        self._engine.prepare()
        step, group = self.steps_done + 1, self._group
        closes = group.steps + 1 >= self.options.accum or step == self.options.steps
        if not group.steps or group.first_levels is None:
            group.first_levels = self._engine.levels_to_json()
        try:
            loss, count, trusted = self._accumulate(batch, closes)
        except CompileBudgetError:
            raise
        except BaseException:
            self.steps_done -= group.steps
            self._reset_group(clear=True)
            self._engine.restore_levels(group.first_levels)
            raise
        self.steps_done = step
        group.steps, group.targets, group.trusted = (
            group.steps + 1,
            group.targets + count,
            group.trusted and trusted,
        )
        lr = learning_rate(self.options, step)
        norm = self._update(lr) if closes else None
        engine = self._engine
        self.last = StepReport(
            step=step,
            loss=loss,
            lr=lr,
            tokens=self.options.batch_size * self.options.seq_len * self.ranks.size,
            updated=norm is not None,
            skipped=closes and norm is None,
            grad_norm=norm,
            loss_scale=engine.loss_scale,
            scale_at_floor=not trusted and engine.loss_scale <= engine.scales.least,
        )
        return loss

    def loss_and_grads(
        self, tokens: ArrayLike, mask: ArrayLike | None = None
    ) -> tuple[float, dict[str, np.ndarray]]:
        """The mean loss, and its fp32 gradients by parameter name. It updates nothing."""
        batch, buffer = self._check(tokens, mask), self._gradients.buffer
        if not batch.count:
            raise Error("the mask leaves no target to learn from")
        accumulated = buffer.copy() if self._group.steps else 0
        levels = self._engine.levels_to_json()
        try:
            buffer.fill(0)
            loss = self._engine.calibrate(batch)
            factor = np.float32(1 / (batch.count * token_weight(self._engine.recipe)))
            return loss / batch.count, {
                name: array * factor for name, array in self._gradients.arrays.items()
            }
        finally:
            buffer[:] = accumulated
            if self.steps_done:
                self._engine.restore_levels(levels)

    def evaluate(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[float, int]:
        """The sum of the losses, and the number of targets. Training goes on as if it had not been called."""
        batch = self._check(tokens, mask, may_be_smaller=True)
        gains = self._engine.gains.to_json()
        try:
            return self._engine.loss(batch), batch.count
        finally:
            self._engine.gains.restore(gains)

    def sample(self, prompt: str, max_tokens: int = 48) -> str:
        """Greedy text from the current weights. Training goes on as if it had not been called."""
        return self._samples.write(self.pipeline, prompt, max_tokens)

    def fit(self, data: Any = None, *, callbacks: Sequence[Callback] = (), **keywords: Any) -> History:
        """Trains up to `steps`. Keywords are options of the run, such as `out` and `eval_every`."""
        return setup.fit(self, data, callbacks=callbacks, **keywords)

    def state(self) -> TrainerState:
        """With several ranks, all of them must call it."""
        optimizer, group = self._optimizer, self._group
        arrays = {
            "first_moment": optimizer.first_moment.buffer,
            "second_moment": optimizer.second_moment.buffer,
        }
        if group.steps:
            arrays["gradient"] = self.ranks.total(self._gradients.buffer)
        values = {
            "steps_done": self.steps_done,
            "updates": optimizer.updates,
            "skipped_updates": self.skipped_updates,
            "accumulation": ACCUMULATION.store(group),
            "levels": self._engine.levels_to_json(),
        }
        return TrainerState(arrays, values)

    def restore(self, state: TrainerState) -> None:
        optimizer, values = self._optimizer, state.values
        try:
            group = _Accumulation(**ACCUMULATION.load(values["accumulation"]))
            targets = {"first_moment": optimizer.first_moment, "second_moment": optimizer.second_moment}
            targets |= {"gradient": self._gradients} if group.steps and self.ranks.rank == 0 else {}
            for name, flat in targets.items():
                if state.arrays[name].shape != flat.buffer.shape:
                    raise ValueError(f"{name} has {state.arrays[name].size} values, not {flat.buffer.size}")
            counts = [int(values[name]) for name in ("steps_done", "updates", "skipped_updates")]
            self._engine.restore_levels(values["levels"])
        except (KeyError, TypeError, ValueError) as problem:
            raise Error(f"the stored state does not fit this trainer: {problem}") from None
        self.steps_done, optimizer.updates, self.skipped_updates = counts
        if "gradient" not in targets and self._group.steps:
            self._gradients.buffer.fill(0)
        self._group = group
        for name, flat in targets.items():
            flat.buffer[:] = state.arrays[name]

    def close(self) -> None:
        """Unloads the programs. The model stays usable."""
        self._closed = True
        self._engine.close()
        self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise Error("this trainer is closed; make a new one")

    def _check(self, tokens: ArrayLike, mask: ArrayLike | None, may_be_smaller: bool = False) -> CheckedBatch:
        self._require_open()
        if self.model.adapter is not self._adapter:
            raise Error("the model's adapter was added or merged after this trainer was made; make a new one")
        self._adopt_replaced_arrays()
        batch = check_batch(self._engine.recipe, tokens, mask, may_be_smaller)
        if not batch.count and not may_be_smaller and self.ranks.size == 1:
            raise Error("the mask leaves no target to learn from")
        return batch

    def _adopt_replaced_arrays(self) -> None:
        """After `model.parameters[name] = array`, the optimizer would go on updating the old one."""
        tensors = (self._adapter or self.model).parameters
        if any(tensors.get(name) is not view for name, view in self._parameters.arrays.items()):
            self._parameters.adopt(tensors)
            self.model.revision += 1

    def _accumulate(self, batch: CheckedBatch, closes: bool) -> tuple[float, int, bool]:
        """The mean loss and the number of targets over all ranks, and whether the gradient can be trusted."""
        if self.steps_done:
            overlap = self._reduction.layer_done if closes and self.ranks.size > 1 else None
            loss, trusted = self._engine.backward(batch, overlap)
        else:
            loss, trusted = self._engine.calibrate(batch), True
        if self.ranks.size == 1:
            return loss / batch.count, batch.count, trusted
        with self.counters.timed("reduce"):
            if closes:
                self._reduction.complete()
            loss, count = self.ranks.total(np.array([loss, batch.count], np.float64)).tolist()
        return loss / max(count, 1), int(count), trusted

    def _update(self, lr: float) -> float | None:
        """Gives the gradient's norm, or None if the update was skipped."""
        engine, group = self._engine, self._group
        scale = 1 / (max(group.targets, 1) * token_weight(engine.recipe))
        with self.counters.timed("update"):
            norm = self._optimizer.gradient_norm(scale) if group.trusted else math.inf
            good = math.isfinite(norm)
            self._reset_group(clear=not good)
            if not good:
                self.skipped_updates += 1
                return None
            try:
                self._optimizer.update(lr, scale, norm, engine.pipeline.weights, self.counters)
            except BaseException as error:
                # Some tensors have moved: none may keep its gradient, or its old copy on the device.
                self._reset_group(clear=True)
                self.model.revision += 1
                if isinstance(error, WeightRangeError):
                    raise health.diverged(self.steps_done, str(error), self.options.lr) from None
                raise
            engine.pipeline.mark_updated(baked_too=engine.recipe.trains_base)
        return norm

    def _reset_group(self, clear: bool) -> None:
        self._group = _Accumulation()
        if clear:
            self._gradients.buffer.fill(0)


def _apply_to_model(model: Model, options: Options, keywords: Collection[str]) -> Options:
    """Options that speak of the model, which is already loaded, take effect or are refused."""
    if "scratch" in keywords and options.scratch and model.pretrained:
        raise Error("scratch is set when the model is loaded, as in ane_train.load(source, scratch=True)")
    if options.adapter and model.adapter is None:
        formats.read_adapter(options.adapter, model)
    elif options.adapter and "adapter" in keywords:
        raise Error(f"the model has an adapter already; to start from {options.adapter}, load it afresh")
    options = with_adapter(options, model.adapter)
    check_lora_options(options)
    return options
