"""Matrices that are windows into larger arrays, so that a stray write shows."""

import numpy as np

FENCE = 77

# One element, ragged vector tails, several blocks, enough to use the pool, a very long row, and nothing.
SHAPES = [(1, 1), (3, 7), (67, 1), (130, 37), (515, 259), (2, 70001), (0, 5), (5, 0)]


def window(values, dtype=np.float32):
    """A copy of `values` with an odd row stride and offset, fenced on all sides."""
    rows, columns = np.shape(values)
    view = np.full((rows + 2, columns + 3), FENCE, dtype)[1:-1, 1:-2]
    view[...] = values
    return view


def random_window(rng, shape, dtype=np.float32, scale=1.0):
    return window(scale * rng.standard_normal(shape), dtype)


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def assert_fence_intact(*views):
    for view in views:
        whole = view.base.copy()
        whole[1:-1, 1:-2] = FENCE
        assert (whole == FENCE).all()


def magnitude(*arrays):
    return max(float(np.abs(array).max(initial=0)) for array in arrays)
