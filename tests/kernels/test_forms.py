"""Every form that a kernel emits is in the table, with the code that ran it or with a fallback."""

import functools
import re

import pytest
from support.mil_replay import replay

from ane_train import mil
from ane_train.kernels import Plan, Spec
from ane_train.kernels.forms import AVOIDABLE, FORMS, LAST_RESORT, forms_of, spellings
from ane_train.model.architectures import ARCHITECTURES, ENCODERS
from ane_train.options import Options
from ane_train.probes.diagnosis import SMALL, small_config

CONFIGS = {name: small_config(architecture) for name, architecture in ARCHITECTURES.items()}
CONFIGS |= {
    name: small_config(ENCODERS[name]) for name in ("bert", "modernbert")
}  # RoBERTa's layers are BERT's.
LAST = {"plan": "classic", "weights": "packed"}
SHARED = {"batch_size": 2, "dw_share": 1.0, "classifier_share": 1.0}
LORA = {"lora_rank": 4}
WAYS = [
    ({}, {}),
    (SHARED, {"segmented": True}),
    (SHARED, {"avoid": AVOIDABLE, "segmented": True}),
    ({"weights": "packed", **LORA}, {}),
    ({"weights": "baked", "activation": "sigmoid"}, {}),
    ({"quantize": "int8", "weights": "baked", **LORA}, {}),
    (LAST, {}),
    (SHARED, {"tile": 32}),
    ({"dw_share": 1.0, **LORA}, {"tile": 32}),
    ({}, {"block": 16}),
    (LAST, {"block": 16}),
]
"""Options, and changes to their spec. Add whatever makes an op emit something else."""


def kernels(config, options, changes):
    options = Options(**{"seq_len": 64} | options)
    cache = 0 if config.pooling else 128
    specs = Spec.of(config, options), Spec.of(config, options, backward=False, cache=cache)
    return [kernel for spec in specs for kernel in Plan(Spec(**vars(spec) | changes)).all_kernels()]


@functools.cache
def module_of(kernel):
    return mil.parse(kernel.source().text)


def names(found):
    return {form.name for kernel in found for form in forms_of(spellings(module_of(kernel)))}


def unknown(module):
    return {
        each for each in spellings(module) if not any(re.fullmatch(f.spelling, each) for f in FORMS.values())
    }


@pytest.mark.parametrize("family", CONFIGS)
def test_no_kernel_emits_a_form_that_is_not_in_the_table(family):
    found = programs(family).values()
    missing = {spelling: kernel.name for kernel in found for spelling in unknown(module_of(kernel))}
    assert missing == {}, "add a row to kernels/forms.py, with the public code that ran it or a fallback"


@functools.cache
def programs(family):
    """One kernel for each distinct text."""
    return {kernel.source().text: kernel for way in WAYS for kernel in kernels(CONFIGS[family], *way)}


def test_coremltools_accepts_every_form_and_infers_the_stated_shapes():
    seen = set()
    for family in CONFIGS:
        for kernel in programs(family).values():
            if not (found := spellings(module_of(kernel))) <= seen:
                assert replay(kernel.source(), module_of(kernel))
                seen |= found
    assert {form.name for form in forms_of(seen)} == set(FORMS) - {"several-functions"}


@pytest.mark.slow
def test_coremltools_accepts_every_op_of_every_kernel():
    distinct = {text: kernel for family in CONFIGS for text, kernel in programs(family).items()}
    for kernel in distinct.values():
        assert replay(kernel.source(), module_of(kernel))
    print(f"\n{len(distinct)} programs")


def test_every_row_is_emitted_and_has_a_source_or_a_fallback():
    emitted = names(kernel for family in CONFIGS for kernel in programs(family).values())
    assert set(FORMS) - emitted == {"several-functions"}
    assert all(form.source or form.fallback for form in FORMS.values())


@pytest.mark.parametrize(
    "form", [form for form in FORMS.values() if form.fallback], ids=lambda form: form.name
)
def test_a_fallback_does_without_its_form(form):
    options, changes = (dict([form.choice]), {}) if form.choice else ({}, {"avoid": (form.name,)})
    for family in ("qwen2", "qwen3"):
        for weights in ("separate", "packed"):
            assert form.name not in names(kernels(CONFIGS[family], {"weights": weights} | options, changes))


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"batch_size": 2, "pack": True, **LORA}], ids=str)
def test_the_last_resort_has_only_forms_that_others_have_run(family, options):
    found = names(kernels(CONFIGS[family], LAST | options, {}))
    assert not found & {*LAST_RESORT, "several-ports", "transposed-input"}
    assert all(FORMS[name].source for name in found)


def test_the_last_resort_stages_each_weight_as_its_matmul_reads_it():
    plan = Plan(Spec.of(SMALL, Options(**LAST)))
    for name, transposed in (("attention", True), ("wo", True), ("ffn_w13_backward", False)):
        weights = [slot for key, slot in plan.kernels[name].inputs.slots.items() if key.endswith("weight")]
        assert {(slot.transposed, slot.row) for slot in weights} == {(transposed, 0)}
    assert {each for each in spellings(module_of(plan.kernels["ffn"])) if "matmul" in each} == {"matmul FF"}


@pytest.mark.parametrize(
    ("make", "spelling"),
    [
        (lambda g, x: g.real_div(x, g.reduce_max(x, 2)), "real_div runtime along h"),
        (lambda g, x: g.matmul(g.constant([[[[1.0] * 32] * 32] * 2]), x), "matmul FF of a constant"),
        (lambda g, x: g.matmul(g.transpose(x, (0, 1, 3, 2)), x, True), "matmul TF of a transpose"),
        (lambda g, x: g.slice_by_size(x, (0, 0, 0, 0), (1, 2, 32, 1)), "slice of one column"),
        (lambda g, x: g.mul(x, g.reduce_sum(g.reduce_sum(x, 1), 3)), "mul runtime along cw"),
    ],
)
def test_the_forms_that_were_given_up_would_be_noticed(make, spelling):
    graph = mil.Graph()
    graph.output("y", make(graph, graph.input("x", (1, 2, 32, 32))))
    assert unknown(mil.parse(mil.build(graph).text)) == {spelling}


def test_long_rows_can_do_without_blocks():
    for avoid, has_blocks in (((), True), (("attention-blocks",), False)):
        assert ("attention-blocks" in names(kernels(SMALL, {}, {"block": 16, "avoid": avoid}))) is has_blocks
