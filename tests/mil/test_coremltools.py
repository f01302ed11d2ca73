"""Our ops and type rules against those of Apple's MIL builder."""

import pytest
from support.bridge_programs import crossed
from support.mil_programs import every_op, program
from support.mil_replay import replay
from support.random_graphs import RandomGraph

from ane_train import mil
from ane_train.mil.ops import SIGNATURES


def test_every_op_is_accepted_with_our_types():
    assert replay(mil.build(every_op())) == {*SIGNATURES, "const", "constexpr_affine_dequantize"}


def test_random_graphs_are_accepted_with_our_types():
    kinds = set().union(*(replay(RandomGraph(seed).source) for seed in range(20)))
    assert {"slice_by_index", "matmul", "conv", "split"} <= kinds


def test_the_masks_of_slice_by_index_mean_the_same():
    arguments = (
        "begin = tensor<int32, [4]>([0, -1, 0, 9]), end = tensor<int32, [4]>([0, 0, 1, 5]), "
        "begin_mask = tensor<bool, [4]>([false, false, false, true]), "
        "end_mask = tensor<bool, [4]>([true, false, false, false]), "
        "squeeze_mask = tensor<bool, [4]>([false, true, false, false])"
    )
    text = program(f"tensor<fp16, [1, 1, 5]> y = slice_by_index({arguments}, x = x)")
    assert replay(mil.Source(text)) == {"slice_by_index"}


def test_a_wrong_shape_in_any_function_is_found():
    source = mil.build(crossed("first"), crossed("second"))
    module = mil.parse(source.text)
    module.functions["second"].types["v"] = mil.TensorType("fp16", (1, 4, 32, 2))
    with pytest.raises(AssertionError, match=r"sub v in second is stated as .*32, 2.* infers .*2, 32"):
        replay(source, module)


def test_an_op_that_coremltools_refuses_is_found():
    text = program(
        "tensor<bool, [1, 4, 1, 32]> t = less(x = x, y = x)", "tensor<bool, [1, 4, 1, 32]> y = exp(x = t)"
    )
    with pytest.raises(AssertionError, match="coremltools refuses exp y in main"):
        replay(mil.Source(text))
