import dataclasses
import json

import numpy as np
import pytest
from support.runs import CONFIG
from support.text_data import make_tokenizer

import ane_train
from ane_train.cli.main import main
from ane_train.device.ane.system import Mac
from ane_train.mil.blob import BLOB_PATH
from ane_train.model import Model


def inspect(capsys, *flags):
    assert main(["inspect", "--json", "--chip", "m4", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_shows_the_programs_that_a_trainer_compiles(capsys):
    found = inspect(
        capsys, "--model", "tiny", "--plan", "classic", "--seq-len", 40, "--lora-rank", 2, "--mil"
    )
    with ane_train.Trainer(
        ane_train.load("tiny"), plan="classic", seq_len=40, lora_rank=2, device="emulator"
    ) as trainer:
        trainer.step(np.zeros((1, 41), int))
        compiled = {program.source.text for program in trainer.device._loaded.values()}
    assert {program["mil"] for program in found["programs"]} == compiled
    assert found["passes_rules"] and found["modelled_step"]["dispatches"] == 40


def test_it_reads_no_weights(capsys, tmp_path):
    ane_train.load("tiny").save(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    found = inspect(capsys, "--model", tmp_path / "model", "--weights", "baked")
    (ffn,) = (program for program in found["programs"] if program["name"] == "ffn")
    assert ffn["blob_bytes"] == pytest.approx(2 * 3 * 128 * 384, rel=0.01)
    assert ffn["flops"] == 2 * 256 * 3 * 128 * 384


def test_rule_results_depend_on_the_chip(capsys):
    flags = ["--model", "tiny", "--batch-size", "1000", "--seq-len", "32"]
    assert inspect(capsys, *flags)["passes_rules"]
    assert main(["inspect", *flags, "--chip", "m1"]) == 0
    text = capsys.readouterr().out
    assert "refused under the rules of m1" in text and "16384" in text.replace(",", "")


def test_saved_programs_compile_and_are_never_overwritten(capsys, tmp_path):
    folder = tmp_path / "my programs"
    found = inspect(capsys, "--model", "tiny", "--seq-len", 32, "--save", folder)
    assert {path.name for path in folder.iterdir()} == {program["name"] for program in found["programs"]}
    blob = (folder / "attention" / "weights" / "weight.bin").read_bytes()
    program = ane_train.compile((folder / "attention" / "model.mil").read_text(), {BLOB_PATH: blob})
    assert len(program.module.functions["main"].ops) == found["programs"][0]["ops"]
    assert main(["inspect", "--model", "tiny", "--save", str(folder)]) == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize(("fold", "timed"), [("1", "A step,"), ("5", "A fold of 5 steps,")])
def test_it_says_how_many_steps_its_time_is_for(capsys, fold, timed):
    assert main(["inspect", "--model", "tiny", "--seq-len", "32", "--fold", fold]) == 0
    assert f"\n{timed} modelled" in capsys.readouterr().out


def test_the_comparison_covers_what_the_flags_leave_open(capsys):
    assert main(["inspect", "--model", "tiny", "--compare", "--plan", "fused", "--dw-share", "0"]) == 0
    text = capsys.readouterr().out
    assert "not measured" in text
    rows = [line.split() for line in text.partition("Each choice")[2].splitlines()[2:]]
    assert {tuple(row[:3]) for row in rows} == {("fused", w, "0") for w in ("packed", "separate", "baked")}


def test_it_sets_the_two_units_beside_both(capsys):
    flags = ["--model", "stories15m", "--lora-rank", 4, "--batch-size", 4, "--accum", 1]
    base, large = (inspect(capsys, *flags, "--chip", chip)["modelled_units"] for chip in ("m1", "M1 Max"))
    assert large["ane"] == base["ane"]
    assert large["gpu"]["gpu_seconds"] == pytest.approx(base["gpu"]["gpu_seconds"] / 4)
    assert 0 < base["both"]["options"]["gpu_share"] < large["both"]["options"]["gpu_share"] < 1
    assert base["both"]["tokens_per_s"] < base["ane"]["tokens_per_s"] + base["gpu"]["tokens_per_s"]


def test_a_base_m5_reads_weights_more_slowly_than_a_pro(capsys):
    flags = ["--model", "stories110m", "--seq-len", 32, "--accum", 1, "--lora-rank", 2, "--dw-share", 0]
    base, pro = (inspect(capsys, *flags, "--chip", chip)["modelled_step"] for chip in ("m5", "m5-pro"))
    assert base["device_seconds"] > pro["device_seconds"]


def test_on_a_mac_it_answers_for_that_gpu(capsys, monkeypatch):
    mac = Mac("Apple M3 Pro", "15.1", "24B83", "24.1.0", True, False, False)
    monkeypatch.setattr("ane_train.cli.inspect.this_mac", lambda: mac)
    assert main(["inspect", "--model", "tiny", "--seq-len", "32", "--accum", "1", "--device", "gpu"]) == 0
    text = capsys.readouterr().out
    assert "on the GPU of m3 pro" in text and "dispatches" not in text and "too few rows" in text


@pytest.mark.parametrize(("gigabytes", "fits"), [("0.3", False), ("1", True)])
def test_it_promises_generation_on_the_gpu_only_if_the_weights_fit(gigabytes, fits, capsys, monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", gigabytes)
    assert main(["inspect", "--model", "stories110m", "--seq-len", "32", "--device", "gpu"]) == 0
    text = capsys.readouterr().out
    assert ("of a Mac with more memory" not in text) == fits
    assert "train would train every weight" in text


def test_with_a_share_it_shows_the_programs_of_the_rows_that_the_device_keeps(capsys):
    flags = ["--model", "tiny", "--seq-len", 32, "--accum", 1, "--lora-rank", 2]
    shared = inspect(capsys, *flags, "--batch-size", 4, "--gpu-share", 0.3)
    assert shared["programs"] == inspect(capsys, *flags, "--batch-size", 3)["programs"]
    assert shared["options"]["gpu_share"] == 0.25 and shared["memory"]["parts"]["GPU"] > 0
    assert shared["modelled_step"]["tokens"] == 4 * 32


def test_with_data_it_answers_for_the_run_of_finetune(capsys, tmp_path):
    tokenizer = make_tokenizer()
    model = Model.random(dataclasses.replace(CONFIG, vocab_size=tokenizer.vocab_size))
    model.tokenizer_files = dict(tokenizer.files)
    model.save(tmp_path / "model")
    records = [{"prompt": f"What follows {n}?", "completion": f"It is {n + 1}."} for n in range(90)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--model", str(tmp_path / "model"), "--data", str(tmp_path / "data.jsonl"), "--epochs", "0.25"]
    assert main(["finetune", *flags, "--out", str(tmp_path / "run"), "--sample-tokens", "1"]) == 0
    made = json.loads((tmp_path / "run" / "run.json").read_text())["options"]
    capsys.readouterr()
    (tmp_path / "model" / "model.safetensors").unlink()
    found = inspect(capsys, *flags)
    told = found["options"] | found["finetune"]
    names = ("batch_size", "seq_len", "accum", "lora_rank", "steps", "lr")
    assert {name: told[name] for name in names} == {name: made[name] for name in names}
    assert main(["inspect", *flags]) == 0
    assert f"LoRA of rank 16 for {made['steps']} steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--model is needed"),
        (["--model", "./nowhere"], "nowhere"),
        (["--model", "tiny", "--chip", "m9"], "unknown chip"),
        (["--model", "tiny", "--seq-len", "65537"], "--seq-len must be a whole number from 1 to 65,536"),
        (["--model", "tiny", "--seq-len", "65536", "--batch-size", "2"], "wider than any chip"),
        (["--model", "tiny", "--quantize", "int8"], "--lora-rank"),
        (["--model", "tiny", "--chip", "m4-mini"], "unknown chip"),
        (["--model", "tiny", "--epochs", "2"], "--epochs has no effect here without --data"),
        (["--model", "tiny", "--data", "./nothing.jsonl"], "nothing.jsonl"),
        (["--model", "tiny", "--accum", "1", "--gpu-share", "0.5"], "a new run --batch-size 2"),
        (["--model", "tiny", "--save", __file__], "cannot save"),
    ],
)
def test_bad_input_is_an_error(capsys, flags, message):
    assert main(["inspect", *flags]) == 1
    assert message in capsys.readouterr().err
