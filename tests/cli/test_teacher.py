"""Runs that learn from a teacher."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import runs, tuning_jobs
from support.models import load_reference, random_reference
from support.text_data import make_tokenizer
from support.thread_ranks import two_ranks
from support.tuning_jobs import TOKENIZER, flags, tune
from transformers import AutoModelForCausalLM

import ane_train
from ane_train.autotune import teacher_options
from ane_train.autotune.memory import LIMIT_VARIABLE
from ane_train.cli.main import main
from ane_train.data.rows.prompts import Prompts
from ane_train.formats.run import teacher_features
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.folder import TEACHER_FEATURES, RunFolder
from ane_train.formats.run.teacher_features import FeatureFile
from ane_train.runs import resuming
from ane_train.runs.stepping import loop
from ane_train.support.errors import DeviceError
from ane_train.training.objectives.distil import Distil
from ane_train.training.teacher.model import Teacher

BRIEF = {"teacher": "teacher", "steps": 12, "seq_len": 96, "batch_size": 2, "save_every": 4, "eval_every": 12}


def save_teacher(folder, seed=1, tokenizer=TOKENIZER, padding=24):
    shape = {"num_hidden_layers": 1, "hidden_size": 128, "vocab_size": tokenizer.vocab_size + padding}
    model = load_reference(random_reference("qwen3", seed, **shape), Path(f"{folder}-source"))
    model.tokenizer_files = dict(tokenizer.files)
    model.save(folder)


@pytest.fixture
def desk(desk, monkeypatch):
    monkeypatch.setattr(teacher_options, "WIDE_PASS", 400)
    save_teacher("teacher")
    return desk


@pytest.fixture
def asked(monkeypatch):
    """Has the number of targets in each batch that a teacher is given."""
    counts, features = [], Teacher.features
    monkeypatch.setattr(Teacher, "features", lambda s, b: counts.append(b.targets) or features(s, b))
    return counts


def fail_at_call(patch, owner, method, call, error):
    original, calls = getattr(owner, method), []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise error
        return original(*arguments)

    patch.setattr(owner, method, failing)


def test_the_default_job_learns_asks_the_teacher_once_and_is_scored(desk, asked, capsys):
    run = tune("run", teacher="teacher")
    report, shown, once = runs.report(run), capsys.readouterr().out, sum(asked)
    assert report["val_loss"] < 0.7 * report["initial_val_loss"]
    assert once == report["target_tokens"] / 3 + report["val_tokens"]
    assert "the loss is the forward KL divergence from" in shown
    assert (run / TEACHER_FEATURES).stat().st_mode & 0o077 == 0

    before, after = runs.evaluation("--model", "base", run)
    assert [before["loss"], after["loss"]] == pytest.approx(
        [report["initial_val_loss"], report["model_val_loss"]], abs=2e-3
    )
    assert "perplexity" not in after and after["teacher"] == str(desk / "teacher") and sum(asked) == once
    assert "perplexity" in runs.evaluation("--model", run, "--loss", "sft")
    assert main(["eval", "--model", "base", "run", "--data", "chats.jsonl", "--divergence", "reverse"]) == 0
    assert "reverse KL" in capsys.readouterr().out and sum(asked) == once

    tuning_jobs.write_chats(desk / "other.jsonl", 5, seed=1)
    itself, _ = runs.evaluation("--model", "teacher", run, "--data", "other.jsonl")
    assert abs(itself["loss"]) < 1e-4 and sum(asked) == once + itself["tokens"]


def test_a_run_resumes_exactly_wherever_it_was_cut(desk, asked, monkeypatch):
    whole, passes = tune("whole", **BRIEF), len(asked)
    assert passes > 3
    with monkeypatch.context() as patch:
        fail_at_call(patch, Teacher, "features", 3, DeviceError("gone"))
        assert main(flags("cut", **BRIEF)) == 1
    file = desk / "cut" / TEACHER_FEATURES
    file.write_bytes(file.read_bytes()[:-9])  # as a kill in the middle of a write leaves it
    asked.clear()
    with monkeypatch.context() as patch:
        fail_at_call(patch, loop.Loop, "_take_step", 7, DeviceError("gone"))
        assert main(flags("cut", **BRIEF)) == 1
    assert len(asked) == passes - 1
    asked.clear()
    runs.flip_a_bit(file, file.stat().st_size // 2)
    shutil.move("teacher", "moved")
    assert main(["finetune", "--resume", "--out", "cut", "--teacher", "moved"]) == 0
    assert len(asked) == 1
    runs.assert_same_training(desk / "cut", whole)


@pytest.mark.slow
@pytest.mark.parametrize("moment", [TEACHER_FEATURES, "checkpoints/step-00000004"])
def test_a_killed_run_resumes_to_the_same_weights(desk, moment):
    tuning_jobs.write_chats(desk / "chats.jsonl", 400)
    options = BRIEF | {"steps": 80, "eval_every": 80}
    assert runs.finish(runs.spawn(flags("whole", **options)))[0] == 0
    process = runs.spawn(flags("killed", **options))
    runs.wait_until((desk / "killed" / moment).exists, process)
    process.kill()
    assert runs.finish(process)[0] == -9
    assert runs.finish(runs.spawn(["finetune", "--resume", "--out", "killed"]))[0] == 0
    runs.assert_same_training(desk / "killed", desk / "whole")


def test_a_run_is_tied_to_its_teacher(desk, refusal):
    run = tune("run", **BRIEF | {"steps": 2})
    kept = (run / TEACHER_FEATURES).read_bytes()
    save_teacher("other", seed=2)
    resume = ["finetune", "--resume", "--out", "run", "--steps", 4]
    assert "not the teacher that the run learnt from: its weights" in refusal([*resume, "--teacher", "other"])
    shutil.rmtree("teacher")
    assert "--teacher: " in refusal(resume)
    shutil.move("other", "teacher")
    assert "not the teacher that the run learnt from" in refusal(["eval", "--model", "run"])
    assert (run / TEACHER_FEATURES).read_bytes() == kept
    assert runs.evaluation("--model", "run", "--teacher", "teacher")["loss"] > runs.report(run)["val_loss"]


def test_a_run_with_no_folder_on_plain_text_asks_only_for_what_it_reads(desk, asked):
    (desk / "story.txt").write_text(runs.story(2000))
    before, options = set(desk.iterdir()), {"steps": 3, "seq_len": 32, "batch_size": 2, "eval_batches": 1}
    model = ane_train.finetune("base", "story.txt", teacher="teacher", quiet=True, sample_tokens=0, **options)
    assert asked == [4 * 2 * 32] and set(desk.iterdir()) == before
    assert model.report["val_loss"] < model.report["initial_val_loss"]


def write_prompts(path, count=40):
    records = [{"messages": chat["messages"][:-1]} for chat in tuning_jobs.chats(count)]
    return tuning_jobs.write_jsonl(path, records)


@pytest.mark.slow
def test_records_with_no_reply_have_the_student_write(desk, capsys, refusal):
    write_prompts(desk / "prompts.jsonl")
    run = tune("run", teacher="teacher", data="prompts.jsonl", max_tokens=8, steps=24)
    report = runs.report(run)
    assert "the student writes every reply" in capsys.readouterr().err
    assert report["val_loss"] < 0.8 * report["initial_val_loss"] and report["examples"] == 24 * 4
    before, after = runs.evaluation("--model", "base", run)
    assert [before["loss"], after["loss"]] == pytest.approx(
        [report["initial_val_loss"], report["model_val_loss"]], abs=2e-3
    )
    given = runs.evaluation(
        "--model", "base", "--teacher", "teacher", "--data", "prompts.jsonl", "--max-tokens", 2
    )
    assert given["on_policy"] and given["examples"] == 40
    assert not runs.evaluation("--model", run, "--data", "chats.jsonl", "--on-policy", 0)["on_policy"]
    assert "leave --on-policy out" in refusal(
        flags("half", teacher="teacher", data="prompts.jsonl", on_policy=0.5)
    )


@pytest.mark.parametrize(
    ("odd", "outcome"),
    [
        ({"prompt": "Why?"}, "no reply in 1 of the 10 records"),
        ({"question": "Why?", "answer": "So."}, "no reply in 1 of the 10 records"),
        ({"prompt": "Why?", "completion": ""}, "1 left out"),
        ({"prompt": "Why?", "completion": {"a": ["b"]}, "system": 5}, "line 10"),
    ],
)
def test_only_a_record_with_no_place_for_a_reply_makes_a_run_on_policy(desk, odd, outcome, capsys):
    records = [*({"prompt": f"{n}", "completion": "cat"} for n in range(9)), odd]
    tuning_jobs.write_jsonl(desk / "odd.jsonl", records)
    main(flags("run", teacher="teacher", data="odd.jsonl", steps=1, seq_len=64, eval_batches=0))
    assert outcome in "".join(capsys.readouterr())


def test_a_step_on_policy_is_a_step_on_the_replies_that_were_drawn(desk, monkeypatch):
    drawn, lesson = [], Distil.lesson
    monkeypatch.setattr(
        Distil, "lesson", lambda s, t, groups, o: drawn.extend(groups) or lesson(s, t, groups, o)
    )
    run = tune("run", teacher="teacher", on_policy=0.5, steps=1, max_tokens=6, eval_batches=0)
    stored = resuming.stored_options(folder := RunFolder(run), folder.description())
    dataset = run_tokens.open_data(folder, folder.description(), stored.to_json())
    prompts = Prompts(dataset.training, dataset.seed).training(0, 4)
    assert [group.prompt for group in drawn] == prompts[:2]
    replies = [group.replies[0].ids for group in drawn] + [each.reply for each in prompts[2:]]
    student, teacher = map(AutoModelForCausalLM.from_pretrained, ("base", "teacher"))
    total = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, size = torch.tensor([prompt.ids + reply[:-1]]), TOKENIZER.vocab_size
        ours, theirs = (m(ids).logits[0, -len(reply) :, :size].log_softmax(-1) for m in (student, teacher))
        total += (ours.exp() * (ours - theirs)).sum().item()
    assert runs.metrics(run)[0]["loss"] == pytest.approx(total / sum(map(len, replies)), abs=2e-3)


@pytest.mark.parametrize(
    "more",
    [{"on_policy": 0.5}, {"on_policy": 1, "sample_on": "gpu"}],
    ids=["half", "gpu"],
)
@pytest.mark.slow
def test_a_run_on_policy_resumes_exactly(desk, more, monkeypatch):
    options = BRIEF | {"steps": 6, "max_tokens": 5, "eval_batches": 1} | more
    whole = tune("whole", **options)
    with monkeypatch.context() as patch:
        fail_at_call(patch, loop.Loop, "_take_step", 4, DeviceError("gone"))
        assert main(flags("cut", **options)) == 1
    assert main(["finetune", "--resume", "--out", "cut"]) == 0
    runs.assert_same_training(desk / "cut", whole)


@pytest.mark.slow
def test_two_ranks_write_the_replies_that_one_would(desk):
    write_prompts(desk / "prompts.jsonl")

    def losses(ranks=None, prompts=2):
        options = {
            "seq_len": 64,
            "steps": 2,
            "max_tokens": 4,
            "on_policy": 1,
            "prompts_per_step": prompts,
            "device": "emulator",
        }
        with ane_train.Trainer(ane_train.load("base"), teacher="teacher", ranks=ranks, **options) as trainer:
            history = trainer.fit("prompts.jsonl")
        return [history.report["initial_val_loss"], *(record["loss"] for record in history)]

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(losses, two_ranks())
    assert first == pytest.approx(losses(prompts=4), abs=2e-3)


@pytest.mark.slow
def test_a_trainer_writes_replies_only_if_it_was_made_to_and_resumes(desk):
    write_prompts(desk / "prompts.jsonl")
    options = {"teacher": "teacher", "seq_len": 96, "steps": 2, "eval_batches": 0}
    with (
        ane_train.Trainer(ane_train.load("base"), **options) as trainer,
        pytest.raises(ane_train.Error, match="on_policy=1"),
    ):
        trainer.fit("prompts.jsonl")
    for more in ({"callbacks": [runs.At(1)]}, {"resume": True}):
        with ane_train.Trainer(ane_train.load("base"), on_policy=1, **options) as trainer:
            history = trainer.fit("prompts.jsonl", out="run", **more)
    assert [record["step"] for record in history] == [2]


@pytest.mark.slow
def test_two_ranks_equal_one_with_both_of_their_rows(desk):
    def losses(ranks=None, batch_size=1):
        options = {"seq_len": 96, "batch_size": batch_size, "steps": 3, "accum": 1, "device": "emulator"}
        with ane_train.Trainer(ane_train.load("base"), teacher="teacher", ranks=ranks, **options) as trainer:
            return [record["loss"] for record in trainer.fit("chats.jsonl")]

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(losses, two_ranks())
    assert first == pytest.approx(losses(batch_size=2), abs=2e-3)


def test_what_cannot_work_is_refused_and_leaves_nothing(desk, refusal, monkeypatch):
    save_teacher("foreign", tokenizer=make_tokenizer("qwen3"))
    for options, words in [
        ({"teacher": "foreign"}, "--prompts DATA --max-tokens 1024 > replies.jsonl"),
        ({"teacher": "missing"}, "--teacher: missing: no such file"),
        ({"loss": "distill"}, "needs --teacher"),
        ({"divergence": "reverse"}, "--divergence has no effect"),
        ({"teacher": "teacher", "loss": "sft"}, "has no effect with --loss sft"),
        ({"teacher": "teacher", "max_tokens": 5}, "needs --on-policy"),
        ({"on_policy": 1}, "--on-policy has no effect"),
        ({"teacher": "teacher", "compact_vocab": True}, "excludes --compact-vocab"),
    ]:
        assert words in refusal(flags("run", **options))
    tuning_jobs.write_jsonl(
        desk / "marked.jsonl", [{"prompt": f"{n}", "completion": "<x>"} for n in range(9)]
    )
    marked = flags("run", teacher="teacher", data="marked.jsonl", add_tokens="<x>")
    assert "does not know '<x>'" in refusal(marked)
    monkeypatch.setattr(teacher_features.shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
    assert "GB free" in refusal(flags("run", teacher="teacher"))
    assert not (desk / "run").exists()


@pytest.mark.slow
def test_the_way_round_another_vocabulary_learns_the_teachers_replies(desk, capsys):
    save_teacher("foreign", tokenizer=make_tokenizer("qwen3"), padding=0)
    assert main(["generate", "--model", "foreign", "--prompts", "chats.jsonl", "--max-tokens", "3"]) == 0
    written, notices = capsys.readouterr()
    assert "replies were cut off at --max-tokens 3" in notices
    (desk / "replies.jsonl").write_text(written)
    folder = RunFolder(tune("run", data="replies.jsonl", steps=1))
    dataset = run_tokens.open_data(folder, folder.description(), folder.description().options)
    replies = {json.loads(line)["completion"].strip() for line in written.splitlines()}
    assert {each.reply.strip() for each in dataset.exchanges(held_out=False)} == replies - {""}


@pytest.mark.slow
def test_inspect_counts_the_teacher(desk, capsys, monkeypatch):
    def inspected(*more):
        assert main(["inspect", "--json", "--model", "base", "--device", "gpu", *more]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv(LIMIT_VARIABLE, "1.5")
    alone, taught = inspected(), inspected("--teacher", "qwen3-0.6b")
    assert taught["memory_bytes"] > alone["memory_bytes"] + 4 * 596e6
    assert taught["modelled_step"]["seconds"] > alone["modelled_step"]["seconds"]
    assert alone["memory"]["fits"] and taught["teacher"]["modelled_tokens_per_s"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"on_policy": 1, "max_tokens": 4}], ids=["fixed", "own"])
def test_a_run_can_be_watched_exported_and_be_a_teacher_itself(desk, more, capsys):
    run = tune("run", **BRIEF | {"steps": 4} | more)
    assert runs.report(run)["curves"] and main(["dashboard", "run"]) == 0
    assert "validation" in (shown := capsys.readouterr().out) and "perplexity" not in shown
    assert abs(runs.evaluation("--model", run, "--teacher", run)["loss"]) < 1e-4
    rounded = ["export", "run", "--quantize", "int8", "--allow", "rounding", "--to"]
    assert main([*rounded, "with"]) == 0
    shutil.rmtree("teacher")
    assert main([*rounded, "without"]) == 0
    assert "teacher" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_rate_that_wrecks_the_student_fails_the_run(desk, refusal):
    message = refusal(flags("run", **BRIEF, lr=3, clip=0, lora_rank=0))
    assert "diverged" in message and "cross-entropy" not in message


def test_a_spoilt_file_of_features_never_gives_wrong_bytes(tmp_path):
    entries, path = {-5: b"a" * 9, 2**62: b"bcd", 7: bytes(12)}, tmp_path / "features"
    file = FeatureFile(path, b"teacher")
    for key, content in entries.items():
        file.add(key, content)
    file.close()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for spoilt in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(spoilt)
            file = FeatureFile(path, b"teacher")
            assert all(file.get(key) in (None, content) for key, content in entries.items())
            for key in [key for key in entries if file.get(key) is None]:
                file.add(key, entries[key])
            file.close()
            file = FeatureFile(path, b"teacher")
            assert {key: file.get(key) for key in entries} == entries
            file.close()
    other = FeatureFile(path, b"another")
    assert other.get(7) is None
    other.close()
