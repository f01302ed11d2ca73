"""Fine-tunes on the tasks of tasks.py, and prints a line of JSON with the held-out results of each.

transformers is the judge of both trainers. Other flags go to ane_train's fine-tuning, such as --lr 3e-4.
"""

from __future__ import annotations

import json
import time
from typing import Any

from peft_tuner import PeftTuner
from tasks import MODEL, TASKS, splits

import ane_train
from ane_train.cli.flags import Parser, add_option_flags, given_options
from ane_train.formats import peek_config
from ane_train.options import Options
from ane_train.runs.loading.inputs import checked_keywords
from ane_train.runs.preview import preview_finetune
from ane_train.runs.settings import length


def measure(trainer: str, task: str, size: int | None, options: dict[str, Any]) -> dict[str, Any]:
    data, options = splits(task, size), dict(options)
    source, seed = options.pop("model", MODEL), options.get("seed", 0)
    if trainer != "ane_train":
        rate, updates = options.get("lr", 2e-4), None
        if trainer == "peft-matched":
            given = checked_keywords({"model": source, "data": data, "eval_batches": 0} | options)
            ours, _ = preview_finetune(Options.from_keywords(**given), peek_config(source))
            rate, updates = ours.lr, length.updates(ours)
        judge = PeftTuner(source, seed=seed)
        before = judge.judge(data["validation"])
        updates = judge.fit(data["train"], int(options.get("epochs", 3)), seed, rate, updates)
        return {"untuned": before, "lr": rate, "updates": updates, **judge.judge(data["validation"])}
    counter = UpdateCounter()
    options = {"eval_batches": 0, "sample_tokens": 1, "seed": seed} | options
    adapter = ane_train.finetune(source, data, callbacks=[counter], quiet=True, **options).adapter
    assert adapter
    judge = PeftTuner(source, adapter.rank, adapter.alpha)
    judge.take_adapter(adapter.parameters)
    return {**counter.seen, **judge.judge(data["validation"])}


class UpdateCounter(ane_train.Callback):
    def on_start(self, run: Any) -> None:
        self.seen = {
            name: getattr(run.options, name) for name in ("batch_size", "seq_len", "accum", "warmup", "lr")
        }

    def on_end(self, report: dict[str, Any]) -> None:
        self.seen |= {name: report[name] for name in ("updates", "skipped_updates")}


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--trainer",
        choices=["ane_train", "peft", "peft-matched"],
        default="ane_train",
        help="peft-matched has the learning rate and the number of updates of finetune",
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--size", type=int, help="training examples, in place of each task's own number")
    add_option_flags(parser)
    arguments = parser.parse_args()
    options = given_options(arguments)
    for task in arguments.tasks:
        start = time.process_time()
        row = {
            "trainer": arguments.trainer,
            "task": task,
            **options,
            **measure(arguments.trainer, task, arguments.size, options),
        }
        print(json.dumps(row | {"cpu_s": round(time.process_time() - start)}), flush=True)


if __name__ == "__main__":
    main()
