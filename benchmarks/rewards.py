"""Times training on rewards: to a held-out reward beside TRL, and with sampling beside training."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import reward_tasks

import ane_train
from ane_train.data.tokens.bpe import train_tokenizer
from ane_train.inference.scheduler import Scheduler
from ane_train.model import Model, ModelConfig
from ane_train.runtime.executor import Executor

Result = dict[str, Any]

GOAL = 0.9
"""Both trainers are timed until they have this share of the gain of our best checkpoint."""
PATIENCE = 1.25
"""TRL is scored and stopped once it has had this many times the CPU time that we needed."""
DELAYS = ((2.0, 2.0), (3.0, 1.5), (1.5, 3.0))
"""The seconds that each step's sampling, and its training, are held up for."""


def beside_trl(task: str, source: str, options: dict[str, Any]) -> Result:
    """Runs our default job until no reply can do better, then TRL with its settings, each in a process."""
    if not find_spec("trl"):
        return {"name": task, "skipped": "pip install trl peft"}
    printed = _run("reward_job.py", task, source, json.dumps(options))
    (settled,), ours = printed["options"], printed["validation"]
    first, best = ours[0]["reward"], max(each["reward"] for each in ours)
    goal = first + GOAL * (best - first)
    limits = {
        "goal": goal,
        "cpu_s": PATIENCE * next(each["cpu_s"] for each in ours if each["reward"] >= goal),
    }
    theirs = _run("trl_reward_job.py", task, json.dumps(settled | limits))["validation"]
    return {"name": task, "goal": goal, "ours": ours, "trl": theirs}


def overlap(options: dict[str, Any]) -> Result:
    """Gives a step's time over that of the slower unit, on a model whose own work takes next to none."""
    ratios = []
    for sampling, training in DELAYS:
        with (
            mock.patch.object(Scheduler, "__init__", _delayed(Scheduler.__init__, sampling)),
            mock.patch.object(Executor, "backward", _delayed(Executor.backward, training)),
        ):
            history = _tiny_run(options)
        seconds = statistics.median(b["elapsed_s"] - a["elapsed_s"] for a, b in pairwise(history[1:-1]))
        ratios.append(seconds / max(sampling, training))
    return {"name": "overlap", "delays": DELAYS, "ratios": ratios}


def measure(name: str, source: str, options: dict[str, Any]) -> Result:
    return overlap(options) if name == "overlap" else beside_trl(name, source, options)


def line(result: Result) -> str:
    name = result["name"]
    if "skipped" in result:
        return f"{name}: left out; {result['skipped']}"
    if name == "overlap":
        return (
            f"overlap: a step takes {', '.join(f'{x:.2f}' for x in result['ratios'])} times the slower unit"
        )
    ours, goal = result["ours"], result["goal"]
    return (
        f"{name}: the held-out reward goes from {ours[0]['reward']:.2f} to "
        f"{max(each['reward'] for each in ours):.2f}. "
        f"We {_reached(ours, goal)}, and TRL {_reached(result['trl'], goal)}"
    )


def _reached(validations: list[Result], goal: float) -> str:
    at = next((each for each in validations if each["reward"] >= goal), validations[-1])
    seconds = f"{at['cpu_s']:.0f} s of CPU time ({at['wall_s']:.0f} by the clock)"
    return f"had {at['reward']:.2f} after {at['step']} steps and {seconds}"


def _run(program: str, *arguments: str) -> dict[str, list[Result]]:
    """Gives the JSON that a program prints, by the word before it."""
    command = [sys.executable, str(Path(__file__).with_name(program)), *arguments, str(time.time())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ane_train.Error(f"{program} failed:\n{done.stderr.strip()}")
    printed: dict[str, list[Result]] = {"options": [], "validation": []}
    for word, _, rest in (each.partition(" ") for each in done.stdout.splitlines()):
        if word in printed and rest.startswith("{"):
            printed[word].append(json.loads(rest))
    return printed


def _delayed(method: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def held_up(*arguments: Any, **keywords: Any) -> Any:
        time.sleep(seconds)
        return method(*arguments, **keywords)

    return held_up


def _tiny_run(options: dict[str, Any]) -> list[Result]:
    """Each of its steps is one request to the GPU, and one pass on the device."""
    prompts = [each["prompt"][0]["content"] for each in reward_tasks.splits("final-number")[0]]
    sizes: Result = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 320}
    model = Model.random(
        ModelConfig(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes)
    )
    model.tokenizer_files = dict(train_tokenizer(prompts, 320, chat=True).files)
    keywords: Result = {"steps": 6, "max_tokens": 4, "eval_batches": 0, "sample_tokens": 0, "lora_rank": 4}
    return ane_train.finetune(
        model,
        [{"prompt": each} for each in prompts],
        reward=lambda completion_ids: [sum(ids) for ids in completion_ids],
        prompts_per_step=2,
        sample_on="gpu",
        quiet=True,
        **options | keywords,
    ).history


JOBS = ("exact-match", "json", "overlap")
