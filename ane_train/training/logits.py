"""Turns logits into probabilities and losses, with no overflow."""

import numpy as np


def surprise(logits: np.ndarray) -> np.ndarray:
    """Gives minus the logarithm of their sigmoid."""
    return np.logaddexp(0, -logits)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-surprise(logits))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalises each row. An entry of -inf takes no part."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    result: np.ndarray = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result
