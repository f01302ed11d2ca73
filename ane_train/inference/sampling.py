"""Chooses the next token from logits."""

from __future__ import annotations

import logging

import numpy as np

from ane_train.checks import NOT_NEGATIVE, integer, real
from ane_train.options import checked_as

logger = logging.getLogger("ane_train")

PROBABILITY = real("a number above 0, and at most 1", lambda x: 0 < x <= 1)


class Sampler:
    """A temperature of 0 takes the likeliest token. With no seed, each sampler draws differently."""

    def __init__(self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None) -> None:
        self.temperature: float = checked_as("temperature", temperature, NOT_NEGATIVE)
        self.top_p: float = checked_as("top_p", top_p, PROBABILITY)
        self._random = np.random.default_rng(
            None if seed is None else checked_as("seed", seed, integer(0, 2**32 - 1))
        )
        if self.top_p < 1 and not self.temperature:
            logger.warning("--top-p has no effect until --temperature is above 0")

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """After the temperature, the fewest likeliest tokens that together reach `top_p` keep theirs."""
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            total = weights.sum()
            # Tokens below this cannot add up to the tail that is cut, so only the others need sorting.
            candidates = np.flatnonzero(weights >= total * (1 - self.top_p) / len(weights))
            order = candidates[np.argsort(-weights[candidates], kind="stable")]
            kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * total) + 1]
            weights = np.bincount(kept, weights[kept], len(weights))
        return weights / weights.sum()

    def choose(self, logits: np.ndarray) -> int:
        if not self.temperature:
            return int(logits.argmax())
        return int(self._random.choice(len(logits), p=self.probabilities(logits)))
