"""Each op against numpy in float64, and the ways in which the hardware departs from IEEE."""

import numpy as np
import pytest
from support import mil_reference
from support.mil_programs import program

import ane_train
from ane_train import _native, mil
from ane_train.device import Emulator
from ane_train.mil.printer import to_text

INSTRUCTION_SETS = _native.emulator.instruction_sets()
CHIPS = list(mil.CHIPS)
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 8, 1, -1)
CODES = np.random.default_rng(0).integers(-128, 128, (9, 40, 1, 1), dtype=np.int8)
INF = np.inf


def both(make, *arrays, chip="m4", **options):
    """The emulator's result and the reference's."""
    g = mil.Graph()
    inputs = {f"i{index}": np.asarray(array, np.float16) for index, array in enumerate(arrays)}
    g.output("o", make(g, *(g.input(name, array.shape) for name, array in inputs.items())))
    source = mil.build(g)
    actual = Emulator(mil.chip(chip), **options).compile(source, strict=False).evaluate(inputs)
    return actual["o"], mil_reference.evaluate(source, inputs, mil.chip(chip))["o"]


def on_rows(op, *rows, chip="m4"):
    arrays = [np.reshape(row, (1, 1, 1, -1)) for row in rows]
    return both(lambda g, *values: getattr(g, op)(*values), *arrays, chip=chip)[0].ravel()


def dot(x, y, chip):
    operands = np.reshape(x, (1, 1, 1, -1)), np.reshape(y, (1, 1, -1, 1))
    return both(lambda g, a, b: g.matmul(a, b), *operands, chip=chip)[0].item()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float16)


def assert_rounds_alike(actual, expected):
    """fp32 and float64 can fall on either side of a tie, but only rarely."""
    apart = np.abs(actual.view(np.int16).astype(int) - expected.view(np.int16))
    assert apart.max() <= 1
    assert np.count_nonzero(apart) <= 1 + 0.002 * apart.size


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "op",
    [
        "exp",
        "sqrt",
        "square",
        "tanh",
        "sigmoid",
        "silu",
        "rsqrt",
        "log",
        "inverse",
        "abs",
        "relu",
        "identity",
    ],
)
def test_unary_ops_on_every_half(op, instruction_set):
    assert_rounds_alike(*both(lambda g, x: getattr(g, op)(x), EVERY_HALF, instruction_set=instruction_set))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("op", ["add", "sub", "mul", "real_div", "maximum", "minimum"])
def test_arithmetic_is_exactly_rounded_for_every_half(op, instruction_set):
    others = np.random.default_rng(0).permutation(EVERY_HALF, axis=3)[:, [0, 1, 3, 2, 5, 4, 7, 6]]
    actual, expected = both(
        lambda g, x, y: getattr(g, op)(x, y), EVERY_HALF, others, instruction_set=instruction_set
    )
    np.testing.assert_array_equal(actual.view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize(
    "make",
    [
        lambda g, x: g.pow(x, -0.5),
        lambda g, x: g.rsqrt(x, 2.0**-10),
        lambda g, x: g.clip(x, -1.5, 300.0),
        lambda g, x: g.select(g.equal(x, 0.0), 7.0, x),
        lambda g, x: g.select(g.not_equal(x, 2.0), x, -1.0),
        lambda g, x: g.dequantize(g.quantize(x, 0.125), 0.3),
    ],
)
def test_ops_with_parameters(make):
    assert_rounds_alike(*both(make, EVERY_HALF))


@pytest.mark.parametrize("axes", [[1], [2], [3], [2, 3], [1, 3], [1, 2, 3]])
@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean", "reduce_max"])
def test_reductions(op, axes):
    assert_rounds_alike(*both(lambda g, x: getattr(g, op)(x, axes), normal(1, 70, 5, 301) - 1))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 3, 70, 257), 3), ((1, 32000, 1, 3), 1), ((1, 2, 40, 33), 2)]
)
def test_softmax(shape, axis):
    assert_rounds_alike(*both(lambda g, x: g.softmax(x, axis), 3 * normal(*shape)))


def test_softmax_gives_masked_entries_nothing_and_infinite_ones_everything():
    assert on_rows("softmax", [-65504, 3, 3, -INF]).tolist() == [0, 0.5, 0.5, 0]
    assert on_rows("softmax", [1, INF, 60000]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("heads", "m", "k", "n"), [(1, 1, 1, 1), (3, 13, 9, 35), (1, 401, 519, 263), (2, 64, 256, 32)]
)
def test_matmul_is_the_fp32_sum_in_order_rounded_once(heads, m, k, n, flags, instruction_set):
    x, y = normal(1, heads, m, k), normal(1, 1, k, n, seed=1)
    g = mil.Graph()
    inputs = {"x": mil_reference.flipped(x, flags[0]), "y": mil_reference.flipped(y, flags[1])}
    g.output("o", g.matmul(*(g.input(name, array.shape) for name, array in inputs.items()), *flags))
    device = Emulator(mil.chip("m4"), instruction_set=instruction_set)
    actual = device.compile(mil.build(g), strict=False).evaluate(inputs)["o"]

    total, wide_x, wide_y = np.zeros(actual.shape, np.float32), x.astype(np.float32), y.astype(np.float32)
    for step in range(k):
        total += wide_x[..., step : step + 1] * wide_y[..., step : step + 1, :]
    np.testing.assert_array_equal(actual, mil_reference.to_half(total))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("chip", ["m1", "m3", "m4"])
@pytest.mark.parametrize(("x_scale", "y_scale"), [(2.0**-9, 2.0**-9), (4.0, 8.0)])
def test_matmul_at_both_ends_of_its_range(x_scale, y_scale, chip, instruction_set):
    # Small integers times a power of two sum exactly, so the two must agree on every drop and overflow.
    rng = np.random.default_rng(0)
    x, y = rng.integers(-9, 10, (1, 2, 19, 600)) * x_scale, rng.integers(-9, 10, (1, 2, 600, 37)) * y_scale
    x[0, 1, 3, 300], y[0, 1, 7, 20] = INF, np.nan
    actual, expected = both(lambda g, a, b: g.matmul(a, b), x, y, chip=chip, instruction_set=instruction_set)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(
    ("lowest", "highest", "depth"),
    [(-24, 1, 7), (-10, -6, 600), (-3, 4, 300), (3, 6, 520), (5, 9, 3), (-9, 17, 2)],
)
def test_the_fixed_point_accumulator_gives_the_bits_of_integers(
    lowest, highest, depth, flags, instruction_set
):
    rng = np.random.default_rng(depth)

    def numbers(*shape):
        # Short mantissas make ties common.
        mantissas = np.where(
            rng.random(shape) < 0.5, rng.integers(-8, 9, shape) / 4, rng.uniform(-2, 2, shape)
        )
        with np.errstate(over="ignore"):
            return (mantissas * 2.0 ** rng.integers(lowest, highest, shape)).astype(np.float16)

    x, y = numbers(1, 2, 59, depth), numbers(1, 1, depth, 45)
    g = mil.Graph()
    inputs = {"x": mil_reference.flipped(x, flags[0]), "y": mil_reference.flipped(y, flags[1])}
    g.output("o", g.matmul(*(g.input(name, array.shape) for name, array in inputs.items()), *flags))
    device = Emulator(mil.chip("m4"), exact=True, instruction_set=instruction_set)
    actual = device.compile(mil.build(g), strict=False).evaluate(inputs)["o"]
    np.testing.assert_array_equal(actual, mil_reference.fixed_point_matmul(x, y))


def test_a_fixed_point_sum_one_step_short_of_a_tie_or_of_the_limit():
    x = np.array([[2048, 1, -(2.0**-16)], [16384, 16376, 8 - 2.0**-8], [-30000, 40000, 0]])
    actual, _ = both(lambda g, a, b: g.matmul(a, b), x[None, None], np.ones((1, 1, 3, 1)), exact=True)
    assert actual.ravel().tolist() == [2048, 32768, 10000]


@pytest.mark.parametrize(
    "make",
    [
        lambda g, x: g.softmax(x, 3),
        lambda g, x: g.softmax(x, 1),
        lambda g, x: g.real_div(g.reduce_max(x, 3), x),
        lambda g, x: g.conv(x, g.quantized_constant(CODES, np.linspace(0.01, 0.1, 9)), g.constant(normal(9))),
        lambda g, x: g.conv(x, g.quantized_constant(CODES, 0.01)),
    ],
)
def test_ops_that_take_several_steps_on_the_chip_are_close_but_not_exact(make):
    actual, expected = (each.astype(float) for each in both(make, normal(2, 40, 3, 50), exact=True))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 1e-3


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("quantized", [False, True])
def test_conv_with_a_baked_weight(quantized, biased):
    rng = np.random.default_rng(0)
    weight, scale = rng.integers(-128, 128, (24, 40, 1, 1), dtype=np.int8), rng.uniform(0.001, 0.01, 24)

    def conv(g, x):
        return g.conv(
            x,
            g.quantized_constant(weight, scale) if quantized else g.constant(weight / 100),
            g.constant(normal(24)) if biased else None,
        )

    assert_rounds_alike(*both(conv, normal(2, 40, 3, 5)))


@pytest.mark.parametrize(
    ("arguments", "index"),
    [
        ({"begin": [0, 1, 0, 32], "end": [1, 3, 5, -8]}, np.s_[:, 1:3, :, 32:-8]),
        ({"begin": [0, -3, 1, 0], "end": [1, 99, 5, 64], "stride": [1, 2, 3, 2]}, np.s_[:, -3::2, 1::3, ::2]),
        (
            {"begin": [0, 2, 2, 9], "end": [0, 3, 0, 5], "begin_mask": "0001", "end_mask": "1010"},
            np.s_[:, 2:3, 2:, :5],
        ),
        ({"begin": [0, -1, 0, 0], "end": [1, 0, 5, 64], "squeeze_mask": "0100"}, np.s_[:, -1]),
    ],
)
def test_slice_by_index_as_other_tools_write_it(arguments, index):
    x = normal(1, 4, 5, 64)
    literals = [
        f"{key} = tensor<bool, [4]>([{', '.join('true' if bit == '1' else 'false' for bit in value)}])"
        if isinstance(value, str)
        else f"{key} = tensor<int32, [4]>({value})"
        for key, value in arguments.items()
    ]
    statement = f"tensor<fp16, {list(x[index].shape)}> y = slice_by_index({', '.join(literals)}, x = x)"
    text = program(statement, inputs="tensor<fp16, [1, 4, 5, 64]> x")
    for spelling in (text, to_text(mil.parse(text))):
        np.testing.assert_array_equal(ane_train.compile(spelling)(x=x)["y"], x[index])


@pytest.mark.parametrize("chip", [None, "m4"])
def test_attention_applies_a_mask_that_is_an_input(chip):
    query, key, value = (normal(1, 2, 32, 16, seed=seed) for seed in range(3))
    mask = np.triu(np.full((1, 1, 32, 32), -65504, np.float16), 1)
    g = mil.Graph()
    inputs = {"q": query, "k": key, "v": value, "m": mask}
    g.output("o", g.scaled_dot_product_attention(*(g.input(name, a.shape) for name, a in inputs.items())))
    scores = query.astype(float) @ key.swapaxes(2, 3) / 4 + mask
    expected = mil_reference.softmax(scores, -1) @ value
    np.testing.assert_allclose(ane_train.compile(mil.build(g), chip=chip)(**inputs)["o"], expected, atol=3e-3)


def test_fp32_and_int8_ports():
    g = mil.Graph()
    total = g.add(
        g.cast(g.input("x", (1, 2, 1, 3), "fp32"), "fp16"),
        g.dequantize(g.input("n", (1, 2, 1, 1), "int8"), 2.0),
    )
    g.output("wide", g.cast(total, "fp32"))
    g.output("narrow", g.quantize(total, 1.0))
    x = np.array([2049, 1e6, np.nan, 6.5, 1.5, -1e-9]).reshape(1, 2, 1, 3)
    results = ane_train.compile(mil.build(g))(x=x, n=np.array([0, -2]).reshape(1, 2, 1, 1))
    assert (results["wide"].dtype, results["narrow"].dtype) == (np.float32, np.int8)
    assert results["wide"].ravel().tolist() == [2050, INF, INF, 2.5, -2.5, -4]
    assert results["narrow"].ravel().tolist() == [127, 127, 127, 3, -3, -4]


def test_ties_go_away_from_zero():
    assert on_rows("add", [2048, -2048, 2050, 65504], [1, -1, 1, 16]).tolist() == [2050, -2050, 2052, INF]
    assert on_rows("mul", [2.0**-24, -5 * 2.0**-24], [0.5, 0.5]).tolist() == [2.0**-24, -3 * 2.0**-24]
    assert dot([2048, 1], [1, 1], "m4") == 2050


def test_no_nan_and_no_negative_zero():
    assert on_rows("sub", [INF, np.nan, 1], [INF, 1, np.nan]).tolist() == [0, INF, -INF]
    assert on_rows("mul", [0, -1], [INF, 0]).view(np.uint16).tolist() == [0, 0]
    assert on_rows("log", [0, -1]).tolist() == [-45440, 0]
    assert on_rows("sqrt", [-1]).tolist() == on_rows("rsqrt", [-1]).tolist() == [0]
    assert dot([0, 3], [INF, 2], "m4") == 6


@pytest.mark.parametrize("chip", CHIPS)
def test_matmul_overflows_at_32768_even_in_a_partial_sum(chip):
    overflow = 0 if chip == "m3" else INF
    assert dot([16384, 16368], [1, 1], chip) == 32752
    assert dot([16384, 16384], [1, 1], chip) == overflow
    assert dot([16384, 16384], [-1, -1], chip) == -overflow
    assert dot([20000, 20000, -20000, -19968], [1, 1, 1, 1], chip) == overflow
    assert dot([20000, -20000, 20000, -19968], [1, 1, 1, 1], chip) == 32


@pytest.mark.parametrize("chip", CHIPS)
def test_small_products_are_dropped_on_m1_and_m3(chip):
    assert dot([2.0**-7] * 64, [2.0**-7] * 64, chip) == 2.0**-8
    assert dot([2.0**-7] * 64, [2.0**-8] * 64, chip) == (0 if chip in ("m1", "m3") else 2.0**-9)


@pytest.mark.parametrize("chip", CHIPS)
def test_large_values_behind_a_last_axis_offset(chip):
    x = np.tile([4094, 4096, -5000, 1], 32).reshape(1, 2, 1, 64)

    def sliced(begin):
        return both(lambda g, x: g.slice_by_size(x, begin, (1, 1, 1, 4)), x, chip=chip)[0].ravel().tolist()

    def by_index(g, x):
        return g.slice_by_index(x, (0, 0, 0, -32), (1, 1, 1, 36))

    assert both(by_index, x, chip=chip)[0].ravel().tolist() == sliced((0, 0, 0, 32))
    exact = [4094, 4096, -5000, 1]
    assert sliced((0, 1, 0, 0)) == exact
    assert sliced((0, 0, 0, 32)) == (exact if chip in ("m4", "m5", "m6") else [4094, INF, -INF, 1])
