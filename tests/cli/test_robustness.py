"""Signals, threads, closed streams and wrong arguments give the right result or one line."""

import dataclasses
import functools
import logging
import os
import re
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import runs
from support.runs import make_trainer, signal_at_call

import ane_train
from ane_train import Callback, Error
from ane_train.autotune import autotuner
from ane_train.cli.main import main
from ane_train.formats.io import tensor_file
from ane_train.inference.decoder import Decoder
from ane_train.model import quantized
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.programs import Programs
from ane_train.support import long_phases
from ane_train.support.long_phases import stopping_when
from ane_train.training import Evaluator

TOKENS = np.random.default_rng(0).integers(0, 320, (8, 1, 33))
INTERRUPT = runs.At(4, lambda: signal.raise_signal(signal.SIGINT))


def test_threads_that_share_a_trainer_get_their_own_losses():
    with make_trainer() as trainer, ThreadPoolExecutor(2) as pool:
        alone = [trainer.evaluate(tokens) for tokens in TOKENS]
        assert list(pool.map(trainer.evaluate, [*TOKENS] * 5)) == alone * 5


@pytest.mark.parametrize(("batch", "step"), [(2, 0), (7, 4), (12, 8)], ids=["first", "later", "last"])
def test_a_signal_stops_a_validation_and_resume_makes_up_for_it(shop, monkeypatch, batch, step):
    options = {"steps": 8, "eval_every": 4, "eval_batches": 5}
    with monkeypatch.context() as patch:
        calls = signal_at_call(patch, Evaluator, "score", batch, signal.SIGTERM)
        assert main(shop.flags("run", **options)) == 128 + signal.SIGTERM
    run = shop.root / "run"
    assert next(calls) == batch + 1
    assert (runs.report(run)["status"], runs.report(run)["step"]) == ("terminated", step)
    assert runs.lines_written(run) == step and runs.report(run)["val_step"] != step
    runs.assert_same_training(shop.resume("run"), shop.train("unbroken", **options))


@pytest.mark.parametrize("steps_before", [0, 4])
def test_a_signal_stops_compiling_between_programs(shop, monkeypatch, steps_before):
    if steps_before:
        shop.train("run", steps=steps_before, warmup=8)
    with monkeypatch.context() as patch:
        calls = signal_at_call(patch, Programs, "_load", 2, signal.SIGINT)
        assert main(shop.flags("run", steps=8, warmup=8, resume=True)) == 128 + signal.SIGINT
    assert next(calls) == 3 and runs.report(shop.root / "run")["step"] == steps_before
    assert [record["step"] for record in runs.metrics(shop.resume("run"))] == list(range(1, 9))


@pytest.mark.parametrize(
    ("owner", "method", "call", "step"),
    [(quantized, "quantize", 2, 0), (Decoder, "run", 2, 0), (Decoder, "run", 7, 2)],
    ids=["quantising", "the first sample", "a later sample"],
)
def test_a_signal_stops_quantising_and_samples(shop, monkeypatch, owner, method, call, step):
    ane_train.Model.random(dataclasses.replace(runs.CONFIG, hidden_size=64)).save("wide")
    options = {"model": "wide", "lora_rank": 2, "quantize": "int4", "steps": 4, "eval_every": 2}
    with monkeypatch.context() as patch:
        calls = signal_at_call(patch, owner, method, call, signal.SIGINT)
        assert main(shop.flags("run", sample_prompt="A", sample_tokens=5, **options)) == 128 + signal.SIGINT
    assert next(calls) == call + 1 and runs.lines_written(shop.root / "run") == step
    runs.assert_same_training(shop.resume("run"), shop.train("unbroken", **options))


def test_sigterm_during_the_closing_answer_still_ends_the_program(shop, monkeypatch):
    model = runs.small_model()
    ending = runs.At(2, lambda: signal_at_call(monkeypatch, Decoder, "run", 1, signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        ane_train.finetune(
            model, shop.data, steps=2, out="run", sample_tokens=3, callbacks=[ending], quiet=True
        )
    assert runs.saved_steps(shop.root / "run")[-1] == 2


def test_the_self_test_and_the_timing_show_progress_and_can_be_stopped(ane_double, monkeypatch, caplog):
    monkeypatch.setattr(long_phases, "SECONDS_BETWEEN_NEWS", 0)
    monkeypatch.setattr(autotuner, "time_pass", lambda *_: 1.0)
    with stopping_when(lambda: ane_double.calls["compile"] > 0), pytest.raises(long_phases.Stopped):
        make_trainer(device="ane")
    assert ane_double.calls["compile"] == 1 and not ane_double.loaded
    with caplog.at_level(logging.INFO, "ane_train"):
        make_trainer(device="ane").close()
    assert "Compiling and testing: 100% done" in caplog.text and "Timing: 100% done" in caplog.text


def test_a_terminated_export_leaves_nothing(shop, monkeypatch):
    before = set(shop.root.iterdir())
    signal_at_call(monkeypatch, tensor_file, "bytes_of", 3, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["export", str(shop.model), "--to", "out"])
    assert set(shop.root.iterdir()) == before


def test_long_phases_say_how_far_they_are(shop, monkeypatch, capsys):
    shop.train("quick", steps=1)
    assert "% done" not in capsys.readouterr().err
    monkeypatch.setattr(long_phases, "SECONDS_BETWEEN_NEWS", 0)
    shop.train("run", steps=1, scratch=None, lora_rank=2, quantize="int8", sample_prompt="A", sample_tokens=2)
    runs.evaluated("run")
    assert main(["export", "run", "--to", "out"]) == 0
    shown = capsys.readouterr().err
    assert "Validating: 50% done" in shown and "Evaluating: 2 batches so far" in shown
    assert "Writing a sample: 2 tokens so far" in shown
    for doing in (
        "small model",
        "Quantising",
        "Compiling",
        "Fingerprinting the weights",
        "weights.safetensors",
        "model.safetensors",
    ):
        assert f"{doing}: 100% done" in shown


def test_a_validation_fits_the_scales_once_and_leaves_them_as_they_were(shop, monkeypatch):
    model = runs.small_model()
    model.parameters["model.layers.0.mlp.down_proj.weight"] *= 2.0**-12
    passes = signal_at_call(monkeypatch, ForwardPass, "task", 0, None)

    class Stop(Callback):
        should_stop = True

    with make_trainer(model) as trainer:
        trainer.evaluate(TOKENS[0])
        fitting, before = next(passes) - 2, trainer.state().values
        assert fitting > 0
        start = next(passes)
        trainer.fit(shop.data, eval_batches=5, callbacks=[Stop()])
        assert next(passes) - start - 1 == 5 + fitting
        assert trainer.state().values == before


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("runpy.run_module('ane_train', run_name='__main__')", 130),
        ("from ane_train import load", -signal.SIGINT),
    ],
    ids=["command", "program"],
)
def test_ctrl_c_during_the_imports_gives_one_line(start, code):
    program = (
        "import runpy, signal, sys\n"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'ane_train._native'"
        " and signal.raise_signal(signal.SIGINT))\n"
    )
    assert runs.python(program + start, "train") == (code, "interrupted\n")


def test_a_closed_standard_output_gives_one_line():
    process = runs.spawn(
        ["inspect", "--model", "tiny"], stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1)
    )
    message = process.communicate()[1]
    assert process.returncode == 1
    assert message.startswith("error: standard output is closed") and message.count("\n") == 1


def test_a_closed_standard_error_changes_no_result(shop, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["eval"]) == 1
    sys.stderr.close()
    assert not capsys.readouterr().out


@pytest.mark.parametrize("callbacks", [[print], [Callback], Callback(), print])
def test_what_is_no_callback_is_refused_before_anything_is_written(shop, callbacks):
    with make_trainer() as trainer, pytest.raises(Error, match="callback"):
        trainer.fit(shop.data, out="run", callbacks=callbacks)
    with pytest.raises(Error, match="callback"):
        ane_train.finetune(shop.model, shop.data, out="run", callbacks=callbacks)
    assert not (shop.root / "run").exists()


def test_a_pytorch_weight_is_used_or_named(tmp_path):
    import torch

    model, name = runs.small_model(), "model.layers.0.mlp.up_proj.weight"
    with make_trainer(model) as trainer:
        expected = trainer.evaluate(TOKENS[0])
        tensor = torch.tensor(model.parameters[name])
        model.parameters[name] = torch.nn.Parameter(tensor)
        for use in (
            lambda: trainer.step(TOKENS[0]),
            lambda: make_trainer(model, lora_rank=2),
            lambda: ane_train.Generator(model, device="emulator"),
            lambda: ane_train.Model(model.config, model.parameters),
            lambda: model.save(tmp_path),
        ):
            with pytest.raises(Error, match=f"{name} is a Parameter.*detach"):
                use()
        model.parameters[name] = tensor
        assert trainer.evaluate(TOKENS[0]) == expected


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_fit_goes_on_in_its_folder_after_ctrl_c(shop, options):
    with make_trainer(**options) as trainer:
        first = trainer.fit(shop.data, out="run", eval_every=4, callbacks=[INTERRUPT])
        second = trainer.fit(shop.data, out="run", eval_every=4)
        assert [record["step"] for record in first + second] == list(range(1, 11))
        with pytest.raises(Error, match="already holds a run"):
            trainer.fit(shop.data, out="run")
    with make_trainer(**options) as trainer:
        trainer.fit(shop.data, out="unbroken", eval_every=4)
    runs.assert_same_training(shop.root / "run", shop.root / "unbroken")


def test_fit_never_goes_on_unasked_in_another_run_or_over_other_steps(shop):
    with make_trainer() as trainer, make_trainer() as other:
        for each, out in ((trainer, "run"), (other, "other")):
            each.fit(shop.data, out=out, callbacks=[INTERRUPT])
        other.step(TOKENS[0])
        for each in (trainer, other):
            with pytest.raises(Error, match="already holds a run"):
                each.fit(shop.data, out="other")


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "eval_batches": 0}], ids=["full", "lora"])
def test_weights_that_the_last_update_wrecks_are_reported_and_not_saved(shop, refusal, options):
    assert "training diverged at step 2" in refusal(
        shop.flags("run", lr=1e30, steps=2, warmup=100, **options)
    )
    assert runs.report(shop.root / "run")["status"] == "failed" and not runs.saved_steps(shop.root / "run")


def test_more_lora_layers_than_the_model_has_get_one_notice(shop, caplog):
    shape = {"model": shop.model, "seq_len": 32, "lora_rank": 2}
    for count, use in enumerate(
        [
            lambda layers: shop.train(f"run {layers}", steps=1, lora_rank=2, lora_layers=layers),
            lambda layers: make_trainer(lora_rank=2, lora_layers=layers).close(),
            lambda layers: main(["inspect", *runs.as_flags(shape | {"lora_layers": layers})]),
        ],
        1,
    ):
        for layers in (1, 2):
            use(layers)
        assert (
            len(re.findall("lora.layers.2 is", caplog.text))
            == caplog.text.count("2 is more than the model's 1")
            == count
        )


def test_scratch_is_refused_for_a_model_that_is_loaded_already(shop):
    model = ane_train.load(shop.model)
    for use in (make_trainer, functools.partial(ane_train.finetune, data=shop.data, quiet=True)):
        with pytest.raises(Error, match="scratch is set when the model is loaded"):
            use(model, scratch=True)


def test_an_alpha_that_fp16_cannot_hold_is_named(shop, refusal):
    assert "--lora-alpha 1e+06 is too large" in refusal(shop.flags("run", lora_rank=2, lora_alpha=1e6))
    with pytest.raises(Error, match="lora_alpha"):
        make_trainer(lora_rank=2, lora_alpha=1e6)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--num-layers", "--lora-layers"),
        ("--packing", "--pack"),
        ("--valid", "--eval-data"),
        ("--lr_scheduler_type", "--schedule"),
        ("--grad-checkpoint", "--recompute"),
        ("--learning-rate", "--lr"),
        ("--gradient_accumulation_steps", "--accum"),
        ("--adapter-path", "--adapter or --out"),
    ],
)
def test_other_trainers_flags_lead_to_ours(refusal, theirs, ours):
    assert f"did you mean {ours}?" in refusal(["train", theirs, "1"])


@pytest.mark.parametrize("theirs", ["--train", "--test", "--lora-dropout", "--bf16", "--logging-steps"])
def test_a_flag_that_we_lack_gets_no_suggestion(refusal, theirs):
    assert refusal(["train", theirs, "1"]).strip().endswith(f"there is no option {theirs}")


def test_other_trainers_keywords_lead_to_ours():
    with pytest.raises(Error, match=r"did you mean seq_len\?"):
        make_trainer(max_length=8)


def test_a_file_name_reaches_neither_the_log_nor_an_error_raw(shop, caplog):
    data = shop.data.rename(shop.root / "a\x1b]0;title\x07.txt")
    with make_trainer(steps=1) as trainer, caplog.at_level(logging.INFO, "ane_train"):
        trainer.fit(data)
        data.write_text("")
        with pytest.raises(Error) as raised:
            trainer.fit(data)
    for text in ("".join(caplog.messages), str(raised.value)):
        assert "\\x1b]0;title" in text and "\x1b" not in text


def test_a_long_phase_says_how_much_time_is_left(monkeypatch, caplog):
    now = [100.0]
    monkeypatch.setattr(long_phases, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    phase = long_phases.Phase("Compiling", 8)
    now[0] += 30
    with caplog.at_level(logging.INFO, "ane_train"):
        phase.advance(2)
    assert "Compiling: 25% done, about 1m30s left" in caplog.text
