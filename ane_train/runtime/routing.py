"""Chooses each token's experts on the host, in fp32, and takes the gradient back through that choice."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ane_train.kernels import Spec
from ane_train.model.experts import Router


@dataclass(frozen=True)
class Routes:
    """The experts of the tokens that are no padding. Each array has a row for each of those tokens."""

    router: Router
    columns: np.ndarray
    """Each token's column in its pass."""
    probabilities: np.ndarray
    """Of every expert."""
    chosen: np.ndarray
    """[tokens, top_k]"""
    expert_scales: np.ndarray | None

    @classmethod
    @np.errstate(invalid="ignore")  # The pass is repeated if an earlier branch has overflowed.
    def of(
        cls,
        router: Router,
        columns: np.ndarray,
        logits: np.ndarray,
        expert_scales: np.ndarray | None,
        chosen: np.ndarray | None = None,
    ) -> Routes:
        """Routes by the `logits`, unless the experts are `chosen` already."""
        probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        if chosen is None:
            chosen = np.argpartition(logits, -router.top_k, axis=1)[:, -router.top_k :]
        return cls(router, columns, probabilities, chosen, expert_scales)

    def weights(self) -> np.ndarray:
        """Gives what multiplies each chosen expert's result."""
        shares = self._shares()
        return shares if self.expert_scales is None else shares * self.expert_scales[self.chosen]

    def by_expert(self) -> dict[int, np.ndarray]:
        """Gives the places in `chosen`, flattened, that name each expert. Unchosen experts are left out."""
        flat = self.chosen.ravel()
        counts = np.bincount(flat)
        places = np.split(np.argsort(flat, kind="stable"), counts.cumsum()[:-1])
        return {expert: own for expert, own in enumerate(places) if len(own)}

    def d_expert_scales(self, d_weights: np.ndarray) -> np.ndarray:
        return np.bincount(
            self.chosen.ravel(), (d_weights * self._shares()).ravel(), self.probabilities.shape[1]
        )

    def d_logits(self, d_weights: np.ndarray, d_probabilities: np.ndarray | None) -> np.ndarray:
        """Takes the gradient of `weights` back, and adds that which the balancing loss gives."""
        d_shares = d_weights if self.expert_scales is None else d_weights * self.expert_scales[self.chosen]
        shares, d_logits = self._shares(), np.zeros_like(self.probabilities)
        mean = (shares * d_shares).sum(axis=1, keepdims=True)
        if self.router.renormalises:  # The shares are then a softmax over the chosen alone.
            np.put_along_axis(d_logits, self.chosen, shares * (d_shares - mean), axis=1)
        else:
            np.put_along_axis(d_logits, self.chosen, shares * d_shares, axis=1)
            d_logits -= self.probabilities * mean
        if d_probabilities is not None:
            mean = (self.probabilities * d_probabilities).sum(axis=1, keepdims=True)
            d_logits += self.probabilities * (d_probabilities - mean)
        return d_logits

    def _shares(self) -> np.ndarray:
        shares = np.take_along_axis(self.probabilities, self.chosen, axis=1)
        return shares / shares.sum(axis=1, keepdims=True) if self.router.renormalises else shares


class Routing:
    """What one lane's latest forward pass chose, in all layers, and what the balancing loss makes of it."""

    def __init__(self) -> None:
        self.choices: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """Each layer's `columns` and `chosen`."""
        self._usage: dict[int, np.ndarray] = {}
        self.d_probabilities: np.ndarray | None = None
        """The balancing loss's gradient, [rows, experts], which is the same for all of a row's tokens."""

    def note(self, layer: int, routes: Routes, spec: Spec) -> None:
        self.choices[layer] = routes.columns, routes.chosen.astype(np.int16)
        if spec.trains_base:
            rows = routes.columns // spec.row_length
            self._usage[layer] = usage(rows, spec.rows, routes.chosen, routes.probabilities)

    def usage(self) -> np.ndarray:
        return np.asarray(sum(self._usage.values()))


def usage(rows: np.ndarray, count: int, chosen: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Gives [count, 2, experts]: how often each row's tokens chose each expert, and its total probability.

    `rows` has each token's row, in order.
    """
    experts, totals = probabilities.shape[1], np.zeros((count, 2, probabilities.shape[1]))
    edges = np.searchsorted(rows, np.arange(count + 1))
    for row, own in enumerate(map(slice, edges, edges[1:])):
        totals[row] = np.bincount(chosen[own].ravel(), minlength=experts), probabilities[own].sum(axis=0)
    return totals
