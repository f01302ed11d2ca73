"""A Mac whose compiler refuses some forms, played by the framework double."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.double import has_form

from ane_train import Error, Model, Trainer
from ane_train.cli.main import main
from ane_train.device import TransientError
from ane_train.kernels.forms import AVOIDABLE, FORMS
from ane_train.model import PRESETS
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from ane_train.selftest import form_search

CONFIG = dataclasses.replace(
    PRESETS["tiny"], model_type="qwen3", qk_norm=True, hidden_size=64, intermediate_size=96,
    num_hidden_layers=1, num_key_value_heads=2, head_dim=16, vocab_size=128,
)  # fmt: skip
TOKENS = np.random.default_rng(0).integers(0, 128, (1, 65))
WITH_FALLBACK = [name for name, form in FORMS.items() if form.fallback]
EMITTED_WITH = {
    "dense-packing": {"weights": "packed"},
    "row-masks": {"pack": True, "batch_size": 2, "lanes": 1},
    "tiles": {"tile": 32},
}
ONLY_BAKED = ["baked-weights", "several-functions"]
"""`auto` meets these only in a candidate that it times."""


def train(config=CONFIG, steps=6, **options):
    """The losses, which fall quickly on one batch, and the choices that were made."""
    with Trainer(Model.random(config), seq_len=64, accum=1, warmup=0, lr=3e-3, **options) as trainer:
        tokens = TOKENS.repeat(trainer.options.batch_size, axis=0)
        return [trainer.step(tokens) for _ in range(steps)], trainer.resolved_options


@pytest.fixture(scope="module")
def right_losses():
    losses, _ = train(device="emulator")
    assert losses[-1] < 0.9 * losses[0]
    return pytest.approx(losses, rel=0.01)


def named(text):
    return set(re.findall(r"traced to the form ([\w-]+) ", text))


@pytest.mark.parametrize("name", [name for name in WITH_FALLBACK if name not in ONLY_BAKED])
def test_a_refused_form_is_named_and_swapped_alone(
    ane_double, no_timing, caplog, right_losses, name, monkeypatch
):
    if name == "attention-blocks":
        monkeypatch.setattr("ane_train.kernels.spec.BLOCK", 16)
    ane_double.fail("compile", "refused", matching=has_form(name))
    losses, chosen = train(**EMITTED_WITH.get(name, {}))
    assert losses == right_losses
    assert name in named(caplog.text)
    assert {FORMS[each].choice or each for each in named(caplog.text)} == {FORMS[name].choice or name}
    assert chosen.avoid == ((name,) if name in AVOIDABLE else ())
    assert (chosen.device, chosen.plan, chosen.activation) == (
        "ane",
        "fused",
        "sigmoid" if name == "exp" else "exp",
    )
    assert (chosen.weights == "packed") == (name in ("dense-packing", "several-ports", "transposed-input"))
    assert len(ane_double.sleeps) <= 6


@pytest.mark.parametrize("name", ONLY_BAKED)
def test_a_candidate_with_a_refused_form_is_passed_over(ane_double, monkeypatch, caplog, name):
    deep = dataclasses.replace(CONFIG, num_hidden_layers=8)
    monkeypatch.setattr("ane_train.runtime.programs.MOST_PROGRAMS", 12)
    monkeypatch.setattr(
        "ane_train.autotune.autotuner.time_pass", lambda _, o: 1.0 if o.weights == "baked" else 2.0
    )
    monkeypatch.setattr(
        "ane_train.autotune.autotuner.Autotuner.candidates",
        lambda self: [self._usual.replace(weights="baked")],
    )
    ane_double.fail("compile", "refused", matching=has_form(name))
    losses, chosen = train(deep, 2, lora_rank=2)
    assert losses == pytest.approx(train(deep, 2, lora_rank=2, device="emulator")[0], rel=0.01)
    assert chosen.weights == "separate"
    assert re.search(f'So auto does not take .*weights="baked".*{name}', caplog.text)


def test_all_of_them_at_once(ane_double, monkeypatch, caplog, right_losses):
    monkeypatch.setattr("ane_train.kernels.spec.BLOCK", 16)
    ane_double.fail("compile", "refused", matching=has_form(*WITH_FALLBACK))
    losses, chosen = train(**EMITTED_WITH["row-masks"], **EMITTED_WITH["tiles"])
    assert losses == right_losses
    assert (chosen.weights, chosen.activation, set(chosen.avoid)) == ("packed", "sigmoid", set(AVOIDABLE))
    assert named(caplog.text) >= {*AVOIDABLE, "exp"}
    assert ane_double.calls["compile"] <= ANE_COMPILE_BUDGET


def test_wrong_numbers_are_traced_too_and_need_no_rest(ane_double, no_timing, caplog, right_losses):
    ane_double.fail("evaluate", "wrong numbers", matching=has_form("norm-by-maximum"))
    losses, chosen = train()
    assert (losses, chosen.avoid, ane_double.sleeps) == (right_losses, ("norm-by-maximum",), [])
    assert "kernel attention, node q_norm: wrong numbers" in caplog.text


def test_a_known_failure_serves_other_shapes_on_this_os_build_only(ane_double, no_timing, caplog):
    ane_double.fail("compile", "refused", matching=has_form("rope-halves"))
    train(steps=1)
    rests = len(ane_double.sleeps)
    caplog.clear()
    assert train(dataclasses.replace(CONFIG, head_dim=32), 1, plan="fused")[1].avoid == ("rope-halves",)
    assert len(ane_double.sleeps) == rests and named(caplog.text) == {"rope-halves"}
    ane_double.faults.clear()
    ane_double.machine.build = "26B5"
    assert train(steps=1)[1].avoid == ()


def test_a_program_that_has_passed_keeps_its_forms(ane_double, no_timing):
    train(steps=1)
    ane_double.fail("compile", "refused", matching=has_form("rope-halves"))
    assert train(dataclasses.replace(CONFIG, head_dim=32), 1)[1].avoid == ("rope-halves",)
    ane_double.faults.clear()
    assert train(steps=1, plan="fused")[1].avoid == ()


def test_with_no_compiles_left_it_takes_every_fallback(ane_double, no_timing, monkeypatch, right_losses):
    monkeypatch.setattr(form_search, "MOST_REFUSALS", 0)
    ane_double.fail("compile", "refused", matching=has_form("rope-halves"))
    losses, chosen = train()
    assert losses == right_losses
    assert (chosen.plan, chosen.weights, chosen.activation) == ("classic", "packed", "exp")


def test_a_passing_failure_during_the_search_blames_nothing(ane_double, no_timing, cache_root):
    ane_double.fail("compile", "refused", matching="= softmax")
    ane_double.fail("compile", "lost connection", matching=has_form("rope-halves"))
    with pytest.raises(TransientError):
        train()
    assert not list(cache_root.glob("failed-forms/*")) and not ane_double.loaded


def test_a_run_stores_its_forms_and_resumes_with_them(ane_double, no_timing, tmp_path, cache_root):
    ane_double.fail("compile", "refused", matching=has_form("weight-left"))
    (tmp_path / "ids.bin").write_bytes(np.random.default_rng(0).integers(0, 128, 4000, np.uint16).tobytes())
    Model.random(CONFIG).save(tmp_path / "model")
    flags = f"--model {tmp_path}/model --data {tmp_path}/ids.bin --seq-len 32 --eval-batches 0 --steps 1"
    assert main(["train", *flags.split(), "--out", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "run.json").read_text())["resolved"]["avoid"] == ["weight-left"]
    for folder in ("self-test", "failed-forms", "tuning"):
        shutil.rmtree(cache_root / folder)
    ane_double.faults.clear()
    texts = []
    ane_double.hooks["evaluate"] = lambda call: texts.append(ane_double.loaded[call["handle"]].source.text)
    assert main(["train", "--resume", "--steps", "2", "--out", str(tmp_path / "run")]) == 0
    assert texts and not any(map(has_form("weight-left"), texts))


def test_the_manual_names_every_form_that_has_a_fallback():
    manual = (Path(__file__).parents[2] / "docs/internals/self-test.md").read_text()
    assert [name for name in WITH_FALLBACK if f"`{name}`" not in manual] == []


def test_a_misspelt_form_is_refused_with_the_names():
    with pytest.raises(Error, match=r"avoid must be one or more of weight-left.*did you mean rope-halves"):
        train(device="emulator", avoid="rope-halfs")
