"""Runs `finetune` with a reward on one of the made-up tasks, and prints each validation with its time."""

from __future__ import annotations

import json
import sys
import tempfile
import time

import reward_tasks

import ane_train
from ane_train.runs.callbacks import RunInfo


class Validation(ane_train.Callback):
    def __init__(self, began: float) -> None:
        self._began = began

    def on_start(self, run: RunInfo) -> None:
        print("options", json.dumps(run.options.to_json()), flush=True)

    def on_evaluation(self, step: int, val_loss: float) -> None:
        times = {"cpu_s": time.process_time(), "wall_s": time.time() - self._began}
        print("validation", json.dumps({"step": step, "reward": 0.0 - val_loss, **times}), flush=True)
        self.should_stop = val_loss <= -1


def main(task: str, source: str, given: str, began: str) -> None:
    training, held_out = reward_tasks.splits(task)
    with tempfile.TemporaryDirectory() as out:
        options = {"eval_data": held_out, "reward": task, "out": out, "sample_tokens": 0} | json.loads(given)
        ane_train.finetune(source, training, callbacks=[Validation(float(began))], **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
