"""Runs trials in fresh processes: each has its own allowance of compiles, and a crash costs one trial."""

from __future__ import annotations

import json
import logging
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ane_train.device import Device, open_device
from ane_train.probes.timing import Row, Skipped
from ane_train.support.errors import Error
from ane_train.support.flag_words import naming_flags

Measure = Callable[[Device], Row | Iterator[Row]]
"""Gives a trial's figures. If it yields them in parts, the parts before a crash are kept."""

OUT_OF_TIME = "its time ran out"

# The worker must import the same code as its parent, wherever that found it.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"import {__name__} as isolation; isolation.work()"
)
_MARK = "ane_train trial: "

_log = logging.getLogger("ane_train")


@dataclass(frozen=True)
class Worker:
    """The device that each process opens, and its environment if that is not this process's."""

    device: str
    chip: str | None
    exact: bool = False
    environment: Mapping[str, str] | None = None

    def run(self, measures: Sequence[Measure], seconds: float) -> list[Row]:
        """Gives a row for each, within that time. One that did not end has `error` or `skipped`."""
        deadline = time.monotonic() + seconds
        rows: list[Row] = []
        while len(rows) < len(measures):
            if (left := deadline - time.monotonic()) > 0:
                rows += self._run_once(measures[len(rows) :], left)
            else:
                rows.append({"skipped": OUT_OF_TIME})
        return rows

    def _run_once(self, measures: Sequence[Measure], seconds: float) -> list[Row]:
        """Gives the rows that one process reached, which are at least one."""
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", _START],
                input=pickle.dumps(sys.path) + pickle.dumps((self.device, self.chip, self.exact, measures)),
                env=self.environment,
                capture_output=True,
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            printed, ending = late.stdout or b"", {"skipped": OUT_OF_TIME}
        else:
            notices = done.stderr.decode(errors="replace").strip().splitlines()
            for notice in notices:
                _log.info("%s", notice)
            printed, ending = done.stdout, {"error": ": ".join([_ending(done.returncode), *notices[-1:]])}
        rows: list[Row] = [{}]
        for part in _parts(printed):
            if part is None:
                rows.append({})
            else:
                rows[-1] |= part
        rows[-1] |= ending
        return rows[: len(measures)]


def parts_of(measure: Measure, device: Device) -> Iterator[Row]:
    """Runs a trial in this process, and gives a failure as its last part."""
    try:
        found = measure(device)
        yield from [found] if isinstance(found, dict) else found
    except Skipped as reason:
        yield {"skipped": str(reason)}
    except Error as error:
        yield {"error": str(error)}


@naming_flags()
def work() -> None:
    """Is the worker's process. It prints each part of a row as soon as it has it, and null after the last."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    name, chip, exact, measures = pickle.load(sys.stdin.buffer)
    try:
        with open_device(name, chip, exact=exact) as device:
            for measure in measures:
                for part in parts_of(measure, device):
                    _send(part)
                _send(None)
    except Error as error:
        _send({"error": str(error)})
        _send(None)


def _send(part: Row | None) -> None:
    # The framework prints messages of its own, and may have left a line open.
    print(f"\n{_MARK}{json.dumps(part)}", flush=True)


def _parts(printed: bytes) -> Iterator[Row | None]:
    *lines, _cut_short = printed.decode(errors="replace").split("\n")
    return (json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK))


def _ending(status: int) -> str:
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process ended with status {status}"
