from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ane_train import Error, Model
from ane_train.model import PRESETS, mapped
from ane_train.model.quantized import (
    BITS,
    QuantizedWeight,
    expand,
    from_stored_tensors,
    quantize,
    quantize_parameters,
    stored_tensors,
)

mx = pytest.importorskip("mlx.core")

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def awkward_matrix():
    """Besides ordinary groups: zeros, a constant, one sign only, an outlier, and tiny values."""
    values = 0.05 * np.random.default_rng(0).standard_normal((40, 256), np.float32)
    values[0], values[1], values[2], values[3] = 0, 0.37, np.abs(values[2]) + 1, -np.abs(values[3])
    values[4, 5], values[5] = 30, values[5] * 1e-7
    return values


def quantized_by_mlx(dtype, bits, group_size):
    source = mx.array(awkward_matrix()).astype(getattr(mx, dtype))
    codes, *groups = mx.quantize(source, group_size, bits, stream=mx.cpu)
    groups = [array.astype(mx.float32) for array in groups]
    weight = QuantizedWeight(np.array(codes), *(np.array(a).astype(TYPES[dtype]) for a in groups), bits)
    return weight, np.array(mx.dequantize(codes, *groups, group_size, bits, stream=mx.cpu))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("dtype", "group_size"), [("float32", 32), ("float16", 64), ("bfloat16", 128)])
def test_values_are_those_of_mlx(dtype, bits, group_size):
    weight, expected = quantized_by_mlx(dtype, bits, group_size)
    assert (weight.shape, weight.ndim, weight.group_size) == ((40, 256), 2, group_size)
    # With 16-bit scales the product is exact, so a fused multiply-add changes nothing.
    assert_allclose(np.asarray(weight, np.float32), expected, rtol=0, atol=4e-6 if dtype == "float32" else 0)
    assert_array_equal(np.asarray(weight, np.float16), np.asarray(weight).astype(np.float16))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", TYPES)
def test_quantising_gives_the_bits_of_mlx(dtype, bits, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_VALUES", 3000)
    ours, (theirs, _) = (
        quantize(awkward_matrix().astype(TYPES[dtype]), bits),
        quantized_by_mlx(dtype, bits, 64),
    )
    for part in ("codes", "scales", "biases"):
        assert_array_equal(getattr(ours, part), getattr(theirs, part), strict=True)
    assert ours.nbytes == 40 * 256 * bits // 8 + 2 * 40 * 4 * ours.scales.itemsize


@pytest.mark.parametrize(
    "rows", [slice(3, 17), slice(None, None, -3), slice(0), np.int32([7, 7, 39, 0]), [2]]
)
def test_rows_stay_quantised(rows):
    weight, expected = quantized_by_mlx("bfloat16", 3, 32)
    assert isinstance(weight[rows], QuantizedWeight)
    assert_array_equal(weight[rows].T, expected[rows].T)
    assert_array_equal(weight[rows].astype(np.float32, copy=False), expected[rows], strict=True)


def test_expand_takes_any_array_that_a_program_put_among_the_weights():
    values, surface = awkward_matrix(), np.zeros((40, 300), np.float16)
    for weight in (values, values.astype(np.float64), np.asfortranarray(values), values.astype(">f4")):
        surface.fill(0)
        assert expand(weight, surface[:, :256]) == 30
        assert_array_equal(surface, np.pad(values.astype(np.float16), ((0, 0), (0, 44))))


def test_a_model_is_quantised_in_place_and_stored_under_the_names_of_mlx():
    model = Model.random(replace(PRESETS["tiny"], intermediate_size=96))
    before = dict(model.parameters)
    assert stored_tensors(before) == before
    quantize_parameters(model.parameters, 8)
    tensors = stored_tensors(model.parameters)
    assert "model.embed_tokens.scales" in tensors and "model.layers.0.mlp.up_proj.biases" in tensors
    for name, weight in from_stored_tensors(tensors, model.config.parameter_shapes()).items():
        # The rows of down_proj, 96 long, are not whole groups.
        assert (weight is before[name]) == ("norm" in name or "down_proj" in name)
        assert_allclose(np.asarray(weight), before[name], atol=np.abs(before[name]).max() / 100)


def test_what_cannot_be_done_is_refused():
    values = awkward_matrix()
    weight = quantize(values, 4)
    with pytest.raises(Error, match="cannot be edited"):
        weight[...] = 0
    with pytest.raises(Error, match="slice or a list of rows"):
        weight[:, :3]
    with pytest.raises(Error, match="4 or 8 bits, not 3"):
        quantize(values, 3)
    with pytest.raises(Error, match="rows of 100 cannot be cut"):
        quantize(values[:, :100], 4)
    values[9, 9] = np.nan
    with pytest.raises(Error, match=r"up\.weight: .* not finite"):
        quantize_parameters({"up.weight": values}, 4)
