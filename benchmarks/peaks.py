"""The peak memory of a whole `train` command, beside the estimate that it starts with."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from cases import Case
from random_checkpoints import SHAPES, write_checkpoint

from ane_train import Error, formats
from ane_train.autotune.memory import LIMIT_VARIABLE, Budget
from ane_train.cli.main import main
from ane_train.device.emulator.device import EmulatorRequest
from ane_train.kernels.choices import with_defaults
from ane_train.options import Options, flag
from ane_train.support import native


def measure_peak(case: Case) -> dict[str, Any]:
    """The case's steps, with an update and a checkpoint, from a file of random weights."""
    settings = dict(case.options)
    bits, limit, quick = (settings.pop(name) for name in ("bits", "limit_gb", "quick"))
    runs_once = settings.pop("once", False)
    settings |= {"batch_size": case.batch_size, "seq_len": case.seq_len}
    if limit:
        os.environ[LIMIT_VARIABLE] = str(limit)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        write_checkpoint(folder, SHAPES[case.model], bits)
        if shape := settings.get("teacher"):
            (teacher := folder / "teacher").mkdir()
            write_checkpoint(teacher, SHAPES[shape], 4)
            settings["teacher"] = str(teacher)
        config = formats.peek_config(folder)
        estimate = Budget(config, formats.peek_storage(folder)).check(Options(**settings, steps=1))
        tokens = np.random.default_rng(0).integers(min(config.vocab_size, 2**16), size=64 * case.seq_len)
        tokens.astype(np.uint16).tofile(folder / "tokens.bin")
        settings |= {"model": folder, "data": folder / "tokens.bin", "out": folder / "run"}
        settings |= {"steps": case.steps, "eval_batches": 0}
        words = [
            str(word) for key, value in settings.items() if value is not None for word in (flag(key), value)
        ]
        if runs_once:
            stack.enter_context(_without_repeats())
        if quick:
            stack.enter_context(_without_arithmetic())
        if quick and settings.get("gpu_share"):
            stack.enter_context(patch("ane_train.gpu.matrices.Quantized._product", _no_quantized_product))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        start = time.process_time()
        if main(["train", *words]):
            raise Error("the train command failed")
    chosen = with_defaults(estimate.options)
    return {
        "estimate_bytes": estimate.total,
        "parts": estimate.parts,
        "choice": {name: getattr(chosen, name) for name in ("weights", "recompute", "offload")},
        "cpu_s": time.process_time() - start,
    }


def _no_quantized_product(matrix: Any, x: Any, transpose: bool) -> Any:
    """Gives zeros that take a product's memory, and that wait for its input."""
    import mlx.core as mx

    rows = len(matrix.scales)
    return x.sum(axis=-1, keepdims=True) * mx.zeros(rows if transpose else matrix.size // rows)


@contextlib.contextmanager
def _without_repeats() -> Iterator[None]:
    """The step runs once, at its first fp16 scales, and its batch is not scored again at the end."""
    with (
        patch("ane_train.runtime.scales.MOST_TRIES", 1),
        patch("ane_train.runtime.executor.MOST_TRIES", 1),
        patch("ane_train.runs.stepping.health.DivergenceWatch.check_end"),
    ):
        yield


@contextlib.contextmanager
def _without_arithmetic() -> Iterator[None]:
    """All memory is touched as usual, but the output layer and all but a program's first run give zeros."""
    computed: set[object] = set()
    run = EmulatorRequest.run

    def run_once(request: EmulatorRequest) -> None:
        # The host divides by the sums of attention's blocks, so those keep the values of their first run.
        is_block = "block" in (program := request._program).label
        if (key := request if is_block else program) not in computed:
            computed.add(key)
            run(request)
        for name in () if is_block else next(iter(program.module.functions.values())).outputs:
            request._ports[name].data.fill(0)

    def no_product(a: np.ndarray, b: np.ndarray, c: np.ndarray, *_: object) -> None:
        c.fill(0)

    with patch.object(EmulatorRequest, "run", run_once), patch.object(native, "gemm", no_product):
        yield
