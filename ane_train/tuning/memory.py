"""Estimates the memory of a run before anything is allocated, and refuses one that cannot fit."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ane_train.errors import Error
from ane_train.kernels import Spec
from ane_train.model import ModelConfig
from ane_train.options import Options, with_defaults
from ane_train.tuning.dry_run import DryRun

INTERPRETER = 200_000_000
LIVE_RESULTS = 4
"""How many intermediates as large as a kernel's largest the device is taken to hold at once."""

LIMIT_VARIABLE = "ANE_TRAIN_MEMORY_GB"
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryEstimate:
    parts: dict[str, int]
    available: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts.items() if size >= 5e7)
        return f"about {self.total / 1e9:.1f} GB of {self.available / 1e9:.1f} GB ({parts})"


def check_memory(config: ModelConfig, options: Options) -> MemoryEstimate:
    estimate = estimate_memory(config, options)
    if estimate.total <= estimate.available:
        return estimate
    separate = with_defaults(options).weights == "separate"
    changes: dict[str, dict[str, object]] = {
        "--weights separate": {} if separate else {"weights": "separate", "quantize": "none"},
        "--batch-size 1 (with a higher --accum)": {"batch_size": 1, "lanes": options.lanes and 1},
        f"--seq-len {min(options.seq_len, 256)}": {"seq_len": min(options.seq_len, 256)},
        "--lora-rank 8": {} if options.lora_rank else {"lora_rank": 8, "dw_share": None},
    }

    def fits(change: dict[str, object]) -> bool:
        return estimate_memory(config, options.replace(**change)).total <= estimate.available

    useful = {name: change for name, change in changes.items() if options.replace(**change) != options}
    if alone := [name for name, change in useful.items() if fits(change)]:
        advice = f"It would fit with {' or '.join(alone)}"
    elif fits({key: value for change in useful.values() for key, value in change.items()}):
        advice = f"It would fit with all of {', '.join(useful)}"
    else:
        advice = "Even LoRA on one short row would not fit: choose a smaller model"
    raise Error(f"this run needs {estimate}. {advice}; or set {LIMIT_VARIABLE} to allow swapping")


def estimate_memory(config: ModelConfig, options: Options, backward: bool = True) -> MemoryEstimate:
    """From what a dry run allocates. Frozen weights are counted in fp32; 16-bit ones take less."""
    dry = DryRun(Spec.of(config, options, backward))
    kernels, adapter = dry.executor.pipeline.plan.all_kernels(), dry.model.adapter
    baked = 2 * sum(
        len(kernel.layers) * kernel.baked_bytes for kernel in kernels
    )  # our blob, and the device's
    scratch = LIVE_RESULTS * max(kernel.largest_result for kernel in kernels)
    weights = [*dry.model.parameters.values(), *(adapter.parameters.values() if adapter else ())]
    return MemoryEstimate(
        {
            "weights": sum(tensor.nbytes for tensor in weights),
            "optimizer": 3 * sum(tensor.nbytes for tensor in dry.trained.values()),
            "device": dry.device.nbytes + baked + scratch,
            "activations": dry.memory.nbytes,
            "Python": INTERPRETER,
        },
        available_memory(),
    )


def available_memory() -> int:
    if text := os.environ.get(LIMIT_VARIABLE):
        try:
            return int(float(text) * 1e9)
        except (ValueError, OverflowError):
            raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}") from None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)
