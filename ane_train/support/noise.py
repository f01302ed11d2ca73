"""Tells how much of the difference between two losses on the same examples may be chance."""

import math

import numpy as np


def standard_error_of_total(changes: np.ndarray, counts: np.ndarray) -> float:
    """Takes the change in each example's total loss, and its number of targets. It needs two examples."""
    mean = changes.sum() / counts.sum()
    return math.sqrt(np.square(changes - mean * counts).sum() * len(changes) / (len(changes) - 1))
