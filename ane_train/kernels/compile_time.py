"""Estimates how long Apple's compiler takes.

The timings are from github.com/maderix/ANE, and those of tiled programs from github.com/nace-ai/kapitsa.
"""

from __future__ import annotations

from ane_train.kernels.builder import Kernel
from ane_train.kernels.operands import Role
from ane_train.kernels.tiles import pieces

BAKING_RATE = 2 * 2 * 85e6 / 5.75
"""Bytes/s. Baking the layers of Stories110M and their transposes took 3.5 to 8 s."""

COMPILE_SECONDS = 47.5e-3
"""The least for one program: 15 to 80 ms."""

TILED_COMPILE_RATE = 3 * 5120 * 17408 / 19.0
"""Weights/s. Large tiled programs took 9 to 40 s; their size is assumed to be that of a 27B model's FFN."""


def compile_seconds(kernel: Kernel) -> float:
    """Estimates the time to compile one function of a kernel."""
    weights = [*kernel.baked.values(), *(each for each in kernel.reads if each.role is Role.PARAMETER)]
    tiled = sum(
        each.rows * each.columns
        for each in weights
        if len(pieces(max(each.rows, each.columns), kernel.spec.tile)) > 1
    )
    return max(COMPILE_SECONDS, kernel.baked_bytes / BAKING_RATE, tiled / TILED_COMPILE_RATE)


def compile_milliseconds(kernel: Kernel, functions: int = 1) -> int:
    """Gives a program's weight in a count of progress, since one may take a hundred times another's time."""
    return round(1000 * functions * compile_seconds(kernel))
