"""Forecasts a job on the Neural Engine, on the GPU and on both, with the choices that a Mac would make."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ane_train.autotune.autotuner import sharings
from ane_train.autotune.cost import (
    EXP_SECONDS,
    HOST_BANDWIDTH,
    SGEMM_FLOPS,
    UPDATE_BYTES,
    CostModel,
    StepEstimate,
)
from ane_train.autotune.folds import FIXED_TOKENS, best_fold, with_reading_hidden
from ane_train.autotune.gpu_cost import BESIDE_DEVICE, TRAINING_SHARE, GpuModel
from ane_train.autotune.gpu_share import LEAST_GAIN, Times, best_gpu_rows, shared_fold, with_whole_rows
from ane_train.autotune.memory import Budget, MemoryEstimate, teacher_budget
from ane_train.autotune.split import Split, is_on_gpu
from ane_train.autotune.teacher_options import most_teacher_rows, teacher_options
from ane_train.kernels import Spec
from ane_train.kernels.choices import folded_steps, with_defaults
from ane_train.options import Options
from ane_train.support.errors import Error

GRADIENT_BYTES = 3 * 4
"""For each trained parameter, the host adds the GPU's gradient to its own after every pass."""
REFRESH_BYTES = 2 * 4
"""And after every update it copies the parameter to the GPU."""
TEACHER_EXPONENTIALS = 4
"""What a teacher adds for each logit: its own sum, the divergence, and both models' for the gradient."""
SHORT_CACHE = 512
SHARES = ("classifier_share", "dw_share")


@dataclass(frozen=True)
class Forecast:
    """`options` has every `auto` settled. Its choices of programs are those of the device's rows."""

    options: Options
    step: StepEstimate
    memory: MemoryEstimate


class Forecaster:
    """Models one job on one Mac. It reads no weights, and runs nothing."""

    def __init__(self, budget: Budget, costs: CostModel, gpu: GpuModel) -> None:
        self._budget, self._costs, self._gpu = budget, costs, gpu
        self._known: dict[tuple[Options, bool], Forecast] = {}
        self._steps: dict[tuple[Options, int], StepEstimate] = {}
        self._shares: dict[str, float] = {}

    def as_asked(self, asked: Options) -> Forecast:
        """Settles the share, and leaves the other choices at their plain defaults."""
        if self._budget.offloads(asked):
            asked = with_reading_hidden(asked.replace(gpu_share=0.0), self._budget)
        if asked.gpu_share == "auto" and not is_on_gpu(asked):
            asked = asked.replace(gpu_share=self._search(asked)[0])
        if asked.gpu_share and not is_on_gpu(asked):
            asked = with_whole_rows(asked.replace(fold=shared_fold(self._budget, asked)))
        return self._forecast(asked, is_tuned=False)

    def on_device(self, asked: Options) -> Forecast:
        alone = with_reading_hidden(asked.replace(device="auto", gpu_share=0.0), self._budget)
        alone = self._budget.choose(alone)
        fold = best_fold(alone, self._budget) if asked.plan == "auto" else folded_steps(alone)
        return self._forecast(alone.replace(fold=fold))

    def on_gpu(self, asked: Options) -> Forecast:
        return self._forecast(asked.replace(device="gpu", gpu_share=0.0, offload="off"))

    def on_both(self, asked: Options) -> Forecast | None:
        """Takes the share that is asked for, or else the quickest. Gives None if the rows cannot be split."""
        if self._budget.offloads(asked):
            return None
        if not is_on_gpu(asked) and asked.gpu_share not in (0, "auto"):
            return self._forecast(with_whole_rows(asked.replace(fold=shared_fold(self._budget, asked))))
        splits = [each for each in self._search(asked)[1] if 0 < float(each.options.gpu_share) < 1]
        return min(splits, key=lambda each: (not each.memory.fits, each.step.seconds), default=None)

    def written_per_s(self, asked: Options) -> tuple[float, float]:
        """Gives the tokens a second of one short reply, on the Neural Engine and on the GPU."""
        budget = replace(self._budget, backward=False, cache=SHORT_CACHE)
        options = budget.choose(Options(quantize=asked.quantize))
        on_gpu = self._gpu.token_seconds(budget.bytes_read(options, is_one_token=True))
        return 1 / token_seconds(budget, options, self._costs), 1 / on_gpu

    def writing_fits_on_gpu(self, asked: Options) -> bool:
        """Says whether memory holds all the weights, as generation on the GPU needs."""
        budget = replace(self._budget, backward=False)
        return budget.estimate(Options(device="gpu", quantize=asked.quantize)).fits

    def teacher_tokens_per_s(self, asked: Options) -> float:
        """Gives the rate at which a teacher goes through the data, on the student's unit."""
        assert asked.teacher
        budget, options = teacher_budget(asked.teacher), teacher_options(asked, most_teacher_rows(asked))
        spec = Spec.of(budget.config, options, backward=False)
        if is_on_gpu(options):
            seconds = self._gpu.pass_seconds(spec, spec.rows, budget.bytes_read(options), target_share=0.0)
        else:
            costs = CostModel(self._costs.chip, budget.bytes_per_weight(options))
            seconds = costs.step(spec, vocabulary=1).seconds  # It stops short of its output layer.
        return spec.rows * spec.seq_len / seconds

    def _search(self, asked: Options) -> tuple[float, list[Forecast]]:
        """Gives the share that `auto` would take, and the forecasts that it went by."""
        asked = asked.replace(device="auto", gpu_share="auto")
        folded = asked.replace(fold=shared_fold(self._budget, asked))
        rows, seen = Split.of(folded).rows, []

        def time_split(gpu_rows: int) -> Times:
            try:
                forecast = self._forecast(folded.replace(gpu_share=gpu_rows / rows))
            except Error:  # The other options rule this split out.
                return Times(math.inf, math.inf, math.inf)
            seen.append(forecast)
            step = forecast.step
            whole = step.seconds if forecast.memory.fits else math.inf
            return Times(whole, step.seconds - step.phases.get("gpu", 0.0), step.gpu_seconds)

        return best_gpu_rows(rows, asked.rows_together, time_split) / rows, seen

    def _forecast(self, asked: Options, is_tuned: bool = True) -> Forecast:
        if (asked, is_tuned) not in self._known:
            split = Split.of(options := self._budget.choose(asked))
            step = StepEstimate(0, {}, 0.0, 0.0, 0, 0)
            if split.device_rows:
                chosen = self._tuned(split.on_device) if is_tuned else with_defaults(split.on_device)
                options = split.with_choices(chosen)
                step = self._device_step(chosen, self._budget.weight_sets(options))
            if split.gpu_rows:
                step = self._with_gpu(step, split)
            memory = self._budget.estimate(options)
            self._known[asked, is_tuned] = Forecast(with_defaults(options), step, memory)
        return self._known[asked, is_tuned]

    def _device_step(self, options: Options, weight_sets: int = 1) -> StepEstimate:
        if (options, weight_sets) not in self._steps:
            spec, kept = Spec.of(self._budget.config, options), self._budget.kept_layers(options)
            spec = replace(spec, weight_sets=weight_sets, kept_layers=kept)
            step = self._costs.step(spec, options.accum)
            if options.teacher:
                product = _teacher_flops(options) / SGEMM_FLOPS[self._costs.chip.name]
                softmax = TEACHER_EXPONENTIALS * spec.config.vocab_size * EXP_SECONDS
                step = replace(step, phases=step.phases | {"teacher": step.tokens * (product + softmax)})
            self._steps[options, weight_sets] = step
        return self._steps[options, weight_sets]

    def _tuned(self, asked: Options) -> Options:
        """Improves one way of sharing work between the host and the device at a time.

        Each try takes a dry run, so the shares that suit the first rows are kept for any others.
        """
        best = with_defaults(asked).replace(**self._shares)
        ways = sharings(asked, best, Spec.of(self._budget.config, best))
        for name in ("lanes",) if self._shares else ("lanes", *SHARES):
            near = [each for each in ways if each == best.replace(**{name: getattr(each, name)})]
            # Shares take little memory, which matters only where it is so short that weights stay on disk.
            is_tight = name == "lanes" or best.offload == "on"
            fitting = [
                each for each in near if each == best or not is_tight or self._budget.estimate(each).fits
            ]
            best = min(fitting, key=lambda each: self._device_step(each).seconds, default=best)
        self._shares = {name: getattr(best, name) for name in SHARES}
        return best

    def _with_gpu(self, on_device: StepEstimate, split: Split) -> StepEstimate:
        options, budget = split.options, self._budget
        spec, trained = Spec.of(budget.config, split.on_gpu), budget.trained_count(options)
        passes = -(-options.accum // spec.fold)
        busy = self._gpu.pass_seconds(spec, split.gpu_rows, budget.bytes_read(options))
        busy += split.gpu_rows * spec.seq_len * _teacher_flops(options) / (TRAINING_SHARE * self._gpu.flops)
        phases = dict(on_device.phases)
        update = phases.pop("update", UPDATE_BYTES * trained / HOST_BANDWIDTH / passes)
        if split.device_rows:
            busy *= BESIDE_DEVICE
        phases["gpu"] = max(0.0, busy - sum(phases.values())) + GRADIENT_BYTES * trained / HOST_BANDWIDTH
        phases["update"] = update + REFRESH_BYTES * trained / HOST_BANDWIDTH / passes
        tokens = options.batch_size * options.seq_len * options.accum // passes
        return replace(on_device, tokens=tokens, phases=phases, gpu_seconds=busy)


def token_seconds(budget: Budget, options: Options, costs: CostModel) -> float:
    """Gives the seconds in which the Neural Engine writes a token, for a budget that has a cache."""
    spec = Spec.of(budget.config, options, backward=False, cache=budget.cache)
    spec = replace(spec, weight_sets=budget.weight_sets(options), kept_layers=budget.kept_layers(options))
    return costs.step(spec).seconds


def _teacher_flops(options: Options) -> int:
    """Counts the operations of a teacher's output layer, if there is one, for one target."""
    if not options.teacher:
        return 0
    config = teacher_budget(options.teacher).config
    return 2 * config.vocab_size * config.hidden_size


def gain_from_gpu(
    budget: Budget, gpu: GpuModel, options: Options, step_seconds: float, target_share: float
) -> tuple[float, float]:
    """Gives the best share for a run whose steps took that long without the GPU, and its speed-up.

    It builds no program, so it takes no time to speak of.
    """
    spec, weight_bytes = Spec.of(budget.config, options), budget.bytes_read(options)
    together, rows = options.rows_together, spec.step_rows
    whole = step_seconds * spec.fold
    copies = GRADIENT_BYTES * budget.trained_count(options) / HOST_BANDWIDTH

    def seconds(gpu_rows: int) -> float:
        on_gpu = gpu.pass_seconds(spec, gpu_rows, weight_bytes, target_share)
        if gpu_rows == rows:
            return on_gpu + copies
        left = ((rows - gpu_rows) * spec.seq_len + FIXED_TOKENS) / (rows * spec.seq_len + FIXED_TOKENS)
        return max(whole * left, BESIDE_DEVICE * on_gpu) + copies

    best = min([*range(together, rows, together), rows], key=seconds)
    gain = whole / seconds(best)
    return (best / rows, gain) if gain >= LEAST_GAIN else (0.0, 1.0)
