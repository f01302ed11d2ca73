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
    runtime = projection(1024, 1024, 4096, "m3")
    assert baked.flops == runtime.flops
    assert baked.seconds == pytest.approx(0.185e-3 + baked.flops / 5.5e12)
    assert runtime.seconds == pytest.approx(0.185e-3 + baked.flops / 3.8e12)


def test_few_tokens_wait_for_memory_so_int8_weights_help():
    def decode(weight):
        g = mil.Graph()
        return cost(
            g, g.conv(g.input("x", (1, 4096, 1, 32)), weight(g, np.ones((4096, 4096, 1, 1), np.int8)))
        )

    half, int8 = decode(mil.Graph.constant), decode(lambda g, codes: g.quantized_constant(codes, 1.0))
    assert half.bytes - int8.bytes == 4096 * 4096 - 3  # The scale and the zero point take three bytes.
    assert half.seconds == pytest.approx(0.11e-3 + half.bytes / 67e9)
    assert int8.seconds < 0.7 * half.seconds


def test_a_lone_elementwise_op_streams_at_the_published_rate():
    g = mil.Graph()
    result = cost(g, g.exp(g.input("x", (1, 8192, 1, 8192))), "m1")
    assert 10e9 < result.bytes / result.seconds < 24e9
