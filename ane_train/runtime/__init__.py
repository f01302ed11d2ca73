"""Runs a model's kernels on a device: surfaces, staged weights, programs, and the forward pass."""

from ane_train.runtime.forward import ForwardPass, block_site
from ane_train.runtime.levels import Levels, output_gains
from ane_train.runtime.pipeline import Dispatcher, Pipeline
from ane_train.runtime.region import LevelInput, Region
from ane_train.runtime.schedule import Counters, Schedule, Turns, take_turns

__all__ = [
    "Counters",
    "Dispatcher",
    "ForwardPass",
    "LevelInput",
    "Levels",
    "Pipeline",
    "Region",
    "Schedule",
    "Turns",
    "block_site",
    "output_gains",
    "take_turns",
]
