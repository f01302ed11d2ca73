"""Delays the disk and the device by known times, to see that the reading of offloaded weights is hidden."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from cases import Case
from random_checkpoints import SHAPES, write_checkpoint

import ane_train
from ane_train import mil
from ane_train.device.emulator.device import EmulatorProgram, EmulatorRequest
from ane_train.formats.io import tensor_file

MOST_OVER_LONGER = 1.2
DEVICE_FLOPS = 2e8
"""So slow that a dispatch's time is its delay, whatever else the machine is doing."""


class SlowDisk:
    """Serves one read at a time, at `seconds_per_byte`, and counts the reads of each place."""

    def __init__(self) -> None:
        self.seconds_per_byte = 0.0
        self.reads: Counter[tuple[int, int]] = Counter()
        self._free_at, self._lock, self._preadv = 0.0, threading.Lock(), os.preadv

    @property
    def nbytes(self) -> int:
        return sum(size * times for (_, size), times in self.reads.items())

    def preadv(self, descriptor: int, buffers: list[memoryview], offset: int) -> int:
        with self._lock:
            self.reads[offset, len(buffers[0])] += 1
            begins = max(time.perf_counter(), self._free_at)
            due = self._free_at = begins + self.seconds_per_byte * len(buffers[0])
        count = self._preadv(descriptor, buffers, offset)
        _sleep_until(due)
        return count


def measure_reading(case: Case) -> dict[str, Any]:
    """Times a step with no delay on the disk, and then with reads that take `ratios` of that time."""
    options, disk = dict(case.options), SlowDisk()
    ratios = options.pop("ratios")
    options |= {"device": "emulator", "seq_len": case.seq_len, "accum": 1, "offload": "on"}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(tensor_file, "_LARGE_FILE_BYTES", 0),  # as in a real model's file
        patch.object(os, "preadv", disk.preadv),
    ):
        write_checkpoint(Path(folder), SHAPES[case.model], 4)
        model = ane_train.load(folder)
        tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, case.seq_len + 1))
        with ane_train.Trainer(model, **options) as trainer:
            trainer.step(tokens)

            def step_seconds() -> float:
                disk.reads.clear()
                start = time.perf_counter()
                trainer.step(tokens)
                return time.perf_counter() - start

            with patch.object(EmulatorRequest, "run", _paced(EmulatorRequest.run)):
                computing, over_longer = min(step_seconds() for _ in range(case.steps)), {}
                for ratio in ratios:
                    disk.seconds_per_byte = ratio * computing / disk.nbytes
                    seconds = min(step_seconds() for _ in range(case.steps))
                    over_longer[ratio] = seconds / max(computing, disk.seconds_per_byte * disk.nbytes)
    most_reads, worst = max(disk.reads.values()), max(over_longer.values())
    if most_reads > 2 or worst > MOST_OVER_LONGER:
        raise ane_train.Error(
            f"a weight was read {most_reads} times, and a step took {worst:.2f} of the longer"
        )
    return {"computing_s": computing, "most_reads": most_reads, "over_longer": over_longer}


def _paced(run: Callable[[EmulatorRequest], None]) -> Callable[[EmulatorRequest], None]:
    @cache
    def seconds(program: EmulatorProgram) -> float:
        return mil.estimate(program.module.functions["main"], program.device.chip).flops / DEVICE_FLOPS

    def paced(request: EmulatorRequest) -> None:
        due = time.perf_counter() + seconds(request._program)
        run(request)
        _sleep_until(due)

    return paced


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.perf_counter()))
