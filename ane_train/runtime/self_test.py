"""No kernel runs on a Neural Engine before it has matched the emulator there, on a healthy run's values.

The weights are made up too. A real model's can be so sharp that one rounding changes its attention, and
the test would then blame the chip.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable
from functools import partial
from typing import Self

import numpy as np

from ane_train import mil
from ane_train.device import Device, Program, TransientCompileError
from ane_train.device.selftest import Arrays, SelfTestError, Trial, compare, passes_of
from ane_train.errors import DeviceError
from ane_train.kernels import Kernel, Operand, Slot

Structure = tuple[Kernel, int]
"""A kernel and the number of functions in its program: all that decides the program but baked weights."""


def function_name(index: int) -> str:
    """They sort in the order of the text, whichever of the two a procedure index follows."""
    return f"main_{index:03d}" if index else "main"


def made_up_source(kernel: Kernel, functions: int = 1) -> mil.Source:
    """Each function of a baked kernel has other weights, so that running the wrong one shows."""
    graphs = [kernel.graph(function_name(i), partial(_baked_weight, kernel, i)) for i in range(functions)]
    return mil.build(*graphs)


def make_trial(kernel: Kernel, functions: int = 1) -> Trial:
    inputs = {port: np.zeros(kind.shape, np.float16) for port, kind in kernel.inputs.types.items()}
    for slot in kernel.inputs.slots.values():
        values = realistic(slot.operand)
        _window(inputs, slot)[...] = values.T if slot.transposed else values.reshape(slot.rows, slot.columns)

    def cut(outputs: Arrays) -> Arrays:
        return {name: _window(outputs, slot) for name, slot in kernel.outputs.slots.items()}

    return Trial(f"kernel {kernel.name}", made_up_source(kernel, functions), inputs, cut)


def realistic(operand: Operand, seed: int = 0) -> np.ndarray:
    """[rows, columns]. No two operands are alike, so that swapped ones show."""
    random = np.random.default_rng([seed, zlib.crc32(operand.name.encode())])
    return operand.typical(random.standard_normal((operand.rows, operand.columns), np.float32))


def _baked_weight(kernel: Kernel, function: int, name: str) -> np.ndarray:
    return realistic(kernel.baked[name], seed=function)


def _window(ports: Arrays, slot: Slot) -> np.ndarray:
    rows = ports[slot.port].reshape(-1, ports[slot.port].shape[-1])
    return rows[slot.row : slot.row + slot.rows, slot.column : slot.column + slot.columns]


def structure_key(kernel: Kernel, functions: int) -> str:
    return f"{kernel.digest} x {functions}"


class Verifier:
    """Keeps what it has compiled loaded until it closes, so that a user of the same program shares it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._passes = passes_of(device)
        self._failures: dict[str, SelfTestError] = {}
        self._held: dict[str, Program] = {}

    def require(self, structures: Iterable[Structure], hold: bool = False) -> None:
        """Raises SelfTestError unless all pass, now or in an earlier run. The emulator needs no test.

        With `hold`, it also loads the programs that passed earlier and that all layers share.
        """
        if self.device.name != "ane":
            return
        keyed = {structure_key(*structure): structure for structure in structures}
        for key in keyed:
            if key in self._failures:
                raise self._failures[key]
        for key, (kernel, functions) in keyed.items():
            if key not in self._passes:
                self.test(kernel, functions)
            elif hold and not kernel.baked and key not in self._held:
                self._held[key] = self.device.compile(kernel.source(), f"kernel {kernel.name}")

    def test(self, kernel: Kernel, functions: int = 1) -> float:
        """Tests it whatever is cached. Gives the largest difference, or raises SelfTestError."""
        key, trial = structure_key(kernel, functions), make_trial(kernel, functions)
        self._passes.discard(key)
        try:
            if key not in self._held:
                self._held[key] = self.device.compile(trial.source, trial.label)
            difference = compare(self._held[key], trial)
        except TransientCompileError:
            raise
        except DeviceError as fault:
            kind = type(fault) if isinstance(fault, SelfTestError) else SelfTestError
            self._failures[key] = kind(f"the self-test failed for {fault}")
            raise self._failures[key] from None
        finally:
            if key in self._held and (kernel.baked or key in self._failures):
                self._held.pop(key).close(purge=True)
        if self.device.name == "ane":
            self._passes.add(key, trial.label, difference)
        return difference

    def compiles_needed(self, structures: Iterable[Structure]) -> int:
        """To test and run them. A baked one is tested with made-up weights, so it compiles twice."""
        keyed = {structure_key(*structure): structure[0] for structure in structures}
        return sum(2 if kernel.baked else key not in self._held for key, kernel in keyed.items())

    def hand_over(self, structures: Collection[Structure]) -> None:
        """Leaves these programs loaded for whoever compiles them next."""
        for structure in structures if self._held else ():
            if program := self._held.pop(structure_key(*structure), None):
                self.device.keep_loaded(program)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
