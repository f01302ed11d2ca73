"""The commands on a model whose weights do not fit in memory."""

import errno
import json
import os
from pathlib import Path

import pytest
from support import runs, tuning_jobs
from support.offloading import write_model

from ane_train.autotune import memory
from ane_train.cli.main import main
from ane_train.gpu.passes import GpuPass
from ane_train.gpu.weights import GpuWeights
from ane_train.inference import offloaded
from ane_train.training import Trainer, step_check

RUN = {"steps": 8, "accum": 2, "seq_len": 64, "batch_size": 1, "lora_rank": 4}


@pytest.fixture
def kind():
    return "llama"


@pytest.fixture(autouse=True)
def base(kind, tmp_path, monkeypatch):
    """A chat model in `base`, of which memory holds all but the weights."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "base", monkeypatch, kind, vocab_size=tuning_jobs.TOKENIZER.vocab_size)
    for name, content in tuning_jobs.TOKENIZER.files.items():
        (tmp_path / "base" / name).write_bytes(content)
    tuning_jobs.write_chats(tmp_path / "chats.jsonl", 40)
    frozen_bytes = memory.Budget._frozen_bytes

    def as_if_larger(budget, spec):
        return frozen_bytes(budget, spec) + (0 if spec.offloads else 10**12)

    monkeypatch.setattr(memory.Budget, "_frozen_bytes", as_if_larger)


def test_finetune_offloads_folds_and_keeps_its_sample_short(monkeypatch, capsys):
    monkeypatch.setattr(offloaded, "SAMPLE_SECONDS", 1e-3)
    run = tuning_jobs.tune("run", **RUN, sample_tokens=None, profile=True)
    printed = capsys.readouterr().out
    assert "offload on" in printed and "fold 2" in printed
    assert 1 < tuning_jobs.stored_options(run)["sample_tokens"] < 8
    assert runs.report(run)["comparison"]["after"]
    assert runs.evaluated(run) == pytest.approx(runs.report(run)["best_val_loss"], abs=2e-3)


@pytest.mark.parametrize("fault", ["unplugged", pytest.param("cut short", marks=pytest.mark.slow)])
def test_a_failing_disk_saves_and_stops_and_the_run_resumes_as_if_unbroken(fault, monkeypatch, refusal):
    unbroken, path = tuning_jobs.tune("unbroken", **RUN), Path("base/model.safetensors")
    whole, step = path.read_bytes(), Trainer.step

    def unplugged(*_):
        raise OSError(errno.ENXIO, "Device not configured")

    def failing(trainer, *arguments, **keywords):
        if trainer.steps_done == 4 and fault == "unplugged":
            patched.setattr(os, "preadv", unplugged)
        elif trainer.steps_done == 4:
            os.truncate(path, len(whole) // 2)
        return step(trainer, *arguments, **keywords)

    with monkeypatch.context() as patched:
        patched.setattr(Trainer, "step", failing)
        message = refusal(tuning_jobs.flags("run", **RUN))
    assert "model.safetensors" in message and "saved at step 4; --resume goes on" in message
    assert ("Device not configured" if fault == "unplugged" else "was changed") in message
    path.write_bytes(whole)
    assert main(["finetune", "--resume", "--out", "run"]) == 0
    runs.assert_same_training(Path("run"), unbroken)


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.slow), "qwen3_moe"])
def test_on_a_mac_the_gpu_checks_the_start_of_a_row_and_never_holds_the_model(ane_double, monkeypatch):
    monkeypatch.setattr(step_check, "OFFLOADED_COLUMNS", 6)  # fewer than any prompt has
    holds, columns, make, forward = [], [], GpuWeights.__init__, GpuPass._run_forward

    def noting(weights, *arguments, **keywords):
        make(weights, *arguments, **keywords)
        holds.append(weights._holds)

    monkeypatch.setattr(GpuWeights, "__init__", noting)
    monkeypatch.setattr(GpuPass, "_run_forward", lambda run: columns.append(run._tokens.size) or forward(run))
    tuning_jobs.tune(
        "run", **RUN | {"steps": 2}, device="auto", plan="fused", gpu_share="auto", sample_tokens=2
    )
    assert set(holds) == {False} and set(columns) == {6}


def test_generation_says_how_slow_it_is_and_what_to_export(capsys):
    tuning_jobs.tune("run", **RUN | {"steps": 1}, eval_batches=0)
    assert main(["generate", "--model", "run", "--prompt", "cat", "--max-tokens", "2"]) == 0
    warning = " ".join(capsys.readouterr().err.split())
    assert "weights stay on disk" in warning and "a token is modelled to take" in warning
    assert "export run --to small --quantize int4" in warning


def test_inspect_gives_the_bytes_of_a_step_and_follows_the_disks_rate(capsys):
    def inspect(rate):
        flags = ["--model", "base", "--lora-rank", "4", "--seq-len", "32", "--accum", "2", "--json"]
        assert main(["inspect", *flags, "--disk-rate", str(rate)]) == 0
        return json.loads(capsys.readouterr().out)

    slow, size = inspect(1e-4), Path("base/model.safetensors").stat().st_size
    disk = slow["disk"]
    assert size < disk["bytes_per_pass"] == 2 * disk["bytes_per_step"] < 2 * size
    assert slow["modelled_step"]["seconds"] == pytest.approx(disk["bytes_per_pass"] / 1e5, rel=0.02)
    assert "read" not in inspect(100)["modelled_step"]["phases"]
