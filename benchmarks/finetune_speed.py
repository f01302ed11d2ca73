"""The time of `finetune` for each example, beside peft's. They take turns, so both meet the same load."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft_tuner import PeftTuner
from tasks import splits

import ane_train
from ane_train.data import Tokenizer, open_dataset
from ane_train.runs.callbacks import Record, RunInfo

WARM_UP_STEPS = 1
PEFT_BATCH = 4
CLOCKS = {"wall_s": time.perf_counter, "cpu_s": time.process_time}


class Laps:
    """The times for each example in each step."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.start()

    def start(self) -> None:
        self._started = {name: clock() for name, clock in CLOCKS.items()}

    def stop(self, examples: int) -> None:
        self.steps.append(
            {name: (clock() - self._started[name]) / examples for name, clock in CLOCKS.items()}
        )

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(step[name] for step in self.steps[WARM_UP_STEPS:]) for name in CLOCKS}


class TakingTurns(ane_train.Callback):
    """Lets peft take a step after each of ours. All that our loop does between steps counts as our time."""

    def __init__(self, source: str, chats: list[Any], steps: int) -> None:
        self.peft, self.ours, self.theirs = PeftTuner(source), Laps(), Laps()
        self._chats: Iterator[Any] = itertools.cycle(chats)
        self._steps, self._examples = steps, 0

    def on_start(self, run: RunInfo) -> None:
        self.run = run

    def on_step(self, record: Record) -> None:
        self.ours.stop(record["examples"] - self._examples)
        self.theirs.start()
        self.peft.step(list(itertools.islice(self._chats, PEFT_BATCH)), lr=2e-4)
        self.theirs.stop(PEFT_BATCH)
        self.last, self._examples = record, record["examples"]
        self.should_stop = record["step"] == WARM_UP_STEPS + self._steps
        self.ours.start()


def measure(source: str, data: Path | None, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    """`data` is JSON Lines with `messages`. Everything but validation and samples has its default."""
    if data:
        chats = [json.loads(line) for line in data.read_bytes().splitlines() if line.strip()]
    else:
        chats = splits("extraction", 200)["train"]
    turns = TakingTurns(source, chats, steps)
    quiet: dict[str, Any] = {"eval_batches": 0, "sample_tokens": 1, "quiet": True}
    model = ane_train.finetune(source, chats, callbacks=[turns], **quiet, **options)
    if turns.last["skipped_updates"]:
        raise ane_train.Error("updates were skipped, which flatters the times")
    seq_len, tokenizer = turns.run.options.seq_len, Tokenizer(model.tokenizer_files)
    shape: dict[str, Any] = {"vocab_size": model.config.vocab_size, "seq_len": seq_len, "seed": 0}
    ours, theirs = turns.ours.medians(), turns.theirs.medians()
    return {
        "model": source,
        "peft": turns.peft.description,
        "batch_size": turns.run.options.batch_size,
        "seq_len": seq_len,
        "padding_share": open_dataset(chats, tokenizer=tokenizer, pack=True, **shape).summary.padding_share,
        "ours": ours,
        "theirs": theirs,
        "time_over_peft": {name: ours[name] / theirs[name] for name in CLOCKS},
        "phase_s": turns.last["phase_seconds"],
    }


def lines(result: dict[str, Any]) -> list[str]:
    def both(times: dict[str, float], unit: str) -> str:
        return f"{times['wall_s']:.2f}{unit} by the wall clock, {times['cpu_s']:.2f}{unit} by CPU time"

    return [
        f"finetune, for each example: {both(result['ours'], ' s')}",
        f"{result['peft']}: {both(result['theirs'], ' s')}",
        f"our time over peft's: {both(result['time_over_peft'], '')}",
        f"{result['padding_share']:.1%} of our {result['batch_size']} x {result['seq_len']} is padding",
    ]
