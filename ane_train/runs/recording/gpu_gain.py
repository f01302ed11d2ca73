"""Tells a run that left the GPU free what it is modelled to gain from it."""

from __future__ import annotations

import logging

from ane_train.autotune.forecast import gain_from_gpu
from ane_train.autotune.gpu_cost import GpuModel, chip_and_tier
from ane_train.autotune.memory import Budget
from ane_train.device.ane import system
from ane_train.runs.recording.metrics import Progress
from ane_train.training import Trainer

log = logging.getLogger("ane_train")


def modelled_gpu_gain(trainer: Trainer, progress: Progress) -> dict[str, float] | None:
    """Sets the run's own pace beside the modelled one of this Mac's GPU. The emulator's pace says nothing."""
    options = trainer.resolved_options
    if options.device != "ane" or options.gpu_share or options.offload == "on" or not progress.tokens:
        return None
    try:
        mac = system.this_mac()
        gpu = GpuModel.of(*chip_and_tier(mac.processor if mac else str(options.chip)))
        seconds, targets = progress.training_s / trainer.steps_done, progress.target_tokens / progress.tokens
        share, speed_up = gain_from_gpu(Budget.of(trainer.model), gpu, options, seconds, targets)
    except Exception as error:  # No forecast is worth a run's report.
        log.warning(f"the gain from the GPU was not modelled: {error}")
        return None
    return {"gpu_share": share, "speed_up": speed_up}
