"""A named chip against results that others recorded on that silicon.

Unless a test says otherwise, the figures were taken on M4 and M6, the sums with 1x1 convolutions of 64
channels: data/06_numerics in github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6.
"""

import numpy as np
import pytest

import ane_train
from ane_train import _native, mil
from ane_train.device import Emulator, open_device

INF = np.inf
STEP = 2.0**-16
FIXED_POINT = ["m4", "m5", "m6"]
HALVES = np.unique(np.arange(1 << 16, dtype=np.uint16).view(np.float16)).astype(np.float64)

# The weight, the inputs, and what the silicon gave.
RECORDED_SUMS = [
    *((1, [x], x) for x in (16384, 24576, 30000, 32000, 32736, 32752, -32752)),
    *((1, [x], x * INF) for x in (32768, 32784, 40000, 49152, 65504, -32768, -65504)),
    (1, [16000, 16000], 32000),
    *((1, terms, 32752) for terms in ([16376, 16376], [16384, 16368], [30000, 2752])),
    (1, [16384, 16376], 32768),
    (1, [16384, 16384], INF),
    (1, [30000, 2768], INF),
    (1, [16384, 16384, -16384, -16384, 1], INF),
    (1, [16384] * 3 + [-16384] * 3 + [1], INF),
    (1, [30000, 30000, -30000, -30000, 1], INF),
    (1, [16384, 16384, 1, *[0] * 59, -16384, -16384], INF),
    *((1, [2.0**-n], 2.0**-n) for n in range(13, 17)),
    *((1, [1.5 * 2.0**-n], 1.5 * 2.0**-n) for n in range(13, 16)),
    (1, [2.0**-17], STEP),
    (1, [1.5 * 2.0**-16], 2 * STEP),
    (1, [1.5 * 2.0**-17], STEP),
    *((1, [size * 2.0**-n], 0) for size in (1, 1.5) for n in range(18, 25)),
    *((1, [sign * 2048, sign], sign * 2050) for sign in (1, -1)),
    *((1, [sign * 2050, sign], sign * 2052) for sign in (1, -1)),
    *((1, [sign * 4096, sign * 2], sign * 4100) for sign in (1, -1)),
    *((1, [sign, sign * 2.0**-11], sign * (1 + 2.0**-10)) for sign in (1, -1)),
    *((1, [sign, sign * 2.0**-12, sign * 2.0**-13], sign) for sign in (1, -1)),
    (1, [4096, 6], 4104),
    (1, [1, 2.0**-12], 1),
    (1, [1, 2.0**-11, 2.0**-13], 1 + 2.0**-10),
    (1, [1, 2.0**-11, -(2.0**-13)], 1),
    *((1, [big, 2.0**-n, -big], 2.0**-n * (n <= 16)) for big in (1024, 16384) for n in range(0, 25, 2)),
    *((256, [x], 256 * x) for x in (127, 2.0**-8, 2.0**-10, 2.0**-14, 2.0**-16, 2.0**-24, 1, 3)),
    *((weight, [32768 / weight], INF) for weight in (16, 256, 4096)),
    *((weight, [32752 / weight], 32752) for weight in (16, 256, 4096)),
    *((2.0**-8, [x], x / 256) for x in (127, 128, 129, 2.0**-8, 1, 3)),
    *((2.0**-8, [2.0**-n], 0) for n in (10, 14, 16)),
    # Products near one step. Half a step is kept only where the input is subnormal and the weight large.
    *(
        (2.0**n, [steps * STEP / 2.0**n], result * STEP)
        for n in range(-12, 1)
        for steps, result in {
            0.25: 0, 0.5: n >= -2, 0.75: n >= -2, 1: 1, 1.5: 2, 2.5: 3, 3.5: 4,
            -0.5: -(n >= -2), -1.5: -2, -2.5: -3,
        }.items()
    ),
    # The exponents add up to -17, so these are dropped, though most are over one step.
    (0.234375, [1.875 * 2.0**-14], 0),
    (0.248779296875, [0.0001214742660522461], 0),
    (0.248779296875, [5.4955482482910156e-05], 0),
    (0.09375, [0.0002319812774658203], 0),
    (0.060546875, [0.0004730224609375], 0),
    (0.199951171875, [6.0439109802246094e-05], 0),
]  # fmt: skip

# The bias, the inputs, and what the M6 gave with weights of 1.
RECORDED_BIASES = [
    (-16384, [16384, 16384], 16384),
    (-16384, [16384] * 3, INF),
    (-16384, [32752], 16368),
    (32, [32736], INF),
    (32, [16384, 16368], INF),
    (32, [0], 32),
    (2.0**-20, [0], 0),
    (2.0**-20, [2.0**-17], STEP),
    (2.0**-17, [0], STEP),
    (2.0**-17, [2.0**-17], 2 * STEP),
    (2.0**-12, [STEP], 17 * STEP),
    (1000.5, [0.25], 1001),
    (-1, [2.0**-17], -1),
]

# The bits of an input, and the number for which the M6's multiplier took them.
RECORDED_BITS = {
    0x7C00: 65536,
    0xFC00: -65536,
    0x7E00: 98304,
    0x7C01: 98368,
    0x7FFF: 131008,
    0xFE00: -98304,
    0x7BFF: 65504,
    0x8000: 0,
}


def run(make, x, chip="m6", **options):
    g = mil.Graph()
    g.output("y", make(g, g.input("x", x.shape)))
    return Emulator(mil.chip(chip), exact=True, **options).compile(mil.build(g), strict=False)(x=x)["y"]


def columns(cases):
    """Each case's inputs in a column of their own."""
    x = np.zeros((1, 64, 1, len(cases)), np.float16)
    for index, (_, terms, _) in enumerate(cases):
        x[0, : len(terms), 0, index] = terms
    return x


def unary(op, x, *arguments):
    values = np.reshape(x, (1, 1, 1, -1))
    return run(lambda g, value: getattr(g, op)(value, *arguments), values).ravel().astype(np.float64)


@pytest.mark.parametrize("instruction_set", _native.emulator.instruction_sets())
@pytest.mark.parametrize("form", ["conv", "matmul", "transposed"])
@pytest.mark.parametrize("chip", FIXED_POINT)
def test_every_recorded_sum(chip, form, instruction_set):
    # A huge neighbour sends a whole tile through the guarded loop, so each case also runs without one.
    tame = [case for case in RECORDED_SUMS if case[0] <= 1 and np.linalg.norm(case[1]) < 3000]
    for cases in (RECORDED_SUMS, tame):
        weights = np.array([[weight] * 64 for weight, _, _ in cases])

        def product(g, x, weights=weights):
            if form == "conv":
                return g.conv(x, g.constant(weights[:, :, None, None]))
            x, constant = g.reshape(x, (1, 1, 64, -1)), g.constant(weights[None, None])
            return g.matmul(constant, x) if form == "matmul" else g.matmul(x, constant, True, True)

        sums = run(product, columns(cases), chip, instruction_set=instruction_set).squeeze().diagonal()
        assert [(*case, got) for case, got in zip(cases, sums.tolist(), strict=True) if got != case[2]] == []


def test_a_bias_is_where_the_accumulator_starts():
    biases = [bias for bias, _, _ in RECORDED_BIASES]
    ones = np.ones((len(biases), 64, 1, 1))
    sums = run(lambda g, x: g.conv(x, g.constant(ones), g.constant(biases)), columns(RECORDED_BIASES))
    assert sums.squeeze().diagonal().tolist() == [result for _, _, result in RECORDED_BIASES]


@pytest.mark.parametrize("instruction_set", _native.emulator.instruction_sets())
@pytest.mark.parametrize("weight", [2.0**-12, 2.0**-4])
def test_the_multiplier_takes_infinity_and_nan_for_large_numbers(weight, instruction_set):
    x = np.array(list(RECORDED_BITS), np.uint16).view(np.float16).reshape(1, 1, 1, -1)
    results = run(lambda g, x: g.conv(x, g.constant([[[[weight]]]])), x, instruction_set=instruction_set)
    assert results.ravel().tolist() == [number * weight for number in RECORDED_BITS.values()]


def test_element_wise_ops_have_the_whole_range():
    x = np.array([[2048, 32752, 65504, 40000, 2.0**-24, np.nan, 2.0**-12], [1, 16, 0, 1, 0, 1, 2.0**-12]])

    def combined(op):
        return run(lambda g, x: getattr(g, op)(*g.split(x, 2, 2)), x[None, None]).ravel().tolist()

    assert combined("add") == [2050, 32768, 65504, 40000, 2.0**-24, INF, 2.0**-11]
    assert combined("mul") == [2048, INF, 0, 40000, 0, INF, 2.0**-24]


# The study calls `inverse` with coremltools' default epsilon, 1e-4, which makes most of its error.
@pytest.mark.parametrize(
    ("op", "arguments", "true", "low", "high", "absolute", "steps", "worst_at"),
    [
        ("sigmoid", (), lambda x: 1 / (1 + np.exp(-x)), -12, 12, 3.355e-3, 810.8, -9.938),
        ("tanh", (), np.tanh, -6, 6, 1.613e-3, 11.0, None),
        ("silu", (), lambda x: x / (1 + np.exp(-x)), -12, 12, 1.491e-2, 28560, None),
        ("exp", (), np.exp, -12, 10, 100.8, 9.1, 9.703),
        ("log", (), np.log, 2.0**-10, 1000, 6.638e-3, 91.0, 1.004),
        ("sqrt", (), np.sqrt, 2.0**-10, 1000, 1.810e-2, 1.2, 0.002054),
        ("rsqrt", (), lambda x: x**-0.5, 2.0**-6, 1000, 8.139e-3, 2.1, 0.0332),
        ("inverse", (1e-4,), lambda x: 1 / x, 2.0**-6, 1000, 0.4375, 13.5, 0.01587),
    ],
)
def test_each_table_has_the_recorded_errors(op, arguments, true, low, high, absolute, steps, worst_at):
    x = np.unique(np.linspace(low, high, 2048 * 256).astype(np.float16)).astype(np.float64)
    x = HALVES[(low <= HALVES) & (high >= HALVES)] if low > 0 else x
    error = np.abs(unary(op, x, *arguments) - true(x))
    in_steps = error / 2.0 ** np.maximum(np.frexp(true(x))[1] - 11, -24)
    assert error.max() == pytest.approx(absolute, rel=0.02 if op == "tanh" else 0.001)
    assert in_steps.max() == pytest.approx(steps, rel=0.05)
    if worst_at:
        assert x[in_steps.argmax()] == pytest.approx(worst_at, rel=1e-3)


def test_inverse_without_an_epsilon_is_off_by_little_more_than_a_rounding():
    x = HALVES[(np.abs(HALVES) > 2.0**-14) & (np.abs(HALVES) < 2.0**14)]
    assert 2.0**-11 < np.abs(unary("inverse", x) * x - 1).max() < 2.0**-9


def test_the_recorded_ends_of_the_tables():
    """All but the first are from github.com/sbryngelson/ane-guide, chapter 3."""
    assert unary("sigmoid", [-9.9375, -INF]).tolist() == [0, 0]
    assert unary("sigmoid", [np.nan]).tolist() == unary("tanh", [np.nan]).tolist() == [1]
    assert np.isinf(unary("exp", [11.086, 11.094, np.nan])).tolist() == [False, True, True]
    assert unary("log", [0, -1]).tolist() == [-45440, 0]
    assert unary("inverse", [-0.0]).tolist() == [INF]
    assert unary("rsqrt", [-0.0, -1]).tolist() == [INF, 0]
    assert unary("sqrt", [-0.0, -1]).tolist() == [0, 0]
    assert unary("softmax", [1000, 1, 2, 3]).tolist() == [1, 0, 0, 0]
    assert unary("softmax", [7] * 4).tolist() == [0.25] * 4
    assert unary("softmax", [1, np.nan, 2]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("chip", [None, "m3"])
def test_quantize_rounds_its_product_to_a_half_first(chip):
    """From github.com/0xCopy/ANE, mlir/README.md."""
    g = mil.Graph()
    g.output("y", g.dequantize(g.quantize(g.input("x", (1, 1, 1, 32)), 0.1), 0.1))
    assert (
        ane_train.compile(mil.build(g), chip=chip)(x=np.full((1, 1, 1, 32), -11.046875))["y"].max()
        == -11.09375
    )


@pytest.mark.parametrize("chip", mil.CHIPS)
def test_an_int8_conv_overflows_before_its_scale_is_applied(chip):
    """github.com/Epistates/pmetal saw it overflow in the thousands, where fp16 weights did not."""
    codes, x = np.full((1, 4, 1, 1), 64, np.int8), np.array([100, 128] * 4).reshape(1, 4, 1, 2)
    quantized = run(lambda g, x: g.conv(x, g.quantized_constant(codes, 0.125)), x, chip)
    assert run(lambda g, x: g.conv(x, g.constant(codes / 8)), x, chip).ravel().tolist() == [3200, 4096]
    assert quantized.ravel().tolist() == [3200, {"m1": 4096, "m3": 0}.get(chip, INF)]


def test_int8_activations_with_int8_weights_have_room_for_larger_sums():
    codes, x = np.full((1, 4096, 1, 1), 127, np.int8), np.full((1, 4096, 1, 1), 127 / 64)

    def conv(g, x):
        return g.conv(g.dequantize(g.quantize(x, 1 / 64), 1 / 64), g.quantized_constant(codes, 1 / 64))

    assert run(conv, x).item() == 16128


def test_naming_a_chip_gives_its_arithmetic_and_naming_none_gives_fast_sums():
    g = mil.Graph()
    g.output("y", g.conv(g.input("x", (1, 1, 1, 32)), g.constant(np.ones((1, 1, 1, 1)))))
    named, unnamed = (ane_train.compile(mil.build(g), chip=chip) for chip in ("m4", None))
    x = np.full((1, 1, 1, 32), 2.0**-18)
    assert (named(x=x)["y"].max(), unnamed(x=x)["y"].max()) == (0, 2.0**-18)
    assert named.device.chip is unnamed.device.chip
    assert named.device.description == open_device("emulator", "m4", exact=True).description
    assert "the chip's arithmetic" in named.device.description
    assert "fast fp32 sums" in unnamed.device.description
