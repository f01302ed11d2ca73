"""Compares a program's results with the emulator's, because the hardware can succeed with wrong numbers."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ane_train import mil
from ane_train.device.base import Device, Program
from ane_train.device.emulator import Emulator
from ane_train.device.failures import failure_details
from ane_train.device.findings import Findings
from ane_train.errors import DeviceError

TOLERANCE = 0.02
"""Relative L2. A chip differs from the emulator by about one rounding for each op, which is far less."""

VERSION = 2
"""Of the test itself: its inputs and its comparison. Passes of another version do not count."""


Arrays = Mapping[str, np.ndarray]

_log = logging.getLogger("ane_train")


class SelfTestError(DeviceError):
    """A program does not compile, run or give the right numbers on this machine."""


class WrongNumbersError(SelfTestError):
    """It ran, and reported success."""


@dataclass(frozen=True)
class Trial:
    """A program with realistic inputs, which every one of its functions gets."""

    label: str
    source: mil.Source
    inputs: Arrays
    values: Callable[[Arrays], Arrays]
    """Cuts the outputs into named values. Each is compared by itself, as a large one hides a small one."""


def differences(program: Program, trial: Trial, reference: Device) -> dict[str, float]:
    """How far each value of each function is from the reference's."""
    oracle = reference.compile(trial.source, trial.label)
    found = {}
    try:
        for function in program.module.functions:
            actual = trial.values(_evaluate(program, trial.inputs, function))
            place = f" of {function}" if len(program.module.functions) > 1 else ""
            for name, expected in trial.values(oracle.evaluate(trial.inputs, function)).items():
                found[name + place] = relative_error(actual[name], expected)
    finally:
        oracle.close()
    return found


def reference_for(device: Device) -> Emulator:
    """The chip's exact arithmetic; for an emulator, its own arithmetic run op by op."""
    if isinstance(device, Emulator):
        return Emulator(device.chip, exact=device.exact, shortcuts=False)
    return Emulator(device.chip, exact=True)


def compare(program: Program, trial: Trial) -> float:
    """The largest difference from the reference, or SelfTestError."""
    device = program.device
    with reference_for(device) as reference:
        found = differences(program, trial, reference)
    if wrong := [f"{name} by {_percent(error)}" for name, error in found.items() if error > TOLERANCE]:
        more = f" and {len(wrong) - 4} more" if len(wrong) > 4 else ""
        raise WrongNumbersError(
            f"{trial.label}: wrong numbers; {', '.join(wrong[:4])}{more} off the emulator's, "
            f"where {TOLERANCE:.0%} is allowed\n" + failure_details(program, trial.label, device.description)
        )
    return max(found.values())


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Infinite unless both are finite."""
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    distance, size = _length(np.subtract(actual, expected, dtype=np.float32)), _length(expected)
    return distance / size if size else math.inf if distance else 0.0


class Passes:
    """The programs that have passed on one chip and OS build."""

    def __init__(self, device: Device) -> None:
        self._findings = Findings(device, "self-test", VERSION)
        self._known: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._known or self._findings.recall(key) is not None

    def add(self, key: str, label: str, error: float) -> None:
        self._known.add(key)
        self._findings.record(key, {"program": label, "difference": error})

    def discard(self, key: str) -> None:
        self._known.discard(key)
        self._findings.forget(key)


_passes: WeakKeyDictionary[Device, Passes] = WeakKeyDictionary()


def passes_of(device: Device) -> Passes:
    return _passes.setdefault(device, Passes(device))


def _evaluate(program: Program, inputs: Arrays, function: str) -> Arrays:
    try:
        return program.evaluate(inputs, function)
    except DeviceError as fault:
        _log.warning("reloading %s and trying once more, after: %s", program.label, fault)
        program.reload()
        return program.evaluate(inputs, function)


def _length(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float32).sum(dtype=np.float64))


def _percent(error: float) -> str:
    return f"{error:.1%}" if math.isfinite(error) else "an overflow"
