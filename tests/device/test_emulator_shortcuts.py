"""Views, chains, shared memory and writing in place change no bit."""

import numpy as np
import pytest
from support import mil_reference
from support.random_graphs import EXACT, RandomGraph

import ane_train
from ane_train import mil
from ane_train.device import Emulator


def run(case, chip, **options):
    return Emulator(mil.chip(chip), **options).compile(case.source, strict=False).evaluate(case.inputs)


def assert_same_bits(actual, expected, seed):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(
            actual[name].view(np.uint16), expected[name].view(np.uint16), f"{seed} {name}"
        )


@pytest.mark.parametrize(
    ("chip", "seeds"), [("m4", range(100)), ("m1", range(100, 130)), ("m3", range(130, 160))]
)
def test_the_optimised_executable_gives_the_bits_of_op_by_op(chip, seeds):
    for seed in seeds:
        case = RandomGraph(seed)
        assert_same_bits(run(case, chip), run(case, chip, shortcuts=False), seed)


@pytest.mark.parametrize(("chip", "seeds"), [("m6", range(400, 460)), ("m2", range(460, 480))])
def test_with_the_chips_arithmetic_neither_shortcuts_nor_instruction_sets_change_a_bit(chip, seeds):
    for seed in seeds:
        case = RandomGraph(seed)
        plain = run(case, chip, exact=True, shortcuts=False, instruction_set="portable")
        assert_same_bits(run(case, chip, exact=True), plain, seed)


@pytest.mark.parametrize(("chip", "seeds"), [("m4", range(200, 260)), ("m2", range(260, 290))])
def test_graphs_of_exactly_rounded_ops_give_the_bits_of_numpy(chip, seeds):
    for seed in seeds:
        case = RandomGraph(seed, EXACT)
        assert_same_bits(
            run(case, chip), mil_reference.evaluate(case.source, case.inputs, mil.chip(chip)), seed
        )


@pytest.mark.parametrize("chip", ["m1", "m4"])
def test_the_portable_loops_give_the_same_bits(chip):
    for seed in range(300, 325):
        case = RandomGraph(seed, (*EXACT, "matmul", "matmul", "conv"))
        assert_same_bits(run(case, chip), run(case, chip, instruction_set="portable"), seed)


def gated_projection(**options):
    g = mil.Graph()
    packed = g.input("x", (1, 64, 1, 96))
    x = g.reshape(g.slice_by_size(packed, (0, 0, 0, 0), (1, 64, 1, 32)), (1, 1, 64, 32))
    weight = g.reshape(g.slice_by_size(packed, (0, 0, 0, 32), (1, 64, 1, 64)), (1, 1, 64, 64))
    gate = g.reshape(g.matmul(g.transpose(weight, (0, 1, 3, 2)), x), (1, 64, 1, 32))
    silu = g.mul(gate, g.real_div(1.0, g.add(g.exp(g.mul(gate, -1.0)), 1.0)))
    g.output("y", g.concat([gate, silu], 1))
    return Emulator(mil.chip("m4"), **options).compile(mil.build(g)).executables["main"]


def test_the_shortcuts_are_taken():
    optimised, plain = gated_projection(), gated_projection(shortcuts=False)
    assert (optimised.steps, optimised.arena_bytes) == (2, 0)
    assert plain.steps >= 13


def test_a_chain_may_be_longer_than_the_register_file():
    g = mil.Graph()
    x = g.input("x", (1, 3, 1, 32))
    terms = [g.mul(x, index / 7) for index in range(150)]
    while len(terms) > 1:
        terms.append(g.sub(terms.pop(), terms.pop(0)))
    g.output("y", terms[0])
    inputs = {"x": np.random.default_rng(0).standard_normal(x.shape).astype(np.float16)}
    expected = mil_reference.evaluate(mil.build(g), inputs, mil.chip("m4"))
    assert_same_bits(ane_train.compile(mil.build(g))(**inputs), expected, 0)


def test_programs_share_one_arena_and_reuse_it():
    device = Emulator(mil.chip("m4"))
    for depth in (10, 20):
        g = mil.Graph()
        value = x = g.input("x", (1, 1, 32, 32))
        for _ in range(depth):
            value = g.matmul(value, x)
        g.output("y", value)
        device.compile(mil.build(g))
    assert device.arena_bytes == 2 * 32 * 32 * 2


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("chip", ["m1", "m4"])
def test_skipping_runs_of_zeros_changes_no_bit(chip, exact):
    """Small whole numbers have exact sums. Each band of rows or columns is zero outside a span of its own."""
    random, depth = np.random.default_rng(0), 544
    spans = np.sort(random.integers(0, depth + 1, (2, 6, 2)), axis=-1).repeat(16, axis=1)
    inside = (spans[..., :1] <= np.arange(depth)) & (np.arange(depth) < spans[..., 1:])
    left, right = (random.integers(-2, 3, inside.shape) * inside).astype(np.float32)[:, None, None]
    g = mil.Graph()
    g.output("y", g.matmul(g.input("a", left.shape), g.input("b", right.shape), transpose_y=True))
    program = Emulator(mil.chip(chip), exact=exact).compile(mil.build(g))
    product = program.evaluate({"a": left.astype(np.float16), "b": right.astype(np.float16)})["y"]
    np.testing.assert_array_equal(product, left @ right.swapaxes(-1, -2))
