"""Places a job that trains or scores: on which units it runs, and with which choices."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ane_train.autotune.autotuner import check_positions, choose
from ane_train.autotune.executors import AnyExecutor, open_executor, open_gpu_executor
from ane_train.autotune.gpu_share import settle_share
from ane_train.autotune.job import Job
from ane_train.autotune.memory import Budget
from ane_train.autotune.split import Split, excludes_gpu, is_on_gpu
from ane_train.autotune.units import gpu_instead, open_unit
from ane_train.device import Device
from ane_train.gpu import Gpu, open_gpu
from ane_train.kernels.choices import folded_steps
from ane_train.model import Model
from ane_train.options import PROGRAM_OPTIONS, Options, flag
from ane_train.parallel.ranks import Ranks
from ane_train.selftest import SelfTestError


@dataclass(frozen=True)
class Placement:
    """`options` has every `auto` settled. `job` and `on_device` are None if the GPU runs everything."""

    model: Model
    unit: Device | Gpu
    options: Options
    job: Job | None = None
    on_device: Options | None = None

    def open(self, gradients: Mapping[str, np.ndarray] | None, vocabulary: np.ndarray | None) -> AnyExecutor:
        split = Split.of(self.options)
        if self.job:
            return open_executor(self.job, split, self.on_device, gradients, vocabulary)
        return open_gpu_executor(self.model, split, gradients, vocabulary)


def place(
    model: Model, asked: Options, ranks: Ranks, vocabulary: int | None, backward: bool, may_fold: bool
) -> Placement:
    """Opens the units, and settles every choice. All of the ranks must call it, and get the same."""
    unit = open_unit(asked, ranks)
    if asked.device == "gpu":
        _warn_of_idle_options(asked)
    if not isinstance(unit, Gpu):
        try:
            if placed := _with_device(Job(model, unit, backward, ranks, vocabulary), asked, may_fold):
                return placed
            asked, gpu = asked.replace(gpu_share=1.0), open_gpu()
        except SelfTestError as problem:
            if asked.device != "auto" or unit.name != "ane" or excludes_gpu(asked):
                raise
            gpu = gpu_instead(f"it fails its self-test. {problem}")
        unit.close()
        unit = gpu
    check_positions(model.config, asked)
    budget = Budget.of(model, backward)
    if budget.offloads(asked):  # It was let through for the device, which can leave the weights on disk.
        budget.check(asked.replace(device="gpu"))
    options = budget.fit(asked.replace(device="gpu"), ranks)
    recompute = "on" if options.recompute == "on" else "off"
    return Placement(model, unit, options.replace(fold=folded_steps(options), recompute=recompute))


def _with_device(job: Job, asked: Options, may_fold: bool) -> Placement | None:
    """Gives None if the GPU turns out to be quicker by itself."""
    options = settle_share(job, asked, may_fold)
    if is_on_gpu(options):
        return None
    if not options.gpu_share:
        chosen = choose(job, options, may_fold)
        return Placement(job.model, job.device, chosen, job.with_spare_memory(chosen), chosen)
    split = Split.of(job.budget.fit(options, job.ranks))
    on_device = choose(job, split.on_device)
    chosen = split.with_choices(on_device)
    return Placement(job.model, job.device, chosen, job.with_spare_memory(chosen), on_device)


def _warn_of_idle_options(asked: Options) -> None:
    idle = [name for name in PROGRAM_OPTIONS if getattr(asked, name) != getattr(Options, name)]
    idle += ["gpu_share"] if asked.gpu_share not in (0, 1) else []
    if idle:
        logging.getLogger("ane_train").warning("--device gpu makes no use of %s", ", ".join(map(flag, idle)))
