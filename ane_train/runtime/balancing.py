"""The loss that spreads a step's tokens evenly over the experts, as transformers has it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Balancing:
    """Asks a pass to add the loss's gradient, and receives its value. Each array has an entry for each row.

    The loss is experts * sum(f * p) over a step's rows on one unit, in all layers together. Here f is the
    share of the tokens that chose an expert, and p its mean probability. Even routing gives `top_k`.
    """

    steps: np.ndarray
    """The step that the row belongs to."""
    weights: np.ndarray
    """The row's part of what multiplies its step's loss, in the units of the targets' weights."""
    losses: np.ndarray

    def part(self, rows: slice, factor: float = 1.0) -> Balancing:
        """Gives the part for one unit, which writes to the same `losses`."""
        return Balancing(self.steps[rows], self.weights[rows] * factor, self.losses[rows])

    def d_probabilities(self, usage: np.ndarray) -> np.ndarray:
        """Notes the losses, and gives their gradient by a token's probabilities, [rows, experts].

        `usage` is that of `runtime/routing.py`, summed over the layers. It may have spare rows.
        """
        gradient = np.zeros(usage[:, 0].shape, np.float32)
        for rows in (np.flatnonzero(self.steps == step) for step in np.unique(self.steps)):
            chosen, probabilities = usage[rows].sum(axis=0)
            if tokens := probabilities.sum():
                slope = len(chosen) * chosen / tokens**2
                self.losses[rows] = slope @ probabilities
                gradient[rows] = self.weights[rows].sum() * slope
        return gradient
