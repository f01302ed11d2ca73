import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import host_reference as reference
from support.arrays import SHAPES, assert_fence_intact, magnitude, random_window, window

from ane_train import native

FILLED_SHAPES = [shape for shape in SHAPES if 0 not in shape]
HALF_ROUNDING = {"rtol": 2.0**-11 + 1e-6, "atol": 2.0**-24}


@pytest.mark.parametrize("shape", FILLED_SHAPES)
def test_rmsnorm_follows_the_reference(shape):
    rng = np.random.default_rng(0)
    x, dy, dx, out = (random_window(rng, shape) for _ in range(4))
    x[0, 0] = 19267  # A residual whose square overflows fp16.
    gain, dgain = rng.standard_normal((2, shape[0]), np.float32)
    y, x_gradient, gain_gradient = reference.rmsnorm(x, gain, 1e-2, dy)
    inv_rms = np.empty(shape[1], np.float32)

    assert native.rmsnorm_forward(x, gain, 1e-2, inv_rms, out) == 0
    assert_allclose(out, y, rtol=1e-6)
    assert_allclose(inv_rms, (np.mean(x.astype(np.float64) ** 2, axis=0) + 1e-2) ** -0.5, rtol=1e-6)
    halves = window(np.zeros(shape), np.float16)
    assert native.rmsnorm_forward(x, gain, 1e-2, inv_rms, halves) == magnitude(halves)
    assert_allclose(halves.astype(np.float64), y, **HALF_ROUNDING)

    expected_dx, expected_dgain = dx + x_gradient, dgain + gain_gradient
    dx_alone = dx.copy()
    native.rmsnorm_backward(dy, x, gain, inv_rms, dx_alone, None)
    native.rmsnorm_backward(dy, x, gain, inv_rms, dx, dgain)
    assert_allclose(dx, expected_dx, atol=1e-6 * magnitude(expected_dx))
    assert_allclose(dgain, expected_dgain, atol=1e-5 * magnitude(expected_dgain))
    assert_array_equal(dx_alone, dx)
    assert_fence_intact(out, halves, dx)


@pytest.mark.parametrize("shape", FILLED_SHAPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_glu_backward_follows_the_reference(shape, activation):
    rng = np.random.default_rng(1)
    dh, gate, up, dgate, dup = (random_window(rng, shape, np.float16, 3) for _ in range(5))
    expected_dgate, expected_dup = reference.glu_backward(dh, gate, up, activation)
    assert native.glu_backward(dh, gate, up, dgate, dup, activation) == magnitude(dgate, dup)
    # The slope crosses zero at a gate near -1, where only an absolute bound means anything.
    assert_allclose(dgate.astype(np.float64), expected_dgate, rtol=HALF_ROUNDING["rtol"], atol=1e-5)
    assert_allclose(dup.astype(np.float64), expected_dup, **HALF_ROUNDING)
    assert_fence_intact(dgate, dup)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_glu_backward_saturates_and_works_in_place(activation):
    gate = np.array([[-65504, -100, 0, 100, 65504]], np.float16)
    dh, up = np.full_like(gate, 0.5), np.full_like(gate, 3)
    assert native.glu_backward(dh, gate, up, gate, up, activation) == 32752
    assert_array_equal(gate, [[0, 0, 0.75, 1.5, 1.5]])
    assert_array_equal(up, [[0, 0, 0, 50, 32752]])


@pytest.mark.parametrize("shape", [*FILLED_SHAPES, (32000, 9)])
@pytest.mark.parametrize("spread", [1, 40])
def test_cross_entropy_follows_the_reference(shape, spread):
    rng = np.random.default_rng(2)
    logits = random_window(rng, shape, scale=spread)
    targets = rng.integers(shape[0], size=shape[1], dtype=np.int32)
    weights = rng.random(shape[1], np.float32)
    weights[1::3] = 0
    expected_loss, expected_gradient, _ = reference.cross_entropy(logits, targets, weights)

    before = logits.copy()
    loss = native.cross_entropy(logits, targets, weights, False)
    assert_array_equal(logits, before)
    assert native.cross_entropy(logits, targets, weights, True) == loss == pytest.approx(expected_loss, 2e-7)
    assert_allclose(logits, expected_gradient, rtol=1e-5, atol=1e-13)
    assert not ((logits != 0) & (np.abs(logits) < np.finfo(np.float32).tiny)).any()
    assert_fence_intact(logits)


def test_cross_entropy_keeps_a_tail_that_float32_sums_lose():
    logits = np.full((50_000, 8), -17.5, np.float32)
    logits[0] = 0
    loss = native.cross_entropy(logits, np.zeros(8, np.int32), np.full(8, 1 / 8, np.float32), True)
    tail = 49_999 * np.exp(-17.5)
    assert loss == pytest.approx(np.log1p(tail), 1e-6)
    assert_allclose(logits[0], -tail / (1 + tail) / 8, rtol=1e-6)


def test_cross_entropy_ignores_whatever_has_no_weight():
    logits = np.zeros((600, 2), np.float32)
    logits[:, 0] = np.nan
    logits[:590, 1] = -np.inf
    loss = native.cross_entropy(logits, np.array([-100, 599], np.int32), np.array([0, 1], np.float32), True)
    assert loss == pytest.approx(np.log(10))
    assert not logits[:, 0].any()
    assert_allclose(logits[:, 1], [0] * 590 + [0.1] * 9 + [-0.9], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("cap", [0, 30])
def test_cross_entropy_does_not_hide_a_bad_logit(bad, cap):
    logits = np.zeros((600, 9), np.float32)
    logits[300, 4] = bad
    assert np.isnan(
        native.cross_entropy(logits, np.zeros(9, np.int32), np.ones(9, np.float32), False, cap=cap)
    )


def signed_case(shape, dtype):
    rng = np.random.default_rng(4)
    weights = rng.standard_normal(shape[1], np.float32)
    weights[1::3] = 0
    return random_window(rng, shape, dtype, 4), rng.integers(shape[0], size=shape[1], dtype=np.int32), weights


@pytest.mark.parametrize("shape", FILLED_SHAPES)
@pytest.mark.parametrize("cap", [0, 3, 30])
def test_cross_entropy_with_signed_weights_and_a_cap(shape, cap):
    logits, targets, weights = signed_case(shape, np.float32)
    expected_loss, expected_gradient, expected_logprobs = reference.cross_entropy(
        logits, targets, weights, cap
    )
    logprobs = np.full(shape[1], 7, np.float32)
    loss = native.cross_entropy(logits, targets, weights, True, logprobs, cap)
    rounding = 2e-7 * max(cap, 4)  # of one logit
    assert loss == pytest.approx(expected_loss, abs=2 * rounding * float(np.abs(weights).sum()))
    assert_allclose(logprobs, np.where(weights == 0, 0, expected_logprobs), rtol=1e-7, atol=2 * rounding)
    assert_allclose(logits, expected_gradient, rtol=2e-5, atol=rounding)
    assert_fence_intact(logits)


@pytest.mark.parametrize("shape", FILLED_SHAPES)
@pytest.mark.parametrize("cap", [0, 3])
def test_blocks_of_logits_give_the_bits_of_one_matrix(shape, cap):
    logits, targets, weights = signed_case(shape, np.float16)
    gradient, staged = logits.astype(np.float32), np.empty(shape, np.float16)
    expected_logprobs, logprobs = np.empty((2, shape[1]), np.float32)
    loss = native.cross_entropy(gradient, targets, weights, True, expected_logprobs, cap)
    first, second, on_host = slice(shape[0] // 3), slice(shape[0] // 3, -1), slice(-1, None)
    peak = native.stage(gradient[:-1], staged[:-1], 512)

    halves, floats = window(logits, np.float16), window(logits)
    no_gradient = [(logits[first], None, None), (floats[second], None, None), (logits[on_host], None, None)]
    assert native.cross_entropy_blocks(no_gradient, targets, weights, cap=cap) == (loss, 0)
    blocks = [
        (logits[first], halves[first], floats[first]),
        (halves[second], halves[second], None),
        (floats[on_host], None, floats[on_host]),
    ]
    assert native.cross_entropy_blocks(blocks, targets, weights, 512, logprobs, cap) == (loss, peak)
    assert_array_equal(logprobs, expected_logprobs)
    assert_array_equal(halves[:-1], staged[:-1])
    gradient[second] = logits[second]
    assert_array_equal(floats, gradient)
    assert_fence_intact(halves, floats)


def test_a_learnt_target_does_not_count_as_an_overflow():
    logits, halves = np.float16([[12], [0]]), np.empty((2, 1), np.float16)
    _, peak = native.cross_entropy_blocks([(logits, halves, None)], np.int32([0]), np.float32([1]), 2**20)
    assert peak == pytest.approx(2**20 / (1 + np.exp(12)), 1e-3)
    _, peak = native.cross_entropy_blocks([(logits, halves, None)], np.int32([1]), np.float32([1]), 2**20)
    assert peak == np.inf


@pytest.mark.parametrize("shape", SHAPES)
def test_embedding_with_repeated_tokens(shape):
    rng = np.random.default_rng(3)
    table, dtable = (random_window(rng, (11, shape[0])) for _ in range(2))
    out, dx = (random_window(rng, shape) for _ in range(2))
    tokens = rng.integers(11, size=shape[1], dtype=np.int32)
    native.embed(table, tokens, out)
    assert_array_equal(out, table[tokens].T)
    expected = dtable.copy()
    np.add.at(expected, tokens, dx.T)
    native.embed_backward(dx, tokens, dtable)
    assert_array_equal(dtable, expected)
    assert_fence_intact(out, dtable)
