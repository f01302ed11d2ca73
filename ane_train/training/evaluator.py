"""Puts a model on a device, and measures it there."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ane_train.autotune.lora_options import with_adapter
from ane_train.autotune.placement import place
from ane_train.autotune.split import Split
from ane_train.data import Batch
from ane_train.gpu import open_gpu
from ane_train.model import FlatParameters, Model, mapped
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.batch import check_batch, check_vocabulary
from ane_train.runtime.schedule import Counters
from ane_train.support.errors import Error
from ane_train.training.losses import Loss, Score
from ane_train.training.objectives import OBJECTIVES, Objective, named_objective, objective_name
from ane_train.training.objectives.base import Arrays
from ane_train.training.pieces import is_in_pieces, outputs_in_pieces
from ane_train.training.step_check import FALLBACK_CHOICES, StepCheck, can_check


class Evaluator:
    """Gives losses and log-probabilities, with no gradients, optimizer state or backward programs."""

    _is_evaluating = False

    def __init__(self, model: Model, options: Options | None = None, **keywords: Any) -> None:
        options = (options or Options()).replace(**keywords).replace(lora_rank=0, lora_alpha=None)
        options = options.replace(loss=named_objective(options))
        options = dataclasses.replace(options, given=frozenset())  # The model has the last word on LoRA.
        self._open(model, with_adapter(options, model.adapter), Ranks(), None, backward=False)

    @property
    def counters(self) -> Counters:
        return self._executor.counters

    @property
    def units(self) -> str:
        """A description of the device, and of the GPU's part if it works beside that."""
        split = Split.of(self.resolved_options)
        if not split.gpu_rows or not split.device_rows:
            return self.device.description
        return f"{self.device.description}; {split.gpu_rows} of {split.rows} rows on {open_gpu().description}"

    def evaluate(
        self, tokens: ArrayLike | Batch, mask: ArrayLike | None = None, segments: ArrayLike | None = None
    ) -> tuple[float, int]:
        """Gives the sum of the losses, and the number of targets. It leaves training undisturbed."""
        score = self.score(tokens, mask, segments)
        return score.totals["loss"], score.count

    def score(
        self, tokens: ArrayLike | Batch, mask: ArrayLike | None = None, segments: ArrayLike | None = None
    ) -> Score:
        """Gives the totals of the objective's loss and of its metrics."""
        with self._in_use():
            loss = self._own_loss(self._batch(tokens, mask, segments, may_be_smaller=True))
            return loss.score(self._logprobs(loss.batch))

    def logprobs(
        self, tokens: ArrayLike | Batch, segments: ArrayLike | None = None, adapter: bool = True
    ) -> np.ndarray:
        """Gives each target's log-probability, [rows, seq_len]. With no `adapter`, the base's.

        It is 0 for a target that starts a new example, and for one that a Batch's mask leaves out.
        """
        with self._in_use():
            batch = self._batch(tokens, None, segments, may_be_smaller=True)
            if not adapter and not self.model.adapter:
                raise Error("adapter=False gives the base under a LoRA adapter, and this model has none")
            return self._logprobs(batch) if adapter else self.logprobs_with(batch, None)

    def logprobs_with(self, batch: Batch, adapter: Arrays | None) -> np.ndarray:
        """Gives `logprobs` with other LoRA matrices in place of the model's, or with none."""
        with self._in_use():
            batch = self._batch(batch, None, None, may_be_smaller=True)
            with self.evaluating():
                return self._checked(self._executor.logprobs_with(batch, adapter))

    def features(self, batch: Batch) -> np.ndarray:
        """Gives the input of the output layer for each target that counts, [targets, width]."""
        with self._in_use():
            batch = self._batch(batch, None, None, may_be_smaller=True)
            self._check_scoring(batch)
            return self._checked(self._executor.features(batch))

    def evaluator_of(self, model: Model, options: Options) -> Evaluator:
        """Opens another model for an objective, such as its teacher."""
        return Evaluator(model, options)

    def check_scores(self) -> None:
        """Has the GPU check the Neural Engine on the last batch that was scored, as it did on the first."""
        with self._in_use():
            if self._check and self._last_scored and self._scored > 1:
                self._run_check(self._last_scored, self._scored)

    def objective(self, paired: bool) -> Objective:
        """Gives the objective that the options name, or for `auto` the one for this kind of record."""
        if self.options.loss == "auto" and (pooling := self.model.config.pooling):
            return self._objective_named("reward" if paired else pooling.loss)
        return self._objective_named(objective_name(self.options.loss, paired))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lets each of many calls of `evaluate` start from the last one's fp16 scales. Take no step in it."""
        with self._in_use():
            is_inner, self._is_evaluating = self._is_evaluating, True
            try:
                with nullcontext() if is_inner else self._executor.keeping_scales():
                    yield
            finally:
                self._is_evaluating = is_inner

    def close(self) -> None:
        """Unloads the programs. The model stays usable."""
        with self._lock:
            self._closed = True
            for objective in self._objectives.values():
                objective.close()
            self._executor.close()
            self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(
        self,
        model: Model,
        options: Options,
        ranks: Ranks,
        vocabulary: np.ndarray | None,
        backward: bool,
        reads_ahead: bool = False,
    ) -> None:
        model.check_arrays()
        self.model, self.options, self.ranks = model, options, ranks
        vocabulary = None if vocabulary is None else check_vocabulary(model.config, vocabulary)
        words = None if vocabulary is None else len(vocabulary)
        placement = place(model, options.in_pieces(), ranks, words, backward, reads_ahead)
        self.device, self.resolved_options = placement.unit, placement.options
        gradients = self._make_gradients()
        self._adapter = model.adapter
        self._lock = threading.RLock()
        self._closed = False
        self._executor = placement.open(gradients.arrays if gradients else None, vocabulary)
        self._check: StepCheck | None = None
        job, on_device = placement.job, self._executor.on_device
        if job and on_device and placement.on_device and job.device.name == "ane" and can_check(job):
            self._check = StepCheck(job, on_device, options, placement.on_device, gradients, vocabulary)
        self._scored = 0
        self._last_scored: Batch | None = None
        self._objectives: dict[str, Objective] = {}
        if options.loss != "auto":
            self._objective_named(options.loss)  # It may have to remember the model as it is now.

    def _make_gradients(self) -> FlatParameters | None:
        return None

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """All calls share the same surfaces, so those of several threads take turns."""
        with self._lock:
            if self._closed:
                raise Error("this trainer is closed; make a new one")
            yield

    def _batch(self, tokens: Any, mask: Any, segments: Any, may_be_smaller: bool = False) -> Batch:
        if self.model.adapter is not self._adapter:
            raise Error("the model's adapter was added or merged after this trainer was made; make a new one")
        self.model.check_arrays()
        if isinstance(tokens, Batch) and (mask is not None or segments is not None):
            raise Error("a Batch holds its own mask and segments; give either the Batch, or its arrays")
        batch = tokens if isinstance(tokens, Batch) else Batch(tokens, mask, segments)
        batch = check_batch(self._executor.spec, batch, may_be_smaller)
        self._executor.admit(batch)
        return batch

    def _objective_named(self, name: str) -> Objective:
        if name not in self._objectives:
            self._objectives[name] = OBJECTIVES[name](self, self.options)
        return self._objectives[name]

    def _own_loss(self, batch: Batch) -> Loss:
        for name in batch.arrays:
            if not any(name in kind.batch_arrays for kind in OBJECTIVES.values()):
                raise Error(f"the batch has an array named {name}, which no loss uses")
        return self.objective(batch.paired).loss(batch)

    def _logprobs(self, batch: Batch) -> np.ndarray:
        self._check_scoring(batch)
        with self.evaluating():
            if is_in_pieces(batch):
                return self._checked(outputs_in_pieces(self._executor, batch))
            return self._checked(self._executor.logprobs(batch))

    def _check_scoring(self, batch: Batch) -> None:
        if self._check and self._check.is_due():
            self._run_check(batch, self._scored)
        self._scored, self._last_scored = self._scored + 1, batch

    def _run_check(self, batch: Batch, done: int, weight: float = 1.0) -> None:
        """Has the GPU check the Neural Engine, and follows any fallback that this takes."""
        assert self._check
        try:
            with self.counters.timed_as_one("check"):
                self._check.run(batch, done, weight)
        finally:
            taken = {name: getattr(self._check.options, name) for name in FALLBACK_CHOICES}
            self.resolved_options = self.resolved_options.replace(**taken)

    def _checked(self, logprobs: np.ndarray) -> np.ndarray:
        mapped.check_all(self.model.parameters.values())  # A file that was cut short reads as zeros.
        return logprobs
