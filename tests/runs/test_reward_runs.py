"""Whole runs on rewards: learning, stopping, resuming, scoring, and sampling beside training."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image
from support import runs, tuning_jobs
from support.rewards import SETTINGS, VOWELS_FILE, questions, tuned, vowels
from support.text_data import write_jsonl
from support.thread_ranks import two_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

import ane_train
from ane_train import Error
from ane_train.cli.main import main
from ane_train.inference.scheduler import Scheduler
from ane_train.runtime.executor import Executor


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tuning_jobs.save_base(tmp_path_factory.mktemp("rewards") / "base")


@pytest.fixture
def job(base, tmp_path, monkeypatch):
    """Gives the flags of a run in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(VOWELS_FILE)
    write_jsonl(tmp_path / "questions.jsonl", questions(40))
    start = SETTINGS | {"model": base, "data": "questions.jsonl", "reward": "mine.py:vowels", "steps": 6}
    return lambda out, **options: tuning_jobs.flags(out, **start | options)


def test_the_whole_job_raises_the_reward_that_transformers_finds(job, base, tmp_path, capsys):
    write_jsonl(tmp_path / "test.jsonl", held_out := questions(50)[40:])
    flags = job(
        "run", steps=16, lr=0.01, prompts_per_step=4, group_size=8, eval_data="test.jsonl", sample_tokens=4
    )
    assert main([*flags, "--reward", "regex:e"]) == 0
    printed, report = capsys.readouterr().out, runs.report(tmp_path / "run")
    assert "held-out reward" in printed and "(vowels " in printed and "validation loss" not in printed
    best = max(record["val_reward"] for record in runs.metrics(tmp_path / "run") if "val_reward" in record)
    assert best == -report["best_val_loss"] > report["initial_val_reward"] + 0.3

    before, after = runs.evaluation("--model", base, "run/best")
    assert (before["reward"], after["reward"]) == pytest.approx((report["initial_val_reward"], best))
    assert main(["export", "run/best", "--to", "merged"]) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    texts = []
    for record in held_out:
        turns = [{"role": "user", "content": record["prompt"]}]
        ids = torch.tensor(
            [tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)]
        )
        written = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        texts.append(tokenizer.decode(written, skip_special_tokens=True))
    assert np.mean(vowels(texts)) == pytest.approx(after["reward/vowels"], abs=0.05)

    assert main(["eval", "--model", "run", "--data", "test.jsonl", "--reward", "final-number"]) == 0
    assert main(["dashboard", "run"]) == 0
    printed = capsys.readouterr().out
    assert "over 10 prompts" in printed and "cut off" in printed and "  vowels " in printed
    assert Image.open("run/curves.png").height > 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_on": "gpu"},
        {"device": "gpu", "beta": 0.1},
        {"lora_rank": 0, "beta": 0.1, "sample_on": "gpu"},
    ],
    ids=str,
)
def test_a_run_that_lost_its_last_steps_resumes_to_the_same_weights(job, tmp_path, options):
    assert main(job("unbroken", save_every=3, eval_every=3, lr=0.003, **options)) == 0
    shutil.copytree("unbroken", "run")
    shutil.rmtree(runs.checkpoint(tmp_path / "run", 6))
    (tmp_path / "questions.jsonl").unlink()
    assert main(["finetune", "--resume", "--out", "run"]) == 0
    runs.assert_same_training(tmp_path / "run", tmp_path / "unbroken")
    records = runs.metrics(tmp_path / "run")
    assert records[-1]["updates"] == 6 and (records[-1].get("kl", 0) > 1e-4) == ("beta" in options)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["device", "gpu"])
def test_a_killed_run_resumes_to_the_same_weights(job, tmp_path, unit):
    options = {"steps": 60, "save_every": 4, "sample_on": unit}
    assert main(job("unbroken", **options)) == 0
    process = runs.spawn(job("run", **options))
    runs.wait_until(lambda: runs.lines_written(tmp_path / "run") > 9, process)
    process.kill()
    process.communicate()
    assert runs.saved_steps(tmp_path / "run")[-1] < 60
    assert main(["finetune", "--resume", "--out", "run"]) == 0
    runs.assert_same_training(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("unit", ["device", "gpu"])
@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_a_reward_that_fails_saves_and_names_its_record(base, tmp_path, fault, unit):
    culprits = []

    def shaky(completions, answer, trainer_state):
        if trainer_state.global_step == 3 and not culprits:
            culprits.append(answer[-1])
        if is_broken and fault == "raise" and set(culprits) & set(answer):
            raise KeyError("price")
        pairs = zip(vowels(completions), answer, strict=True)
        return [np.nan if is_broken and own in culprits else reward for reward, own in pairs]

    options, is_broken = {"steps": 6, "eval_every": 0, "save_every": 0, "sample_on": unit}, True
    with pytest.raises(Error) as raised:
        tuned(base, shaky, out=tmp_path / "run", **options)
    assert "the reward shaky " in str(raised.value) and f"line {int(culprits[0]) + 1}" in str(raised.value)
    assert runs.saved_steps(tmp_path / "run") == [3]
    is_broken = False
    with pytest.raises(Error, match="shaky was a Python function; give it again"):
        ane_train.finetune(base, out=tmp_path / "run", resume=True)
    tuned(base, shaky, out=tmp_path / "run", resume=True, **options)
    tuned(base, shaky, out=tmp_path / "unbroken", **options)
    runs.assert_same_training(tmp_path / "run", tmp_path / "unbroken")


def test_equal_rewards_cost_no_pass_and_end_the_run(base, monkeypatch):
    monkeypatch.setattr(Executor, "_run_both", None)
    with pytest.raises(Error, match=r"last 64 prompts.*same reward.*replied.*cut off at max_tokens=2"):
        tuned(base, "json", steps=100, prompts_per_step=16, group_size=2, max_tokens=2)


def test_a_run_whose_replies_have_stopped_differing_ends_with_its_best(base, caplog):
    def fades(completions, trainer_state):
        return vowels(completions) if trainer_state.global_step < 2 else [1.0] * len(completions)

    report = tuned(base, fades, steps=100, prompts_per_step=16, group_size=2, max_tokens=3).report
    assert (report["status"], report["step"], report["updates"], report["val_reward"]) == ("spent", 6, 2, 1)
    assert "nothing more to learn" in caplog.text


def test_the_gpu_writes_the_next_replies_while_the_device_trains(base, monkeypatch):
    """Each unit waits here for the other, which would never come if they took turns."""
    meeting, met = threading.Barrier(2, timeout=60), []
    begin, run_both = Scheduler.__init__, Executor.backward

    def sampling(self, *arguments, **keywords):
        if threading.current_thread() is not threading.main_thread() and len(met) == 1:
            meeting.wait()
        begin(self, *arguments, **keywords)

    def training(self, *arguments):
        if len(met) == 1:
            met.append(meeting.wait())
        return run_both(self, *arguments)

    monkeypatch.setattr(Scheduler, "__init__", sampling)
    monkeypatch.setattr(Executor, "backward", training)
    history = tuned(base, sample_on="gpu", lr=0.05, callbacks=[runs.At(1, lambda: met.append(None))]).history
    assert len(met) == 2
    assert history[0]["clipped"] == 0 < history[1]["clipped"]


def test_two_ranks_train_as_one_process_with_their_prompts(base):
    def fit(ranks, prompts):
        options = SETTINGS | {"prompts_per_step": prompts, "lora_rank": 4, "seq_len": 96, "steps": 1}
        with ane_train.Trainer(ane_train.load(base), ranks=ranks, reward=vowels, **options) as trainer:
            trainer.fit(questions(40))
            return trainer.last, trainer.model.trainable().buffer.copy()

    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2))
        (first, weights), (_, others) = threads.map(fit, two_ranks(), [3, 3])
    alone, _ = fit(None, 6)
    np.testing.assert_equal(weights, others)
    assert first.metrics["reward"] == alone.metrics["reward"]
    assert first.grad_norm == pytest.approx(alone.grad_norm, rel=0.01)


def test_a_run_from_elsewhere_does_not_get_its_program_run(job, tmp_path, capsys):
    assert main(job("run", steps=1)) == 0
    (tmp_path / "theirs.py").write_text("open('was run', 'w')\n" + VOWELS_FILE)
    stored = json.loads((tmp_path / "run/run.json").read_text())
    stored["options"]["reward"] = [f"{tmp_path}/theirs.py:vowels"]
    (tmp_path / "run/run.json").write_text(json.dumps(stored))
    for command in (["eval", "--model", "run"], ["finetune", "--resume", "--out", "run", "--steps", "2"]):
        assert main(command) == 1
        assert "if you trust it, give --reward" in capsys.readouterr().err
    assert not (tmp_path / "was run").exists()
    assert main([*command, "--reward", "mine.py:vowels"]) == 0


def test_exact_match_writes_little_more_than_the_longest_answer(base, tmp_path):
    with pytest.raises(Error, match="final-number allows words"):
        tuned(base, "exact-match", steps=1, max_tokens=None, out=tmp_path / "run")
    longest = max(len(tuning_jobs.TOKENIZER.encode(each["answer"], start=False)) for each in questions())
    assert longest < tuning_jobs.stored_options(tmp_path / "run")["max_tokens"] <= longest + 4


def test_long_replies_leave_later_steps_a_small_cache(base, monkeypatch):
    sizes, begin = [], Scheduler.__init__

    def noting(self, decoder, *arguments, **keywords):
        sizes.append(decoder.capacity)
        decoder.reserve(2048)
        begin(self, decoder, *arguments, **keywords)

    monkeypatch.setattr(Scheduler, "__init__", noting)
    tuned(base, steps=2, eval_batches=0)
    assert sizes == [512, 512]
