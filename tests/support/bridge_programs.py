"""Small programs whose results show any mix-up of ports, functions, rows or weights."""

import numpy as np

from ane_train import mil
from ane_train.device import surface_bytes

SHAPE = (1, 4, 2, 32)


def values(seed, shape=SHAPE):
    """Small whole numbers, with which fp16 arithmetic is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float16)


def affine(seed=0, shape=SHAPE):
    """The source of `y = x * gain + 1`, with the gain in the blob."""
    graph = mil.Graph()
    scaled = graph.mul(graph.input("x", shape), graph.constant(gain(seed, shape)))
    graph.output("y", graph.add(scaled, 1.0))
    return mil.build(graph)


def gain(seed=0, shape=SHAPE):
    return values(1000 + seed, (1, shape[1], 1, 1)) + 16 + seed


def check_affine(program, seed=0, shape=SHAPE):
    x = values(7, shape)
    np.testing.assert_array_equal(program(x=x)["y"], x * gain(seed, shape) + 1)


def crossed(name="main", factor=2.0):
    """A graph whose ports are declared against their sorted order: `v = q - p`, `u = q * factor`."""
    graph = mil.Graph(name)
    q, p = graph.input("q", SHAPE), graph.input("p", SHAPE)
    graph.output("v", graph.sub(q, p))
    graph.output("u", graph.mul(q, factor))
    return graph


def check_crossed(program, name="main", factor=2.0):
    p, q = values(1), values(2)
    results = program.evaluate({"p": p, "q": q}, name)
    np.testing.assert_array_equal(results["v"], q - p)
    np.testing.assert_array_equal(results["u"], q * factor)


class Bound:
    """An `affine` program bound to surfaces."""

    def __init__(self, program, x=None, source=None):
        self.port = program.module.functions["main"].inputs["x"]
        self.x = source or program.device.surface(surface_bytes(self.port))
        self.y = program.device.surface(surface_bytes(self.port))
        self.request = program.bind({"x": self.x}, {"y": self.y})
        if x is not None:
            with self.x.locked(write=True):
                self.x.rows(self.port)[...] = x.reshape(-1, x.shape[-1])

    def result(self):
        with self.y.locked(write=False):
            return self.y.rows(self.port).copy().reshape(self.port.shape)
