"""Chooses the next token from logits."""

from __future__ import annotations

import logging

import numpy as np

from ane_train.options import Request

logger = logging.getLogger("ane_train")


class Sampler:
    """A temperature of 0 takes the likeliest token. With no seed, each sampler draws differently."""

    def __init__(self, request: Request) -> None:
        self.temperature, self.top_p = request.temperature, request.top_p
        self._random = np.random.default_rng(request.seed)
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
