import json
import math
import re

import pytest
from support import runs

from ane_train.cli.main import main
from ane_train.device import Device
from ane_train.support.terminal import one_line, printable


def test_a_run_learns_and_leaves_its_record(shop, capsys):
    run = shop.train("run", steps=31, eval_every=10, save_every=10)
    lines, records, report = capsys.readouterr().out.splitlines(), runs.metrics(run), runs.report(run)
    assert re.match("device: .*emulator", lines[0], re.IGNORECASE)
    assert [line.partition(":")[0] for line in lines if line[0] != " "][1:3] == ["data", "memory"]
    assert not any(word in line for line in lines for word in ("where the time went", "plan fused"))

    assert [record["step"] for record in records] == list(range(1, 32))
    assert [record["step"] for record in records if "grad_norm" in record] == [*range(3, 31, 3), 31]
    validated = {record["step"]: record["val_loss"] for record in records if "val_loss" in record}
    assert list(validated) == [1, 10, 20, 30, 31]
    assert validated[1] == records[0]["initial_val_loss"] == pytest.approx(math.log(320), abs=0.1)
    assert validated[31] < validated[1] - 1
    assert all(record["tokens_per_s"] > 0 and record["memory_bytes"] > 10**7 for record in records)

    assert (report["status"], report["tokens"], report["val_loss"]) == ("finished", 31 * 32, validated[31])
    assert sum(report["phase_seconds"].values()) == pytest.approx(report["elapsed_s"], rel=0.01)
    assert {"device", "update", "validation", "checkpoint"} <= report["phase_seconds"].keys()
    description = json.loads((run / "run.json").read_text())
    assert (description["status"], description["data"]["sources"]) == ("finished", [str(shop.data)])


def test_saving_and_validating_change_no_loss(shop):
    quiet = shop.train("quiet", save_every=0, eval_batches=0)
    runs.assert_same_training(shop.train("busy", save_every=1, eval_every=2), quiet)
    assert runs.saved_steps(quiet) == [10]


def test_sampling_changes_no_loss_and_the_latest_sample_is_kept(shop, capsys):
    run = shop.train("run", eval_every=4, sample_prompt="The miller", sample_tokens=6)
    sample = json.loads((run / "sample.json").read_text())
    assert (sample["step"], sample["prompt"]) == (10, "The miller")
    assert f"sample after step 10: {one_line(sample['text'])}\n" in capsys.readouterr().out
    runs.assert_same_training(run, shop.train("silent"))


def test_the_default_folder_is_named_after_the_model_and_resumes_by_it(shop):
    assert main(shop.flags("", out=None, max_time=1e-6)) == 0
    assert len(runs.metrics(shop.root / "runs" / "small model")) == 1
    assert main(["train", "--resume", "--model", "small model", "--max-time", "1h"]) == 0
    assert len(runs.metrics(shop.root / "runs" / "small model")) == 10


def test_a_time_limit_ends_with_a_validation_and_a_checkpoint(shop):
    run = shop.train("run", max_time=1e-6, accum=1)
    assert runs.saved_steps(run) == [1]
    assert runs.report(run)["status"] == "time_limit"
    assert (
        runs.report(run)["val_loss"]
        == runs.metrics(run)[0]["val_loss"]
        != runs.report(run)["initial_val_loss"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "absent.txt"}, "absent.txt"),
        ({"data": "empty.txt"}, "empty"),
        ({"data": "odd.bin"}, "odd.bin"),
        ({"data": "."}, "inside the data folder"),
        ({"data": "ids.bin", "sample_prompt": "Once"}, "needs a tokenizer"),
        ({"model": "./absent"}, "absent"),
        ({"chip": "m99"}, "m99"),
        ({"lora_alpha": 4}, "without --lora-rank"),
        ({"quantize": "int8"}, "--lora-rank"),
    ],
)
def test_bad_input_compiles_nothing_and_leaves_nothing(shop, refusal, monkeypatch, options, message):
    (shop.root / "empty.txt").touch()
    (shop.root / "odd.bin").write_bytes(bytes(1001))
    (shop.root / "ids.bin").write_bytes(b"\1\0" * 1000)
    monkeypatch.setattr(Device, "compile", lambda *_, **__: pytest.fail("a program was compiled"))
    assert message in refusal(shop.flags("new/run", **options))
    assert not (shop.root / "new").exists()


def test_an_existing_run_is_never_overwritten(shop, refusal):
    run = shop.train("run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "already holds a run" in refusal(shop.flags("run", seed=1))
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_other_files_in_the_folder_are_left_alone(shop, refusal):
    for name, file in [("notes", "log.txt"), ("theirs", "metrics.jsonl"), ("foreign", "run.json")]:
        (shop.root / name).mkdir()
        (shop.root / name / file).write_text("{}")
    assert "absent.txt" in refusal(shop.flags("notes", data="absent.txt"))
    assert (shop.train("notes") / "log.txt").read_text() == "{}"
    assert "already holds metrics.jsonl" in refusal(shop.flags("theirs"))
    assert "does not describe a run" in refusal(shop.flags("foreign"))
    assert "is a file" in refusal(shop.flags("a story.txt"))
    assert (
        (shop.root / "theirs/metrics.jsonl").read_text()
        == (shop.root / "foreign/run.json").read_text()
        == "{}"
    )


def test_only_a_full_fine_tune_defaults_to_a_lower_rate(shop):
    def peak(run, **options):
        return max(record["lr"] for record in runs.metrics(shop.train(run, steps=3, lr=None, **options)))

    assert peak("scratch") == peak("lora", scratch=None, lora_rank=2) == pytest.approx(3e-4)
    assert peak("full", scratch=None) == pytest.approx(5e-5)


def test_divergence_stops_with_advice_and_keeps_the_good_checkpoints(shop, refusal):
    message = refusal(shop.flags("run", lr=30, steps=200, warmup=0, save_every=2))
    assert "diverged" in message and "lower --lr" in message
    assert len(runs.metrics(shop.root / "run")) < 40
    assert runs.saved_steps(shop.root / "run")[0] == 2
    assert runs.report(shop.root / "run")["status"] == "failed"


def test_unsafe_characters_are_spelled_out():
    assert printable("a\x1b[2J\x9b\r\u202e\udc80\tb\nç") == "a\\x1b[2J\\x9b\\r\\u202e\\udc80\tb\nç"
    assert one_line("a\nerror: b") == "a\\nerror: b"


def test_names_cannot_inject_escapes(shop, capsys, refusal):
    data = shop.data.rename(shop.root / "a\x1b]0;title\x07.txt")
    shop.train("run\x1b[2J", data=data, steps=1)
    shown = "".join(capsys.readouterr()) + refusal(shop.flags("run\x1b[2J"))
    assert "\\x1b]0;title" in shown and "\x1b" not in shown


def test_a_terminal_gets_a_bar_and_no_markup_is_obeyed(shop):
    code, text = runs.on_a_terminal(shop.flags("[red]:smile:[bold]run", eval_every=5))
    assert code == 0
    assert "━" in text and "10/10" in text and "step 10/10" not in text
    assert "[red]:smile:[bold]run" in text and "after step 5" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor is shown again"


def test_a_profile_names_the_devices_settings_and_where_the_time_went(shop, capsys):
    shop.train("usual", steps=1, profile=True)
    printed = capsys.readouterr().out
    assert re.search("training: 1 step of .*; plan fused, weights separate\n", printed)
    assert "where the time went" in printed
    unusual = {"lanes": 2, "activation": "sigmoid", "dw_share": 1, "classifier_share": 0.5}
    shop.train("run", steps=1, batch_size=2, profile=True, **unusual)
    assert "activation sigmoid, dw share 1, classifier share 0.5, lanes 2\n" in capsys.readouterr().out


def test_a_tokenizer_that_the_weights_do_not_know_stops_the_run(shop, refusal):
    first = shop.train("first", steps=1)
    assert main(["export", str(first), "--to", "pretrained"]) == 0
    shop.data.write_text(runs.story().upper())
    other = shop.train("other", steps=1)
    strict = {"scratch": None, "allow": None, "steps": 1}
    for model, tokenizer, cause in [
        ("pretrained", other, "gives other ids"),
        (shop.model, None, "no tokenizer"),
    ]:
        message = refusal(shop.flags("run", model=model, tokenizer=tokenizer, **strict))
        assert cause in message and "--allow tokenizer" in message and not (shop.root / "run").exists()
    shop.train("own", model="pretrained", tokenizer=first, **strict)
    shop.train("anew", model="pretrained", tokenizer=other, steps=1)
    shop.train("allowed", model="pretrained", tokenizer=other, **strict | {"allow": "tokenizer"})


@pytest.mark.parametrize("eval_batches", [2, 0])
def test_a_run_whose_last_update_wrecks_the_weights_fails(shop, refusal, eval_batches):
    shop.train("good", steps=3, eval_batches=eval_batches)
    message = refusal(shop.flags("wrecked", steps=3, lr=3, eval_batches=eval_batches))
    assert "training diverged at step 3" in message and "Try a lower --lr" in message
    assert runs.report(shop.root / "wrecked")["status"] == "failed"
