"""The suites that time whole jobs. Each makes its results one by one, since a job takes minutes."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distillation
import encoders
import finetune_jobs
import rewards
import tasks

Result = dict[str, Any]
Measure = Callable[[str], Result]
"""Runs the job of that name."""


@dataclass(frozen=True)
class JobSuite:
    """`prepare` takes the command's arguments and the device's options, and `line` words a result."""

    jobs: Collection[str]
    prepare: Callable[[Namespace, dict[str, Any]], Measure]
    line: Callable[[Result], str]

    def results(self, arguments: Namespace, options: dict[str, Any]) -> Iterator[Result]:
        measure = self.prepare(arguments, options)
        return (measure(name) for name in arguments.jobs if name in self.jobs)


def _finetune(arguments: Namespace, options: dict[str, Any]) -> Measure:
    share, chats = 0.2 if arguments.quick else 1.0, _read_chats(arguments.data)
    jobs = finetune_jobs.Jobs(arguments.model or tasks.MODEL, options, share, chats)
    return lambda name: finetune_jobs.measure(jobs, name)


def _rewards(arguments: Namespace, options: dict[str, Any]) -> Measure:
    return lambda name: rewards.measure(name, arguments.model or tasks.MODEL, options)


def _distillation(arguments: Namespace, options: dict[str, Any]) -> Measure:
    chats = _read_chats(arguments.data)
    return lambda name: distillation.measure(name, arguments.model or tasks.MODEL, options, chats)


def _encoders(arguments: Namespace, options: dict[str, Any]) -> Measure:
    source = arguments.model or encoders.MODEL
    jobs = encoders.Jobs.on(str(arguments.data), source, options, arguments.peer_rates)
    return lambda name: encoders.measure(jobs, name)


def _read_chats(path: Path | None) -> list[tasks.Chat]:
    lines = path.read_bytes().splitlines() if path else []
    return [json.loads(line) for line in lines if line.strip()]


JOB_SUITES = {
    "finetune": JobSuite(finetune_jobs.JOBS, _finetune, finetune_jobs.line),
    "rewards": JobSuite(rewards.JOBS, _rewards, rewards.line),
    "distillation": JobSuite(distillation.JOBS, _distillation, distillation.line),
    "encoders": JobSuite(encoders.JOBS, _encoders, encoders.line),
}
