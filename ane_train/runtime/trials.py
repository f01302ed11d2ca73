"""Inputs for the self-test: what each operand of a kernel looks like in a healthy run.

The weights are made up too. A real model's can be so sharp that one rounding changes its attention, and
the test would then blame the chip.
"""

from __future__ import annotations

import math
import zlib
from functools import partial

import numpy as np

from ane_train import mil
from ane_train.device.selftest import Arrays, Trial
from ane_train.kernels import Kernel, Recipe, Role, Slot
from ane_train.kernels.attention import MASKED
from ane_train.kernels.ports import Operand

GRADIENT_RMS = 32.0
"""The loss scale steers a block's largest gradient to 1,024."""

SQUARE_SUM = 2.0**12
"""Of one token of a residual that the host has scaled for a norm on the device."""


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
        values = realistic(slot.operand, kernel.recipe)
        _window(inputs, slot)[...] = values.T if slot.transposed else values.reshape(slot.rows, slot.columns)

    def cut(outputs: Arrays) -> Arrays:
        return {name: _window(outputs, slot) for name, slot in kernel.outputs.slots.items()}

    return Trial(f"kernel {kernel.name}", made_up_source(kernel, functions), inputs, cut)


def realistic(operand: Operand, recipe: Recipe, seed: int = 0) -> np.ndarray:
    """[rows, columns]. No two operands are alike, so that swapped ones show."""
    random = np.random.default_rng([seed, zlib.crc32(operand.name.encode())])
    if operand.role is Role.LEVEL:
        size = SQUARE_SUM if operand.name.endswith("_floor") else 1.0
        return np.full((1, operand.columns), size * random.uniform(0.125, 1))
    noise = random.standard_normal((operand.rows, operand.columns), np.float32)
    if operand.role is Role.PARAMETER:
        return _parameter(operand.name, noise, recipe)
    return _activation(operand.name, noise, recipe)


def _parameter(name: str, noise: np.ndarray, recipe: Recipe) -> np.ndarray:
    if name.endswith("norm.weight"):
        return 1 + noise / 4
    if name.endswith(".bias"):
        return noise / 2
    # An adapter weighs about half as much as its base, so that a fault in either shows.
    factor = min(0.5 / recipe.lora_scale, 64.0) if ".lora_B" in name else 1.0
    return noise * (factor / math.sqrt(noise.shape[1]))


def _activation(name: str, noise: np.ndarray, recipe: Recipe) -> np.ndarray:
    rows, columns = noise.shape
    if name == "probs":
        weights = np.exp(noise) * (np.arange(columns) <= np.arange(rows)[:, None] % columns)
        return weights / weights.sum(axis=1, keepdims=True)
    if name.endswith("mask"):
        return np.where((noise > 0) & (np.arange(columns) > 0), MASKED, 0.0)
    if name.startswith("rope_"):
        return np.sin(4 * noise)
    if name.endswith("_residual"):
        return noise * math.sqrt(SQUARE_SUM / rows)
    if name.startswith("d_"):
        return noise * GRADIENT_RMS
    # Queries carry the scores' factor from RoPE on.
    return noise / math.sqrt(recipe.config.head_dim) if name == "q" else noise


def _baked_weight(kernel: Kernel, function: int, name: str) -> np.ndarray:
    return realistic(kernel.baked[name], kernel.recipe, seed=function)


def _window(ports: Arrays, slot: Slot) -> np.ndarray:
    rows = ports[slot.port].reshape(-1, ports[slot.port].shape[-1])
    return rows[slot.row : slot.row + slot.rows, slot.column : slot.column + slot.columns]
