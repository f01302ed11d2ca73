"""AdamW with clipping, and the learning-rate schedule."""

from __future__ import annotations

import math

from ane_train import native
from ane_train.model import FlatParameters
from ane_train.options import Options
from ane_train.runtime import Counters
from ane_train.runtime.weights import StagedWeights, as_matrix

BETAS = (0.9, 0.95)
EPSILON = 1e-8
FINAL_RATE = 0.1


def learning_rate(options: Options, step: int) -> float:
    """For a step counted from 1: a linear warm-up, then a cosine that reaches a tenth at the last step."""
    if step <= options.warmup:
        return options.lr * step / options.warmup
    progress = min(1.0, (step - options.warmup - 1) / max(1, options.steps - options.warmup - 1))
    return options.lr * (FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)


class AdamW:
    def __init__(self, parameters: FlatParameters, options: Options) -> None:
        self.gradients = parameters.zeros_like()
        self.first_moment = parameters.zeros_like()
        self.second_moment = parameters.zeros_like()
        self.updates = 0
        self._clip = options.clip
        everything = (parameters, self.gradients, self.first_moment, self.second_moment)
        self._tensors = [
            (
                name,
                [as_matrix(flat.arrays[name]) for flat in everything],
                options.weight_decay * (array.ndim > 1),
            )
            for name, array in parameters.arrays.items()
        ]

    def gradient_norm(self, scale: float) -> float:
        return math.sqrt(native.sum_squares(self.gradients.buffer)) * scale

    def update(
        self, lr: float, scale: float, norm: float, weights: StagedWeights, counters: Counters
    ) -> None:
        """One pass over each tensor scales and clips, updates, zeroes the gradient and restages."""
        if self._clip:
            scale *= min(1.0, self._clip / (norm + 1e-6))
        self.updates += 1
        beta1, beta2 = BETAS
        for name, (values, gradient, first, second), decay in self._tensors:
            direct, others = weights.update_targets.get(name, (None, None))
            staged = direct.values if direct else None
            if direct:
                direct.surface.lock(True)
            try:
                native.adamw(
                    values,
                    gradient,
                    first,
                    second,
                    staged,
                    scale,
                    lr,
                    beta1,
                    beta2,
                    EPSILON,
                    decay,
                    self.updates,
                )
            finally:
                if direct:
                    direct.surface.unlock(True)
                    counters.weight_bytes += direct.nbytes
            if others:
                weights.stage(name, others)
