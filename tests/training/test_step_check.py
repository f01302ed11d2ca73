"""Kernels that pass the self-test and go wrong on real steps, on the double of a Mac."""

import json
import re

import numpy as np
import pytest
from support import runs
from support.double import has_form
from support.export_models import with_trained_adapter
from support.gradients import random_tokens
from support.models import KINDS, load_reference, random_reference
from support.offloading import write_model
from support.runs import Workshop, metrics, small_model

from ane_train import Trainer
from ane_train.cli import train as train_command
from ane_train.cli.main import main
from ane_train.runs.stepping import feeds
from ane_train.training import step_check
from ane_train.training.step_check import WrongStepsError

TOKENS = random_tokens(320, 2, 32)
OPTIONS = {"seq_len": 32, "batch_size": 2, "accum": 1, "lr": 0.01, "warmup": 0}


def spoil(double, monkeypatch, is_affected, change):
    """From now on, `change` edits each output of the programs whose text and inputs are affected."""
    evaluate = double.on_evaluate

    def spoilt(question):
        done, request = evaluate(question), question["request"]
        _, function, inputs, outputs = double._procedures(question["handle"])[request["procedure"]]
        given = double._memory(request["inputs"], request["input_indices"], inputs, function.inputs)
        made = double._memory(request["outputs"], request["output_indices"], outputs, function.outputs)
        if is_affected(double._text(question), {name: each.view(np.float16) for name, each in given.items()}):
            for memory in made.values():
                change(memory.view(np.float16))
        return done

    monkeypatch.setattr(double, "on_evaluate", spoilt)


def zero(values):
    values.fill(0)


def losses_of(trainer):
    return [trainer.step(TOKENS) for _ in range(4)]


def right_losses(model):
    with Trainer(model, device="gpu", **OPTIONS) as trainer:
        return losses_of(trainer)


@pytest.mark.parametrize("chip", ["m1", "m3"])
@pytest.mark.parametrize(
    "kind", [kind if kind == "qwen3_5_text" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_a_sound_chip_passes_and_the_checks_change_no_number(ane_double, kind, chip, tmp_path, monkeypatch):
    ane_double.machine.chip, ane_double.machine.exact = chip, True
    monkeypatch.setattr(step_check, "SHARE_OF_TIME", 1e9)
    reference, losses, options = random_reference(kind), [], OPTIONS | {"plan": "fused", "chip": chip}
    for device in ("ane", "emulator"):
        model = with_trained_adapter(load_reference(reference, tmp_path / device))
        with Trainer(model, device=device, **options) as trainer:
            losses.append([trainer.step(TOKENS) for _ in range(3)])
            assert trainer.checked_step == (2 if device == "ane" else None)
    assert losses[0] == losses[1]


def test_a_row_that_is_learnt_raises_no_alarm(ane_double):
    ane_double.machine.chip, ane_double.machine.exact = "m1", True
    tokens, model = np.tile(np.arange(33) % 4, (2, 1)), small_model()
    with Trainer(model, device="gpu", **OPTIONS) as trainer:
        for _ in range(40):
            trainer.step(tokens)
        model.parameters["model.norm.weight"] *= 4
        model.revision += 1
        assert trainer.step(tokens) < 1e-3
    with Trainer(model, plan="fused", **OPTIONS) as trainer:
        trainer.step(TOKENS)
        trainer.check_steps(tokens)
        assert trainer.checked_step == 1


def test_checks_are_spaced_to_take_2_percent_of_the_time(ane_double, monkeypatch):
    """On a clock on which a step takes a second, and so does a check."""
    now, run = [1.0], step_check.StepCheck._disagreement
    monkeypatch.setattr(step_check, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        step_check.StepCheck, "_disagreement", lambda *a: (now.insert(0, now[0] + 1), run(*a))[1]
    )
    with Trainer(small_model(), plan="fused", **OPTIONS) as trainer:
        for _ in range(260):
            trainer.step(TOKENS)
            now[0] += 1
        trainer.check_steps(TOKENS)
    assert 0.015 < (len(now) - 1) / now[0] <= 0.02


@pytest.mark.parametrize(
    ("kernel", "change", "seen"),
    [
        ("ffn_backward", zero, "its gradient .*is "),
        ("ffn_backward", lambda values: values.fill(np.nan), "overflows at every scale"),
        ("ffn", zero, ""),
    ],
    ids=["zero gradients", "a backward pass that is not finite", "a feed-forward block of zeros"],
)
def test_a_fault_with_no_fallback_stops_before_any_update(ane_double, monkeypatch, kernel, change, seen):
    model = small_model()
    with Trainer(model, plan="fused", weights="separate", activation="exp", **OPTIONS) as trainer:
        before = model.trainable().buffer.copy()

        def is_affected(text, _):
            return text == trainer._executor.device_model.plan.kernels[kernel].source().text

        trainer.evaluate(TOKENS)
        spoil(ane_double, monkeypatch, is_affected, change)
        with pytest.raises(
            WrongStepsError, match=f'{seen}.*kernel {kernel} in layer 0.*No fallback.*device="gpu"'
        ):
            trainer.step(TOKENS)
        assert trainer.steps_done == 0 and np.array_equal(model.trainable().buffer, before)


def test_a_gradient_too_small_for_the_chip_is_seen(ane_double):
    ane_double.machine.chip, ane_double.machine.exact = "m1", True
    with Trainer(small_model(), plan="fused", weights="separate", activation="exp", **OPTIONS) as trainer:
        trainer.step(TOKENS)
        scales = trainer._executor.scales.loss
        scales.values[:] = [each * 2.0**-20 for each in scales.values]  # It now peaks near 1e-3.
        with pytest.raises(WrongStepsError, match=r"its gradient .*steps after step 0 may be wrong"):
            trainer.check_steps(TOKENS)


@pytest.mark.parametrize(("failing_peak", "weights"), [(5760, "baked"), (0, "separate")])
def test_a_norm_that_gives_zeros(failing_peak, weights, ane_double, monkeypatch):
    """The host scales a large residual down first. A norm that fails even so moves to the host."""

    def model():
        made = with_trained_adapter(small_model())
        made.parameters["model.embed_tokens.weight"][:, 0] = 6000
        made.parameters["model.norm.weight"][0] = 0
        return made

    def has_large_input(text, inputs):
        return "pow(" in text and any(np.abs(each).max() > failing_peak for each in inputs.values())

    expected = right_losses(model())
    monkeypatch.setattr(
        "ane_train.autotune.autotuner.Autotuner.winner", lambda self, _: self._usual.replace(weights="baked")
    )
    with Trainer(model(), **OPTIONS) as trainer:
        assert trainer.resolved_options.weights == "baked"
        trainer.evaluate(TOKENS)
        spoil(ane_double, monkeypatch, has_large_input, zero)
        assert losses_of(trainer) == pytest.approx(expected, abs=5e-3)
        assert trainer.resolved_options.weights == weights


def test_the_form_at_fault_is_replaced_and_the_step_repeated(ane_double, caplog):
    with Trainer(small_model(), plan="fused", **OPTIONS) as trainer:
        trainer.evaluate(TOKENS)
        ane_double.fail("evaluate", "wrong numbers", matching=has_form("rope-halves"))
        assert losses_of(trainer) == pytest.approx(right_losses(small_model()), abs=5e-3)
        assert trainer.resolved_options.avoid == ("rope-halves",)
    assert 'They agree with avoid="rope-halves"' in caplog.text


@pytest.mark.parametrize("has_fallback", [True, False])
def test_a_kernel_that_goes_wrong_after_100_steps_leaves_no_trace(
    ane_double, has_fallback, tmp_path, monkeypatch, capsys
):
    shop, step = Workshop(tmp_path), runs.ane_train.training.Trainer.step
    options = {"steps": 120, "save_every": 10, "keep_checkpoints": 1, "lr": 0.002, "plan": "fused"}
    right = shop.train("right", **options)

    def failing_late(trainer, *arguments, **keywords):
        if trainer.steps_done == 100 and not ane_double.faults:
            matching = has_form("rope-halves") if has_fallback else r"softmax\("
            ane_double.fail("evaluate", "wrong numbers", matching=matching)
        return step(trainer, *arguments, **keywords)

    def restart(folder, _):
        raise SystemExit(main(["train", "--resume", "--out", folder]))

    monkeypatch.setattr(runs.ane_train.training.Trainer, "step", failing_late)
    monkeypatch.setattr(train_command, "restart", restart)
    monkeypatch.setattr(step_check.StepCheck, "is_due", lambda self: next(updates) in (0, 15))
    updates, run = iter(range(1000)), tmp_path / "run"
    if has_fallback:
        with pytest.raises(SystemExit, match="0"):
            main(shop.flags("run", **options | {"device": "ane"}))
        assert json.loads((run / "run.json").read_text())["resolved"]["avoid"] == ["rope-halves"]
    else:
        assert main(shop.flags("run", **options | {"device": "ane"})) == 1
        assert runs.saved_steps(run)[-1] == 40 and "--resume --device gpu" in capsys.readouterr().err
        shop.resume("run", device="gpu")
    assert [x["loss"] for x in metrics(run)] == pytest.approx([x["loss"] for x in metrics(right)], abs=0.01)
    assert (run / "checkpoints" / "step-00000110.untrusted-1").exists()


@pytest.mark.parametrize("fits_on_gpu", [True, False])
def test_a_run_from_disk_is_sent_to_the_gpu_only_in_a_way_that_works(
    ane_double, fits_on_gpu, tmp_path, monkeypatch, capsys
):
    model, run = write_model(tmp_path / "model", monkeypatch), str(tmp_path / "run")
    np.arange(200, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    step = Trainer.step

    def failing_late(trainer, *arguments, **keywords):
        if trainer.steps_done == 2 and not ane_double.faults:
            ane_double.fail("evaluate", "wrong numbers", matching=r"softmax\(")
        return step(trainer, *arguments, **keywords)

    monkeypatch.setattr(Trainer, "step", failing_late)
    monkeypatch.setattr(step_check, "SHARE_OF_TIME", 1e9)
    if not fits_on_gpu:
        monkeypatch.setattr("ane_train.autotune.memory.gpu_bytes", lambda *_, **__: 10**15)
    flags = "--lora-rank 2 --steps 4 --seq-len 32 --accum 1 --save-every 1 --eval-batches 0 --plan fused"
    places = ["--model", str(model), "--data", str(tmp_path / "ids.bin"), "--out", run]
    assert main(["train", *places, *flags.split(), "--device", "ane", "--offload", "on"]) == 1
    error = capsys.readouterr().err
    if fits_on_gpu:
        advised = re.search(r"; (--resume .*) goes on from there", error)[1]
        assert main(["train", "--out", run, *advised.split()]) == 0
    else:
        assert "The GPU cannot take over" in error and "--device gpu" not in error


@pytest.mark.parametrize("good_evaluations", [0, 12])
def test_eval_never_prints_the_score_of_wrong_kernels(ane_double, good_evaluations, tmp_path, capsys):
    shop = Workshop(tmp_path)
    flags = ["eval", "--model", str(shop.train("run", steps=45)), "--data", str(shop.data)]
    assert main(flags) == 0  # Its kernels have now passed the self-test.
    capsys.readouterr()
    ane_double.fail("evaluate", "wrong numbers", after=good_evaluations)
    assert main(flags) == 1
    shown = capsys.readouterr()
    assert "perplexity" not in shown.out and "--device gpu" in shown.err


def test_a_rise_of_the_validation_loss_brings_a_check_at_once(ane_double, tmp_path, monkeypatch, capsys):
    validate = feeds.validate_sources

    def failing_from_step_75(trainer, *arguments):
        if trainer.steps_done == 75:
            ane_double.fail("evaluate", "wrong numbers")
        return validate(trainer, *arguments)

    monkeypatch.setattr(feeds, "validate_sources", failing_from_step_75)
    monkeypatch.setattr(step_check, "SHARE_OF_TIME", 0)
    shop = Workshop(tmp_path)
    assert main(shop.flags("run", steps=90, eval_every=15, device="ane", plan="fused")) == 1
    report = runs.report(tmp_path / "run")
    assert (report["step"], report["best_val_loss"], report["checkpoint"]) == (75, None, None)
    assert "stands for" not in capsys.readouterr().out
