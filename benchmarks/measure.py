"""Measures one case and prints the result as JSON. `run.py` starts this in a fresh process for each."""

from __future__ import annotations

import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from cases import Case
from generation import measure_generation
from peaks import measure_peak
from reading import measure_reading

import ane_train
from ane_train import _native
from ane_train._native import emulator
from ane_train.device.power import PowerMeter
from ane_train.formats import peek_config
from ane_train.kernels.choices import CHOICES
from ane_train.support import native

Result = dict[str, Any]
WARM_UP_STEPS = 2
COUNTERS = ("dispatches", "staged_bytes", "weight_bytes", "compiles")


def batches(case: Case) -> np.ndarray:
    shape = (WARM_UP_STEPS + case.steps, case.batch_size, case.seq_len + 1)
    return np.random.default_rng(0).integers(0, peek_config(case.model).vocab_size, shape)


def time_steps(case: Case, step: Callable[[np.ndarray], float], warmed_up: Callable[[], object]) -> Result:
    """Every step is forward, backward, clipping and an update, by the wall clock."""
    seconds, losses, all_batches = [], [], batches(case)
    with PowerMeter() as meter:
        for index, tokens in enumerate(all_batches):
            if index == WARM_UP_STEPS:
                warmed_up()
                before, cpu_start = meter.read(), time.process_time()
            start = time.perf_counter()
            losses.append(step(tokens))
            seconds.append(time.perf_counter() - start)
        after, cpu_s = meter.read(), time.process_time() - cpu_start
    if not np.isfinite(losses).all():
        raise ane_train.Error(f"the losses are {losses}, so the times mean nothing")
    median = statistics.median(seconds[WARM_UP_STEPS:])
    targets = case.batch_size * (case.seq_len - case.prompt_len)
    return {
        "step_s": median,
        "cpu_s": cpu_s / case.steps,
        "tokens_per_s": case.batch_size * case.seq_len / median,
        "target_tokens_per_s": targets / median,
        "joules_per_target": (after - before).total / (case.steps * targets) if before and after else None,
        "each_step_s": seconds,
    }


def make_trainer(case: Case) -> ane_train.Trainer:
    shape: dict[str, Any] = {"batch_size": case.batch_size, "seq_len": case.seq_len, "accum": 1}
    return ane_train.Trainer(ane_train.load(case.model), **shape | case.options)


def ours(case: Case) -> Result:
    with make_trainer(case) as trainer:
        before: dict[str, float] = {}

        def totals() -> dict[str, float]:
            return {name: getattr(trainer.counters, name) for name in COUNTERS} | trainer.phase_seconds

        mask = np.tile(np.arange(case.seq_len) >= case.prompt_len, (case.batch_size, 1))
        result = time_steps(case, partial(trainer.step, mask=mask), lambda: before.update(totals()))
        if trainer.skipped_updates:
            raise ane_train.Error(f"{trainer.skipped_updates} updates were skipped, which flatters the times")
        each = {name: (total - before.get(name, 0)) / case.steps for name, total in totals().items()}
        chosen = trainer.resolved_options
        return result | {
            "device": trainer.units,
            "emulated": trainer.device.name == "emulator",
            "choice": {name: getattr(chosen, name) for name in (*CHOICES, "gpu_share")},
            "counters": {name: each.pop(name) for name in COUNTERS},
            "programs": trainer.counters.compiles,
            "phase_s": {name: seconds for name, seconds in each.items() if seconds},
        }


def python_time(case: Case) -> Result:
    """A step's time outside native calls, with part of the stopwatch's own cost."""
    # With one thread for the kernels, the sgemm queue has a core of its own and does not interrupt Python.
    _native.set_thread_count(1)
    inside = 0.0

    def stopwatch(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            result = function(*arguments)
            inside += time.perf_counter() - start
            return result

        return timed

    # The emulator's calls are the ones that can be timed from outside; the Python above them is the same.
    model = ane_train.load(case.model)
    options: dict[str, Any] = case.options | {"accum": 1, "device": "emulator"}
    for name in native.__all__:
        if name.islower():
            setattr(native, name, stopwatch(getattr(native, name)))
    methods = [(native.GemmQueue, name) for name in ("submit", "wait", "wait_all")]
    for owner, name in [*methods, (emulator.Request, "run")]:
        setattr(owner, name, stopwatch(getattr(owner, name)))

    # The backward pass binds this one numpy routine when it is built.
    with patch.object(np, "multiply", stopwatch(np.multiply)):
        trainer = ane_train.Trainer(model, batch_size=case.batch_size, seq_len=case.seq_len, **options)
    seconds = []
    with trainer:
        for tokens in batches(case):
            inside, start = 0.0, time.perf_counter()
            trainer.step(tokens)
            seconds.append(time.perf_counter() - start - inside)
    return {"python_s": statistics.median(seconds[WARM_UP_STEPS:])}


def corpus(case: Case) -> Result:
    """Tokenises that much text into an empty cache, then draws batches from it."""
    from pydoc_data.topics import topics

    from ane_train.data import open_dataset

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANE_TRAIN_CACHE"] = folder
        sample, path = "\n".join(topics.values()), Path(folder, "text.txt")
        vocab_size = peek_config(case.model).vocab_size
        shape: dict[str, Any] = {"vocab_size": vocab_size, "seq_len": case.seq_len, "seed": 0}
        path.write_text(sample)
        tokenizer = open_dataset([str(path)], tokenizer=None, **shape).tokenizer
        with path.open("a") as text:
            while text.tell() < case.options["megabytes"] * 1e6:
                text.write(sample)
        start = time.perf_counter()
        dataset = open_dataset([str(path)], tokenizer=tokenizer, **shape)
        opened = time.perf_counter()
        for step in range(1000):
            dataset.train_batch(step * case.batch_size, case.batch_size)
        return {"tokenise_s": opened - start, "batch_s": (time.perf_counter() - opened) / 1000}


def peer(case: Case) -> Result:
    import peers

    trainer = peers.MlxTrainer(case) if case.runner == "mlx-lm" else peers.TorchTrainer(case)
    result = time_steps(case, trainer.step, trainer.phase_s.clear)
    phases = {name: seconds / case.steps for name, seconds in trainer.phase_s.items()}
    return result | {"device": trainer.description, "phase_s": phases}


def peak_memory() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux ru_maxrss starts from the parent's peak.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def overlap(case: Case) -> Result:
    from overlap import measure_overlap  # It needs MLX.

    return measure_overlap(case)


RUNNERS: dict[str, Callable[[Case], Result]] = {
    "ane_train": ours,
    **dict.fromkeys(("torch-cpu", "torch-mps", "mlx-lm"), peer),
    **dict.fromkeys(("generate", "mlx-lm-generate"), measure_generation),
    "python-time": python_time,
    "corpus": corpus,
    "peak": measure_peak,
    "overlap": overlap,
    "reading": measure_reading,
}


def main() -> None:
    case = Case(**json.loads(sys.argv[1]))
    try:
        result = RUNNERS[case.runner](case) | {"peak_bytes": peak_memory()}
        if (limit := case.options.get("limit_gb")) and result["peak_bytes"] > limit * 1e9:
            result["error"] = f"its peak of {result['peak_bytes'] / 1e9:.2f} GB is over {limit} GB"
    except ane_train.Error as error:
        result = {"error": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
