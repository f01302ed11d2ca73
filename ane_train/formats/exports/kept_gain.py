"""Measures how much of a fine-tune a rounding keeps, and finds one that keeps enough.

The run's gain is the base's held-out loss less its own. The export's gain is measured from the base rounded
alike, so that what rounding costs any model does not count as a lost fine-tune.
"""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ane_train.formats.rounded_model import RoundedModel, Rounding
from ane_train.model import Model
from ane_train.model.quantized import release
from ane_train.support.allowances import is_allowed, stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.noise import standard_error_of_total

log = logging.getLogger("ane_train")

LEAST_SHARE = 0.95
_STANDARD_ERRORS = 2
_FEW_PARAMETERS = 10**8


class Loss(NamedTuple):
    """A model's mean loss by the run's objective."""

    mean: float
    by_example: np.ndarray
    """Each example's part of the total and of its count, as [examples, 2]."""
    examples: str
    """What was scored, such as `6 held-out examples`."""


@dataclass(frozen=True)
class Kept:
    """Says how an export is rounded, and what it keeps of its fine-tune."""

    weights: str
    """Such as `bf16` or `4 bits`."""
    gain: float | None = None
    """The share of the gain in held-out loss. None where there is no such gain to measure."""
    change: float | None = None
    """Otherwise, the share of the change to the weights. None where the base is not known."""
    losses: Mapping[str, float] | None = None
    """Those of `base`, `run`, `rounded_base` and `export` that were measured."""
    examples: str = ""
    why_no_gain: str = ""
    is_enough: bool = True

    @property
    def is_rounded(self) -> bool:
        return self.weights != "fp32"

    def __str__(self) -> str:
        if not self.is_rounded:
            return "is exact"
        losses = {name: f"{loss:.4f}" for name, loss in (self.losses or {}).items()}
        if self.gain is not None:
            return (
                f"keeps {_percent(self.gain)} of the fine-tune's gain on {self.examples}: the loss falls "
                f"from {losses['rounded_base']} to {losses['export']}, and in the run from "
                f"{losses['base']} to {losses['run']}"
            )
        parts = []
        if self.change is not None:
            parts.append(f"keeps {_percent(self.change)} of the fine-tune's change to the weights")
        if losses:
            parts.append(f"has a loss of {losses['export']} on {self.examples}, and the run {losses['run']}")
        return "; it ".join([*parts, f"has no share of a gain to show, because {self.why_no_gain}"])


@dataclass(frozen=True, eq=False)
class GainCheck:
    """Compares rounded forms of `model` with it. They are scored from a file in `scratch`, one at a time."""

    model: Model
    base: Model | None
    loss_of: Callable[[Model], Loss] | None
    why_no_gain: str
    """Why `base` or `loss_of` is missing, if one is."""
    scratch: Path

    def choose(
        self, roundings: Sequence[Rounding], finer: Mapping[str, Rounding], exact: str
    ) -> tuple[RoundedModel, Kept]:
        """Gives the first of `roundings` that keeps enough.

        If none does, the error names the first of the `finer` settings that does, or else the `exact` one.
        """
        tried: list[tuple[RoundedModel, Kept]] = []
        for rounded in self._candidates(roundings):
            if tried:
                log.info(f"In {tried[-1][1].weights} it {tried[-1][1]}. Trying {rounded.rounding}")
            tried.append((rounded, kept := self._measure(rounded)))
            if kept.is_enough:
                return tried[-1]
        rounded, kept = max(tried, key=lambda each: each[1].gain or each[1].change or 0)
        if not is_allowed("rounding"):
            enough = (name for name, each in finer.items() if self._measure(self._suited(each)).is_enough)
            exact = next(enough, exact)
        self._stop(kept, exact)
        return rounded, kept

    def judge_adapter(self, dtype: str, rounded: Model) -> Kept:
        """Judges an adapter whose own matrices are rounded, on a base that is not."""
        kept = self._with_losses(Kept(dtype), lambda: self._loss(rounded), lambda: self._base_loss)
        if not kept.is_enough:
            self._stop(kept, "--dtype fp32")
        return kept

    def _stop(self, kept: Kept, setting: str) -> None:
        problem = f"in {kept.weights} the export {kept}. It must keep {LEAST_SHARE:.0%}"
        stop_unless_allowed("rounding", f"{problem}, which {setting} does")

    def _candidates(self, roundings: Sequence[Rounding]) -> Iterator[RoundedModel]:
        for rounding in roundings:
            yield (rounded := self._suited(rounding))
            # In so few bits, one more does far better than the noise that this adds.
            is_coarse = rounding.codes and rounding.codes.bits < 8
            if not (rounded.rounding.is_stochastic or rounding.is_exact or is_coarse):
                yield replace(rounded, rounding=replace(rounding, is_stochastic=True))

    def _suited(self, rounding: Rounding) -> RoundedModel:
        """Rounds to the nearest value, which has the least error, unless that distorts the change."""
        nearest = RoundedModel(self.model, rounding, self.base)
        share, error = (None if rounding.is_exact else nearest.share_of_change()) or (1.0, 0.0)
        if abs(1 - share) <= max(1 - LEAST_SHARE, _STANDARD_ERRORS * error):
            return nearest
        return replace(nearest, rounding=replace(rounding, is_stochastic=True))

    def _measure(self, rounded: RoundedModel) -> Kept:
        kept = Kept(str(rounded.rounding))
        if rounded.rounding.is_exact:
            return kept
        kept = self._with_losses(
            kept, lambda: self._rounded_loss(rounded), lambda: self._rounded_loss(rounded.of_base())
        )
        if kept.gain is not None or not (measured := rounded.share_of_change()):
            return kept
        share, error = measured
        return replace(kept, change=share, is_enough=share + _STANDARD_ERRORS * error >= LEAST_SHARE)

    def _with_losses(self, kept: Kept, export: Callable[[], Loss], rounded_base: Callable[[], Loss]) -> Kept:
        kept = replace(kept, why_no_gain=self.why_no_gain)
        if not self.loss_of:
            return kept
        if not (run := self._run_loss):
            return replace(kept, why_no_gain="the run could not be scored")
        losses = {"run": run.mean, "export": export().mean}
        kept = replace(kept, losses=losses, examples=run.examples)
        if not self.base:
            return kept
        losses["base"] = self._base_loss.mean
        if not _is_clear_gain(self._base_loss, run):
            return replace(kept, why_no_gain="the run's own gain on them is within their noise")
        losses["rounded_base"] = rounded_base().mean
        share = share_of_gain(**losses)
        return replace(kept, gain=share, is_enough=share >= LEAST_SHARE)

    @cached_property
    def _run_loss(self) -> Loss | None:
        log.info("Scoring the model and its base, before and after rounding")
        try:
            return self._loss(self.model)
        except Error as error:
            stop_unless_allowed("rounding", f"what the rounding keeps cannot be measured: {error}")
            return None

    @cached_property
    def _base_loss(self) -> Loss:
        assert self.base
        return self._loss(self.base)

    def _loss(self, model: Model) -> Loss:
        assert self.loss_of
        # A copy shares the weights, and takes with it the quantised base that scoring may make.
        loss = self.loss_of(model.with_same_weights())
        if model.config.parameter_count() > _FEW_PARAMETERS:
            gc.collect()  # The next model must not meet this one in memory.
        for weight in model.parameters.values():
            release(weight)
        return loss

    def _rounded_loss(self, rounded: RoundedModel) -> Loss:
        path = self.scratch / "scored.safetensors"
        try:
            return self._loss(rounded.as_model(path))
        finally:
            path.unlink(missing_ok=True)


def share_of_gain(base: float, run: float, rounded_base: float, export: float) -> float:
    """Compares the two falls in loss, each as a part of the loss that it starts from.

    Rounding raises a loss roughly by a factor. A base that it has wrecked leaves more to gain, and plain
    differences would count that as kept. They serve only for a loss below zero, as minus a reward is.
    """
    share = (rounded_base - export) / (base - run)
    return share * base / rounded_base if run >= 0 and rounded_base > 0 else share


def _is_clear_gain(before: Loss, after: Loss) -> bool:
    """Says whether the loss has fallen by more than the examples' noise, paired by example."""
    if len(before.by_example) < 2 or before.by_example.shape != after.by_example.shape:
        return after.mean < before.mean
    falls, counts = before.by_example[:, 0] - after.by_example[:, 0], before.by_example[:, 1]
    return bool(falls.sum() > _STANDARD_ERRORS * standard_error_of_total(falls, counts))


def _percent(share: float) -> str:
    """Rounds to whole percent, but never up to the least share."""
    return f"{min(share, LEAST_SHARE - 0.01) if share < LEAST_SHARE else share:.0%}"
