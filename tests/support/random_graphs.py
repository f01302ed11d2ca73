"""Seeded MIL programs that mix views, broadcasts, chains and matmuls in ways that no kernel would."""

import math

import numpy as np

from ane_train import mil

EXACT = (
    "binary",
    "binary",
    "scalar",
    "select",
    "reshape",
    "transpose",
    "slice",
    "strided",
    "piecewise",
    "concat",
    "tile",
    "split",
    "reduce",
)
"""Moves for which float64 and fp32 arithmetic round to the same half."""
ALL = (*EXACT, "unary", "matmul", "matmul", "conv", "softmax")

SIZES = (1, 2, 3, 4, 6, 9, 16, 32, 40)
MOST_ELEMENTS = 50_000


class RandomGraph:
    def __init__(self, seed, moves=ALL):
        self.rng = np.random.default_rng(seed)
        self.graph = mil.Graph()
        self.inputs = {}
        self.values = [self.fresh([1, *(self.pick(SIZES) for _ in range(3))])]
        for _ in range(self.rng.integers(3, 40)):
            x = self.values[-1] if self.rng.random() < 0.6 else self.pick(self.values)
            result = getattr(self, self.pick(moves))(x)
            if math.prod(result.shape) <= MOST_ELEMENTS and result not in self.values:
                self.values.append(result)
        self.values.append(self.graph.mul(self.values[-1], 0.75))
        chosen = [self.values[-1], *(value for value in self.values[1:-1] if self.rng.random() < 0.25)]
        for index, value in enumerate(chosen):
            self.graph.output(f"o{index:02}", value)
        self.source = mil.build(self.graph)
        ports = mil.parse(self.source.text).functions["main"].inputs
        self.inputs = {name: self.inputs[name] for name in ports}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def numbers(self, shape):
        return (self.rng.standard_normal(shape) * self.pick((0.01, 1, 1, 1, 3000))).astype(np.float16)

    def fresh(self, shape):
        name = f"i{len(self.inputs):02}"
        self.inputs[name] = self.numbers(shape)
        return self.graph.input(name, shape)

    def operand(self, shape):
        known = [value for value in self.values if value.shape == tuple(shape)]
        if known and self.rng.random() < 0.7:
            return self.pick(known)
        return self.fresh(shape) if self.rng.random() < 0.5 else self.graph.constant(self.numbers(shape))

    def broadcastable(self, shape):
        return [1 if self.rng.random() < 0.15 else size for size in shape]

    def binary(self, x):
        operands = [x, self.operand(self.broadcastable(x.shape))][:: self.pick((1, -1))]
        return getattr(self.graph, self.pick(("add", "sub", "mul", "real_div", "maximum", "minimum")))(
            *operands
        )

    def scalar(self, x):
        operands = [x, self.pick((0.3, -1.0, 1.5))][:: self.pick((1, -1))]
        return getattr(self.graph, self.pick(("add", "sub", "mul")))(*operands)

    def unary(self, x):
        return getattr(self.graph, self.pick(("exp", "sigmoid", "tanh", "log", "sqrt", "silu", "inverse")))(x)

    def select(self, x):
        compare = getattr(self.graph, self.pick(("less", "greater", "greater_equal", "less_equal")))
        return self.graph.select(
            compare(self.operand(self.broadcastable(x.shape)), 0.1), x, self.operand(x.shape)
        )

    def reshape(self, x):
        shape, left = [1], math.prod(x.shape)
        for _ in range(2):
            shape.append(self.pick([n for n in range(1, min(left, 99) + 1) if left % n == 0]))
            left //= shape[-1]
        return self.graph.reshape(x, [*shape, left]) if left <= 16384 else x

    def transpose(self, x):
        return self.graph.transpose(x, [0, *(1 + self.rng.permutation(3)).tolist()])

    def slice(self, x):
        begin = [int(self.rng.integers(size)) if self.rng.random() < 0.4 else 0 for size in x.shape]
        size = [self.pick((n - start, (n - start + 1) // 2)) for n, start in zip(x.shape, begin, strict=True)]
        return self.graph.slice_by_size(x, begin, size)

    def strided(self, x):
        begin = [int(self.rng.integers(-size, size)) if self.rng.random() < 0.4 else 0 for size in x.shape]
        return self.graph.slice_by_index(x, begin, x.shape, [self.pick((1, 1, 2, 3)) for _ in x.shape])

    def piecewise(self, x):
        return getattr(self.graph, self.pick(("abs", "relu", "identity")))(x)

    def concat(self, x):
        # Doubling keeps clear of the rule against joining two offset slices.
        others = [self.operand(x.shape) for _ in range(self.rng.integers(1, 3))]
        parts = [
            self.graph.mul(other, 2.0) if self.rng.random() < 0.5 else self.transposed_twice(other)
            for other in others
        ]
        return self.graph.concat([x, *parts, parts[0]][: self.pick((3, 4))], self.pick((1, 1, 2, 3)))

    def transposed_twice(self, x):
        return self.graph.transpose(self.graph.transpose(x, [0, 2, 1, 3]), [0, 2, 1, 3])

    def tile(self, x):
        return self.graph.tile(x, [1, *(self.pick((1, 1, 2, 3)) for _ in range(3))])

    def split(self, x):
        axis = self.pick((1, 2, 3))
        return self.pick(self.graph.split(x, 2, axis)) if x.shape[axis] % 2 == 0 else x

    def reduce(self, x):
        reduction = getattr(self.graph, self.pick(("reduce_sum", "reduce_max")))
        reduced = reduction(x, self.pick(([1], [2], [3], [2, 3], [1, 3], [1, 2, 3])))
        return self.graph.add(x, reduced) if self.rng.random() < 0.8 else reduced

    def softmax(self, x):
        return self.graph.softmax(x, self.pick((1, 2, 3, 3)))

    def matmul(self, x):
        flip_x, flip_y = self.pick(((False, False), (False, True), (True, False)))
        matrix = [x.shape[-2 if flip_x else -1], self.pick(SIZES)][:: -1 if flip_y else 1]
        shape = [1, self.pick((1, x.shape[1])), *matrix]
        y = self.operand(shape)
        if not flip_y and y.name in self.graph.function.constants:
            y = self.fresh(shape)  # M1 and M2 refuse the constant.
        return self.graph.matmul(x, y, flip_x, flip_y)

    def conv(self, x):
        shape = (self.pick(SIZES), x.shape[1], 1, 1)
        bias = self.pick((None, self.graph.constant(self.numbers(shape[:1]))))
        if self.rng.random() < 0.5:
            return self.graph.conv(x, self.graph.constant(self.numbers(shape)), bias)
        data = self.rng.integers(-128, 128, shape, dtype=np.int8)
        return self.graph.conv(
            x, self.graph.quantized_constant(data, self.rng.uniform(0.001, 0.02, shape[0])), bias
        )
