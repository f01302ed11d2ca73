"""The self-test on the framework double: what it stops, where it falls back to, and what it remembers."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from ane_train import Error, Model, Trainer, mil, selftest
from ane_train.data import Batch
from ane_train.device import open_device
from ane_train.kernels import Spec
from ane_train.model import PRESETS
from ane_train.runtime.executor import Executor
from ane_train.selftest import verifier
from ane_train.training.evaluator import Evaluator

pytestmark = pytest.mark.usefixtures("no_timing")

CONFIG = dataclasses.replace(
    PRESETS["tiny"], hidden_size=64, intermediate_size=96, num_hidden_layers=3, head_dim=16, vocab_size=128
)
TOKENS = np.random.default_rng(0).integers(0, 128, (1, 33))
SEVERAL_INPUTS = r"> i01\b"
ACTIVATIONS_SLOPE = r"(?s)= exp\(.*= sub\("


def trainer(**options):
    return Trainer(Model.random(CONFIG), **{"seq_len": 32, "accum": 1, "device": "ane"} | options)


def choices(trainer):
    options = trainer.resolved_options
    return options.plan, options.weights, options.activation


def evaluations_before_the_first_step(double, **options):
    before = double.calls["evaluate"]
    trainer(plan="fused", **options).close()
    return double.calls["evaluate"] - before


def test_each_program_is_compiled_once_and_tested_before_the_first_step(ane_double):
    with trainer(plan="classic") as training:
        assert ane_double.calls["evaluate"] == 10
        training.step(TOKENS)
        assert training.counters.compiles == ane_double.calls["compile"] == ane_double.calls["load"] == 10
    assert not ane_double.loaded


def test_a_pass_holds_for_one_chip_os_build_program_and_version(ane_double, monkeypatch):
    assert evaluations_before_the_first_step(ane_double) == 6
    assert evaluations_before_the_first_step(ane_double) == 0
    assert evaluations_before_the_first_step(ane_double, activation="sigmoid") == 1
    ane_double.machine.build = "26B5"
    assert evaluations_before_the_first_step(ane_double) == 6
    ane_double.machine.processor = "Apple M4 Max"
    assert evaluations_before_the_first_step(ane_double) == 6
    monkeypatch.setattr(verifier, "VERSION", verifier.VERSION + 1)
    assert evaluations_before_the_first_step(ane_double) == 6


def test_a_damaged_cache_only_repeats_the_test(ane_double, cache_root):
    evaluations_before_the_first_step(ane_double)
    files = sorted((cache_root / "self-test").iterdir())
    whole = files[0].read_bytes()
    damage = [whole[:40], b"", b"[]", b"\xff\xfe\0", b"[" * 60000, whole]
    for path, content in zip(files, damage, strict=True):
        path.write_bytes(content)
    assert evaluations_before_the_first_step(ane_double) == 6
    assert evaluations_before_the_first_step(ane_double) == 0


def test_a_cache_that_cannot_be_written_costs_one_notice(ane_double, cache_root, caplog):
    (cache_root / "self-test").write_text("in the way")
    with trainer(plan="fused") as training:
        training.step(TOKENS)
    assert ane_double.calls["evaluate"] == 6 + training.counters.dispatches
    assert caplog.text.count("cannot be cached") == 1


@pytest.mark.parametrize(
    ("call", "how", "matching", "expected", "flags"),
    [
        ("evaluate", "wrong numbers", ACTIVATIONS_SLOPE, ("classic", "separate", "exp"), 'plan="classic"'),
        ("evaluate", "wrong numbers", SEVERAL_INPUTS, ("fused", "packed", "exp"), 'weights="packed"'),
        ("evaluate", "error", SEVERAL_INPUTS, ("fused", "packed", "exp"), 'weights="packed"'),
        ("compile", "error", r"= exp\(", ("fused", "separate", "sigmoid"), 'activation="sigmoid"'),
    ],
)
def test_auto_moves_to_a_safer_choice_and_says_so(ane_double, caplog, call, how, matching, expected, flags):
    ane_double.fail(call, how, matching=matching)
    with trainer() as training:
        assert choices(training) == expected
        assert training.device.name == "ane"
        loss, gradients = training.loss_and_grads(TOKENS)
        assert len(ane_double.loaded) == (10 if expected[0] == "classic" else 6)
    assert f"Using {flags} instead" in caplog.text
    assert ("coarse table" in caplog.text) == (expected[2] == "sigmoid")
    with trainer(device="emulator") as reference:
        right_loss, right = reference.loss_and_grads(TOKENS)
    assert loss == pytest.approx(right_loss, rel=1e-3)
    assert max(selftest.relative_error(gradients[name], right[name]) for name in right) < 0.02


@pytest.mark.parametrize(
    ("asked", "matching", "alternative"),
    [
        ({"plan": "fused", "activation": "exp"}, ACTIVATIONS_SLOPE, {"plan": "classic"}),
        ({"weights": "separate"}, SEVERAL_INPUTS, {"weights": "packed"}),
        ({"weights": "baked"}, r"= conv\(", {"weights": "separate"}),
        ({"activation": "exp"}, r"= exp\(", {"activation": "sigmoid"}),
        ({"classifier_share": 1.0}, r"\[1, 128, 1, 64\]", {"classifier_share": 0}),
        ({"quantize": "int8", "weights": "baked", "lora_rank": 2}, "constexpr_affine", {"quantize": "none"}),
    ],
)
def test_an_explicit_choice_stops_and_names_one_that_works(ane_double, asked, matching, alternative):
    ane_double.fail("evaluate", "wrong numbers", matching=matching)
    ((name, value),) = alternative.items()
    with pytest.raises(Error, match=f'It passes with {name}="?{value}"?$'):
        trainer(**asked)
    assert not ane_double.loaded
    with trainer(**asked | alternative) as training:
        assert training.step(TOKENS) == pytest.approx(np.log(128), rel=0.05)


def test_when_nothing_passes_it_stops_with_kernel_shapes_chip_os_and_mil(ane_double, cache_root):
    ane_double.fail("evaluate", "wrong numbers")
    with pytest.raises(Error, match="No other choice passes") as stop:
        trainer()
    message = str(stop.value)
    for part in ("kernel attention", "fp16[1, 64, 1, 32]", "Apple M4", "26A100"):
        assert part in message
    assert "main" in mil.parse(Path(re.search("MIL: (.*)", message)[1]).read_text()).functions
    assert not ane_double.loaded and not list((cache_root / "self-test").iterdir())


def test_a_fault_that_passes_changes_no_choice(ane_double):
    ane_double.fail("evaluate", times=1)
    with trainer(plan="fused", weights="separate", activation="exp") as training:
        assert np.isfinite(training.step(TOKENS))


def test_baked_programs_are_tested_once_with_all_their_functions(ane_double):
    # Three layers in two groups: programs of two functions and of one, for five kernels with weights.
    with trainer(plan="fused", weights="baked", compile_budget=24) as training:
        assert ane_double.calls["evaluate"] == 5 * (2 + 1) + 1
    with trainer(plan="fused", weights="baked") as training:
        before = ane_double.calls["evaluate"]
        for _ in range(3):
            training.step(TOKENS)
        assert ane_double.calls["evaluate"] - before == training.counters.dispatches


def test_evaluation_is_tested_too(ane_double):
    ane_double.fail("evaluate", "wrong numbers", matching=r"= softmax\(")
    with pytest.raises(Error, match="self-test failed for kernel attention"):
        Evaluator(Model.random(CONFIG), seq_len=32, device="ane")


def test_no_program_gets_past_it_by_skipping_the_choice(ane_double):
    ane_double.fail("evaluate", "wrong numbers", matching=r"= exp\(")
    spec = Spec(CONFIG, 1, 32, backward=False)
    with open_device("ane") as device, pytest.raises(Error, match="self-test failed for kernel ffn"):
        Executor(Model.random(CONFIG), spec, device).logprobs(Batch(TOKENS, None))


def test_a_sampled_reference_gives_no_warning_of_its_own(ane_double, monkeypatch, caplog):
    monkeypatch.setattr("ane_train.selftest.sampling.MOST_PRODUCTS", 1)
    trainer(plan="fused").close()
    assert ane_double.calls["evaluate"] and not caplog.records
