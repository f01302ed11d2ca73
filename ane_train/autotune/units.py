"""Decides which unit runs a job: the Neural Engine, its emulator or the GPU."""

from __future__ import annotations

import logging

from ane_train.autotune.memory import Budget, own_memory
from ane_train.autotune.split import is_on_gpu
from ane_train.device import Device, open_device
from ane_train.device.ane import system
from ane_train.gpu import Gpu, has_gpu, open_gpu
from ane_train.kernels.choices import is_exact
from ane_train.model import Model
from ane_train.options import PROGRAM_OPTIONS, Options
from ane_train.parallel.ranks import Ranks
from ane_train.support.errors import Error

logger = logging.getLogger("ane_train")


def open_unit(options: Options, ranks: Ranks | None = None, quietly: bool = False) -> Device | Gpu:
    """Opens the unit that trains or scores. On a Mac, `auto` never falls back on the emulator.

    All of the ranks must call it. If one has to take the GPU, all do.
    """
    if is_on_gpu(options):
        return open_gpu("--device gpu" if options.device == "gpu" else "a --gpu-share above 0")
    if options.gpu_share:
        open_gpu("a --gpu-share above 0")
    reason = _lack_of_neural_engine() if options.device == "auto" else None
    if (ranks or Ranks()).largest(reason is not None)[0]:
        return gpu_instead(reason or "another process of this run has none", quietly)
    return open_device(options.device, options.chip, exact=is_exact(options))


def gpu_instead(reason: str, quietly: bool = False) -> Gpu:
    """Opens the GPU in place of a Neural Engine that cannot be used, and says why."""
    try:
        gpu = open_gpu("the GPU")
    except Error as error:
        raise Error(
            f"the Neural Engine is unavailable: {reason}\nAnd {error}. Or else --device emulator runs on "
            "the CPU, slowly"
        ) from None
    if not quietly:
        logger.warning("using the GPU, because the Neural Engine is unavailable: %s", reason)
    return gpu


def generates_on_gpu(options: Options) -> bool:
    """Says whether text is written on the GPU, as it is by default on a Mac, where that is far quicker."""
    if options.device != "auto":
        return options.device == "gpu"
    is_about_programs = any(getattr(options, name) != getattr(Options, name) for name in PROGRAM_OPTIONS)
    return not is_about_programs and options.offload != "on" and system.this_mac() is not None and has_gpu()


def samples_on_gpu(model: Model, asked: Options, resolved: Options, is_often: bool) -> bool:
    """Says whether a model that the device trains writes text on the GPU, which `is_often` keeps it there."""
    if resolved.offload == "on":
        if asked.sample_on == "gpu":
            raise Error("--sample-on gpu needs all weights in memory, and this run leaves them on disk")
        return False
    if asked.sample_on == "gpu":
        open_gpu("--sample-on gpu")
    if asked.sample_on != "auto":
        return asked.sample_on == "gpu"
    if not generates_on_gpu(Options(device=asked.device)):
        return False
    # Streamed weights are shared with the GPU, and other frozen ones need a copy only during a sample.
    is_shared = model.adapter and (resolved.weights == "streamed" or not is_often)
    return fits_on_gpu(
        model, resolved.quantize, 0 if is_shared else Budget.of(model).estimate(resolved).total
    )


def fits_on_gpu(model: Model, quantize: str, beside: int = 0) -> bool:
    """Says whether memory holds all of the model, with so many other bytes. The device could stream it."""
    estimate = Budget.of(model, backward=False).estimate(Options(device="gpu", quantize=quantize))
    return estimate.total + beside <= own_memory()


def _lack_of_neural_engine() -> str | None:
    """Gives the reason why this Mac's Neural Engine cannot be used, or None if it can or this is no Mac."""
    from ane_train.device import ane

    return ane.unavailable_reason() if system.this_mac() else None
