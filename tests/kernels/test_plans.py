"""The kernels' text, without running it."""

import pytest

from ane_train import Error, mil
from ane_train.kernels import Plan, Spec
from ane_train.model import PRESETS


def modules(plan):
    sources = [kernel.source() for kernel in plan.all_kernels()]
    return [(mil.parse(source.text), source.blobs) for source in sources]


@pytest.mark.parametrize("seq_len", [256, 1024])
@pytest.mark.parametrize(
    ("plan", "weights"),
    [("classic", "packed"), ("fused", "packed"), ("fused", "separate"), ("fused", "baked")],
)
@pytest.mark.parametrize("preset", sorted(PRESETS))
def test_every_preset_passes_the_rules_of_every_chip(preset, plan, weights, seq_len):
    extras = {"norm_on_device": weights == "baked", "dw_share": 1.0, "classifier_share": 1.0}
    spec = Spec(PRESETS[preset], 1, seq_len, plan, weights, **extras)
    for module, blobs in modules(Plan(spec)):
        for chip in mil.CHIPS.values():
            assert mil.violations(module, blobs, chip) == []


def test_the_classic_plan_is_ten_kernels_with_one_packed_input():
    functions = [
        m.functions["main"]
        for m, _ in modules(Plan(Spec(PRESETS["stories110m"], 1, 256, "classic", "packed")))
    ]
    assert len(functions) == 10
    for function in functions:
        (packed,), (result,) = function.inputs.values(), function.outputs.values()
        assert packed.dtype == result.dtype == "fp16"
        assert packed.shape[0] == packed.shape[2] == 1


def test_baked_kernels_use_convolutions_and_hold_the_norm():
    plan = Plan(Spec(PRESETS["tiny"], 1, 64, weights="baked", norm_on_device=True))
    assert len(plan.kernels) == 6
    text = plan.kernels["ffn"].source().text
    assert text.count("= conv(") == 3
    assert "= matmul(" not in text
    assert "= reduce_sum(" in text and "= pow(" in text


def test_scores_too_large_to_pack_are_refused_with_a_way_out_that_works():
    config, whole = PRESETS["qwen3-0.6b"], ("attention-blocks",)
    with pytest.raises(Error, match='weights="separate"'):
        Plan(Spec(config, 1, 2048, "classic", "packed", avoid=whole)).check(mil.chip("m1"))
    Plan(Spec(config, 1, 2048, "classic", "separate", avoid=whole)).check(mil.chip("m1"))


def test_stories110m_makes_at_most_1_6_mb_of_element_wise_results_for_each_token():
    """With the choices that `auto` is modelled to make on an M4."""
    spec = Spec(PRESETS["stories110m"], 5, 256, dw_share=0.5, classifier_share=1.0, lanes=2, fold=10)
    plan, nbytes, flops = Plan(spec), 0.0, 0.0
    for kernel, (module, _) in zip(plan.all_kernels(), modules(plan), strict=True):
        function = module.functions["main"]
        runs = len(kernel.layers) * (spec.dw_share if kernel.name.endswith("_dw") else 1)
        tokens = plan.lm_head.tokens if kernel.name.startswith("classifier") else spec.tokens
        passes = [
            op for op in function.ops if op.kind not in ("matmul", "reshape", "slice_by_size", "concat")
        ]
        nbytes += runs / tokens * sum(function.types[op.output].nbytes for op in passes)
        flops += runs / tokens * mil.estimate(function, mil.chip("m4")).flops
    assert nbytes <= 1.6e6
    assert flops <= 556e6
