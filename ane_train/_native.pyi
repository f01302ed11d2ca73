"""Matrices are 2-D, [channels, tokens], contiguous along the last axis, with any row stride.

No array is converted or copied: a wrong type raises TypeError, and a wrong shape or layout ValueError. An
output may be the very array of an input of its shape, except in `gemm`; it must not overlap one otherwise. A
"peak" is the largest magnitude among the float16 values read or written, and inf if any is inf or NaN.
"""

from typing import Any

import numpy as np

INSTRUCTION_SET: str
QUEUE_KIND: str
emulator: Any

def load_accelerate() -> None: ...
def load_openblas(path: str) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int) -> None:
    """Takes effect only before the pool's first use."""

def stage(src: np.ndarray, dst: np.ndarray, scale: float = 1.0, transpose: bool = False) -> float:
    """float16 dst = scale * float32 src, or its transpose. Returns the peak."""

def unstage(src: np.ndarray, dst: np.ndarray, scale: float = 1.0, base: np.ndarray | None = None) -> float:
    """float32 dst = base + scale * float16 src. Returns the peak of src."""

def copy_half(src: np.ndarray, dst: np.ndarray) -> float:
    """Copies float16 values, and returns their peak."""

def peak(src: np.ndarray) -> float: ...
def rmsnorm_forward(
    x: np.ndarray, gain: np.ndarray, eps: float, inv_rms: np.ndarray, out: np.ndarray
) -> float:
    """Writes inv_rms [tokens] and out. Returns the peak of a float16 out, and 0 for a float32 one."""

def rmsnorm_backward(
    dy: np.ndarray,
    x: np.ndarray,
    gain: np.ndarray,
    inv_rms: np.ndarray,
    dx: np.ndarray,
    dgain: np.ndarray | None = None,
) -> None:
    """Adds to dx and dgain."""

def glu_backward(
    dh: np.ndarray,
    gate: np.ndarray,
    up: np.ndarray,
    dgate: np.ndarray,
    dup: np.ndarray,
    activation: str = "silu",
) -> float:
    """Writes the gradients of h = activation(gate) * up, all in float16, and returns their peak.

    The activation is "silu" or "gelu_tanh", the tanh form of GELU.
    """

def cross_entropy(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, gradient: bool) -> float:
    """The weighted sum of the losses of logits [vocabulary, tokens], for int32 targets.

    With `gradient`, logits become weight * (softmax - one-hot). Where a weight is 0 the target and the logits
    may hold anything, and the gradient is exactly 0.
    """

def embed(table: np.ndarray, tokens: np.ndarray, out: np.ndarray) -> None:
    """out = table[tokens].T, for int32 tokens."""

def embed_backward(dx: np.ndarray, tokens: np.ndarray, dtable: np.ndarray) -> None:
    """Adds each column of dx to its token's row of dtable."""

def sum_squares(values: np.ndarray) -> float:
    """Of a 1-D float32 array, in float64."""

def adamw(
    param: np.ndarray,
    grad: np.ndarray,
    m: np.ndarray,
    v: np.ndarray,
    staged: np.ndarray | None,
    grad_scale: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
) -> None:
    """PyTorch's AdamW on grad * grad_scale, from step 1. Zeroes grad, and writes float16 param to staged."""

def gemm(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    """c = alpha * a @ b + beta * c, on all cores. Row strides must be positive."""

class GemmQueue:
    """Runs `gemm`s in the background, in order, with the same bits. It keeps their arrays alive."""

    def submit(
        self,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> int:
        """Returns a ticket, counted from 1. Leave the arrays alone until you have waited for it."""

    def wait(self, ticket: int) -> None:
        """Returns when this product and all before it are done; at once for ticket 0."""

    def wait_all(self) -> None: ...
