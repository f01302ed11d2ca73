"""The model that is handed back is the one that was meant."""

import io
import json
import shlex
import threading

import numpy as np
import pytest
from PIL import Image, ImageColor
from safetensors.numpy import load_file
from support import runs
from support.text_data import write_jsonl
from support.tuning_jobs import chats, flags, save_base, stored_options, tune

import ane_train
from ane_train.cli.main import main
from ane_train.runs.showing import picture
from ane_train.training import Trainer

SHORT = {"steps": 8, "eval_every": 2, "lr": 0.02}
OVERFITS = {0: 5.0, 2: 4.0, 4: 3.0, 6: 3.5, 8: 4.0, 10: 4.5, 12: 5.5}


def assert_weights_of(model, checkpoint):
    np.testing.assert_equal(model.adapter.parameters, load_file(checkpoint / "weights.safetensors"))


def test_a_run_that_overfits_stands_for_its_best_in_every_command(desk, capsys):
    # Its replies are random.
    run = tune(
        "run", lr=0.01, epochs=8, lora_rank=0, save_every=0, keep_checkpoints=1, no_share_prefixes=True
    )
    report, shown = runs.report(run), capsys.readouterr().out
    assert report["status"] == "finished" and report["val_loss"] > report["best_val_loss"] + 0.2
    assert f"run stands for the best weights, those after step {report['best_step']}" in shown
    assert main(["export", "run", "--to", "exported"]) == 0
    losses = [each["loss"] for each in runs.evaluation("--model", "run", "run/best", "exported", "run/last")]
    assert losses == pytest.approx([*[report["best_val_loss"]] * 3, report["val_loss"]], abs=2e-3)
    assert runs.report(tune("next", model="run", steps=1))["initial_val_loss"] == pytest.approx(
        losses[0], abs=2e-3
    )

    drawn = np.array(Image.open(io.BytesIO((run / "curves.png").read_bytes())))[40:380]
    assert (drawn == ImageColor.getrgb(picture.RED)).all(axis=-1).any()


@pytest.mark.parametrize("out", [None, "run"])
def test_finetune_gives_the_best_weights_with_its_history_and_report(desk, monkeypatch, out):
    runs.script_validations(monkeypatch, OVERFITS.get)
    saved = tune("saved", save_every=2, **SHORT)
    model = ane_train.finetune("base", "chats.jsonl", out=out, quiet=True, sample_tokens=2, **SHORT)
    assert_weights_of(model, runs.checkpoint(saved, 4))
    assert (model.report["model_step"], model.report["model_val_loss"]) == (4, 3.0)
    assert [record["loss"] for record in model.history] == [each["loss"] for each in runs.metrics(saved)]
    assert model.history.report is model.report


@pytest.mark.parametrize(
    ("rises", "step"), [([0.5, -0.4, 0.3, -0.3], 8), ([0.03, 0.02, 0.02, 0.03], 4), ([5, -0.5, -1, -1.5], 4)]
)
def test_the_last_is_taken_only_where_it_ties_with_the_best_within_the_noise(desk, monkeypatch, rises, step):
    best = np.array([1.0, 2.0, 3.0, 6.0])
    runs.script_validations(monkeypatch, lambda at: {4: best, 8: best + rises}.get(at, best + 1))
    run = tune("run", **SHORT)
    assert_weights_of(ane_train.load(run), runs.checkpoint(run, step))
    assert_weights_of(ane_train.load(run / "best"), runs.checkpoint(run, 4))
    assert ane_train.finetune("base", "chats.jsonl", quiet=True, **SHORT).report["model_step"] == step


def test_resume_goes_on_from_the_last_and_train_stands_for_its_last(desk, monkeypatch):
    runs.script_validations(monkeypatch, OVERFITS.get)
    options = SHORT | {"steps": 12}
    ane_train.finetune("base", "chats.jsonl", out="cut", quiet=True, callbacks=[runs.At(8)], **options)
    assert main(["finetune", "--resume", "--out", "cut"]) == 0
    runs.assert_same_training(desk / "cut", tune("whole", **options))
    assert_weights_of(ane_train.load("cut"), runs.checkpoint(desk / "cut", 4))
    trained = tune("trained", "train", lora_rank=2, accum=1, **SHORT)
    assert_weights_of(ane_train.load(trained), runs.checkpoint(trained, 8))


@pytest.mark.parametrize("command", ["finetune", "train"])
def test_patience_ends_a_run_at_its_best(desk, monkeypatch, command):
    runs.script_validations(monkeypatch, OVERFITS.get)
    run = tune("run", command, patience=2, lora_rank=2, accum=1, **SHORT | {"steps": 99})
    assert [runs.report(run)[key] for key in ("status", "step", "model_step")] == ["patience", 8, 4]
    assert_weights_of(ane_train.load(run), runs.checkpoint(run, 4))
    assert main(["train", "--resume", "--out", "run"]) == 0
    assert runs.report(run)["step"] == 12


def test_it_says_so_when_no_checkpoint_beats_the_base(desk, monkeypatch, capsys):
    assert runs.report(tune("good", **SHORT))["beats_base"] and "beats" not in capsys.readouterr().out
    runs.script_validations(monkeypatch, lambda step: 3 + step / 10)
    assert runs.report(tune("run", **SHORT))["beats_base"] is False
    assert "no checkpoint beats the model that the run began with" in capsys.readouterr().out


def test_a_fine_tune_that_diverges_fails(desk, refusal):
    tune("tuned", lora_rank=0, lr=0.01, epochs=2)
    assert "training diverged" in refusal(flags("run", model="tuned", lr=0.3, steps=8))
    assert runs.report(desk / "run")["status"] == "failed"


@pytest.mark.parametrize("command", ["finetune", "train"])
def test_long_examples_are_trained_whole_or_refused(desk, command, capsys, refusal):
    long = [{"prompt": f"{n}", "completion": "cat dog " * 1300} for n in range(2)]
    write_jsonl(desk / "long.jsonl", [*chats(4), *long])
    save_base(desk / "roomy", max_position_embeddings=8192)
    run = tune("run", command, model="roomy", data="long.jsonl", steps=1, eval_batches=0)
    assert stored_options(run)["seq_len"] > 2600 and "truncated" not in capsys.readouterr().out

    save_base(desk / "short", max_position_embeddings=128)
    job = {"model": "short", "data": "long.jsonl", "steps": 1}
    message = refusal(flags("refused", command, **job))
    assert "2 examples would be cut to the 128" in message and "--allow truncation" in message
    tune("asked", command, seq_len=64, **job)
    assert "2 truncated" in capsys.readouterr().out


def test_fit_cuts_no_example_to_a_row_length_that_nobody_chose(desk):
    records = [*chats(9), {"prompt": "a", "completion": "cat dog " * 200}]
    with pytest.raises(ane_train.Error, match=r"1 example would be cut .* make it with seq_len=\d+"):
        ane_train.Trainer(ane_train.load("base"), steps=1).fit(records)
    assert len(ane_train.Trainer(ane_train.load("base"), steps=1, seq_len=256).fit(records)) == 1


@pytest.mark.parametrize(("epochs", "steps"), [(None, 108), (1, 36)])
def test_the_length_and_the_warm_up_of_train_follow_the_data(desk, epochs, steps):
    run = tune("run", "train", epochs=epochs)
    options, updates = stored_options(run), [each for each in runs.metrics(run) if "grad_norm" in each]
    assert (options["steps"], options["seq_len"] < 256) == (steps, True)
    assert max(record["lr"] for record in updates) == pytest.approx(options["lr"])


def test_finetune_trains_every_weight_of_a_preset(desk):
    assert stored_options(tune("run", model="tiny", steps=1))["lora_rank"] == 0


def test_a_trainer_with_rank_0_merges_an_adapter_as_the_command_does(desk):
    run = tune("run", **SHORT)
    model, options = ane_train.load(run), {"steps": 2, "accum": 1, "seq_len": 96, "lr": 0.001}
    history = ane_train.Trainer(model, lora_rank=0, **options).fit("chats.jsonl")
    command = runs.metrics(tune("merged", "train", model="run", lora_rank=0, **options))
    assert model.adapter is None and [each["loss"] for each in history] == [each["loss"] for each in command]
    assert ane_train.Trainer(ane_train.load(run)).model.adapter


def test_a_state_that_is_taken_beside_a_stepping_thread_is_never_torn():
    tokens = np.random.default_rng(0).integers(0, 320, (1, 33))
    alone, expected = runs.make_trainer(steps=99), {}
    for _ in range(31):
        expected[alone.steps_done] = alone.state()
        alone.step(tokens)
    trainer, taken = runs.make_trainer(steps=99), []
    stepping = threading.Thread(target=lambda: [trainer.step(tokens) for _ in range(30)])
    stepping.start()
    while stepping.is_alive():
        state = trainer.state()
        taken += [state] if len(taken) < 300 else []
    for state in taken:
        np.testing.assert_equal(vars(state), vars(expected[state.values["steps_done"]]))


def test_the_closing_sample_fits_the_model_and_can_be_turned_off(desk, monkeypatch):
    save_base(desk / "short", max_position_embeddings=64)
    write_jsonl(
        desk / "long.jsonl",
        [*chats(20), *({"prompt": f"{n} cat" * 99, "completion": "a"} for n in range(60))],
    )
    lengths, sample = [], Trainer.sample
    monkeypatch.setattr(
        Trainer, "sample", lambda *call: lengths.append(len(call[1]) + call[2]) or sample(*call)
    )
    job = {"model": "short", "data": "long.jsonl", "steps": 1, "seq_len": 64, "allow": "truncation"}
    assert "comparison" not in runs.report(tune("off", **job)) and not lengths
    assert "comparison" in runs.report(tune("on", sample_tokens=500, **job)) and max(lengths) <= 64


def test_an_absurd_number_of_epochs_is_refused(desk, refusal):
    assert "--epochs 1e+308 comes to more than" in refusal(flags("run", epochs="1e308"))


def test_printed_commands_work_for_a_folder_that_looks_like_a_flag(desk, capsys):
    tune("./-r4", steps=1, sample_tokens=2)
    for line, command in zip(capsys.readouterr().out.splitlines()[-2:], ("generate", "export"), strict=True):
        words = shlex.split(line.partition(": ")[2])
        assert main(words[words.index(command) :]) == 0
    assert json.loads((desk / "-r4-export" / "config.json").read_text())


def test_a_fine_tune_that_fails_leaves_the_callers_model_as_it_was(desk):
    model = ane_train.finetune("base", "chats.jsonl", quiet=True, **SHORT)
    before = {name: each.copy() for name, each in model.adapter.parameters.items()}
    with pytest.raises(ane_train.Error):
        ane_train.finetune(model, "chats.jsonl", quiet=True, lr=30, steps=12)
    np.testing.assert_equal(model.adapter.parameters, before)
