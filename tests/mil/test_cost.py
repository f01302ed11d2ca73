import numpy as np
import pytest

from ane_train import mil


def cost(g, value, chip="m4"):
    g.output("y", value)
    return mil.estimate(mil.parse(mil.build(g).text).functions["main"], mil.chip(chip))


def projection(inputs, outputs, tokens, chip="m4"):
    g = mil.Graph()
    weight, x = g.input("w", (1, 1, inputs, outputs)), g.input("x", (1, 1, inputs, tokens))
    return cost(g, g.matmul(weight, x, transpose_x=True), chip)


def test_a_matmul_counts_its_products_and_its_padded_ports():
    result = projection(48, 64, 40)
    assert result.flops == 2 * 48 * 64 * 40
    assert result.bytes == 2 * (48 * 64 + 48 * 64 + 64 * 64)


def test_attention_costs_as_much_as_its_two_matmuls():
    g = mil.Graph()
    q, k, v = g.input("q", (1, 3, 8, 32)), g.input("k", (1, 3, 16, 32)), g.input("v", (1, 3, 16, 64))
    assert cost(g, g.scaled_dot_product_attention(q, k, v)).flops == 2 * 3 * 8 * 16 * (32 + 64)


def test_a_tiny_program_costs_one_dispatch():
    assert projection(32, 32, 32).seconds == pytest.approx(0.11e-3, rel=0.02)


def test_a_small_training_kernel_costs_the_published_floor():
    assert projection(768, 768, 256).seconds == pytest.approx(0.28e-3)


def test_baked_and_runtime_weights_have_their_own_rates():
    g = mil.Graph()
    baked = cost(g, g.conv(g.input("x", (1, 1024, 1, 4096)), g.constant(np.ones((1024, 1024, 1, 1)))), "m3")
    runtime, fixed = projection(1024, 1024, 4096, "m3"), 0.185e-3 + 2**21 / 120e9
    assert baked.flops == runtime.flops
    assert baked.seconds == pytest.approx(fixed + baked.flops / 8.4e12)
    assert runtime.seconds == pytest.approx(fixed + baked.flops / 11e12)


def test_the_rate_falls_with_a_deep_sum_a_large_weight_and_few_tokens():
    def rate(*shape):
        return (result := projection(*shape)).flops / result.seconds

    assert rate(8192, 512, 4096) < rate(2048, 2048, 4096) / 2
    assert rate(2048, 12288, 4096) < rate(2048, 2048, 4096) * 0.7
    assert rate(2048, 2048, 128) < rate(2048, 2048, 4096) / 2


def test_a_weight_in_the_notch_is_slower_than_a_larger_one_beside_it():
    assert projection(2048, 8192, 32).seconds > 2 * projection(2048, 8448, 32).seconds


def test_attention_has_its_own_rate_which_takes_in_the_softmax():
    g = mil.Graph()
    q, k, v = (g.input(name, (1, 8, 1024, 64)) for name in "qkv")
    result = cost(
        g, g.matmul(g.softmax(g.add(g.matmul(q, k, False, True), g.input("m", (1, 1, 1024, 1024)))), v)
    )
    assert result.seconds == pytest.approx(0.11e-3 + result.flops / 1.8e12)


def test_elementwise_work_beside_a_matmul_costs_a_pass_unless_it_has_one_operand():
    def seconds(finish):
        g = mil.Graph()
        x = g.input("x", (1, 1, 1024, 2048))
        return cost(g, finish(g, g.matmul(g.input("w", (1, 1, 1024, 1024)), x), x)).seconds

    plain = seconds(lambda g, y, x: y)
    assert seconds(lambda g, y, x: g.exp(g.mul(y, 2.0))) == plain
    assert seconds(lambda g, y, x: g.mul(y, x)) == pytest.approx(plain + 2 * 1024 * 2048 / 17e9)


def test_few_tokens_wait_for_memory_so_int8_weights_help():
    def decode(weight):
        g = mil.Graph()
        x, codes = g.input("x", (1, 2048, 1, 32)), np.ones((2048, 2048, 1, 1), np.int8)
        return cost(g, g.conv(x, weight(g, codes)), "m1")

    half, int8 = decode(mil.Graph.constant), decode(lambda g, codes: g.quantized_constant(codes, 1.0))
    assert half.bytes - int8.bytes == 2048 * 2048 - 3  # The scale and the zero point take three bytes.
    assert half.seconds - int8.seconds == pytest.approx(2048 * 2048 / 51e9)


def test_a_lone_elementwise_op_streams_at_the_published_rate():
    g = mil.Graph()
    result = cost(g, g.exp(g.input("x", (1, 8192, 1, 8192))), "m1")
    assert 10e9 < result.bytes / result.seconds < 24e9
