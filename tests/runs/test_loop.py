import dataclasses
import gc
import os
import signal
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import runs
from support.runs import At, make_trainer

import ane_train
from ane_train import Error
from ane_train.data import open_dataset
from ane_train.device.base import Surface
from ane_train.formats.run.folder import RunFolder
from ane_train.parallel.ranks import Ranks
from ane_train.runs import process
from ane_train.runs.callbacks import Callback
from ane_train.runs.recording.metrics import Progress
from ane_train.runs.restart import Timing
from ane_train.runs.stepping import loop
from ane_train.runs.stepping.loop import Loop
from ane_train.support.errors import CompileBudgetError
from ane_train.support.shell import run_tool


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text(runs.story())
    return tmp_path / "story.txt"


def make_loop(trainer, text, timing=None, callbacks=()):
    dataset = open_dataset([text], tokenizer=None, vocab_size=320, seq_len=trainer.options.seq_len, seed=0)
    return Loop(trainer, trainer.options, dataset, Progress(), timing or Timing.from_now(), None, callbacks)


def losses(records):
    return [record["loss"] for record in records]


def timed_loop(text, monkeypatch, seconds_of, **options):
    """A loop whose clock moves only in steps, by `seconds_of(step report)`."""
    trainer, now = make_trainer(eval_batches=0, **options), [0.0]
    step = trainer.step

    def slow_step(*batch):
        step(*batch)
        now[0] += seconds_of(trainer.last)

    monkeypatch.setattr(trainer, "step", slow_step)
    return make_loop(trainer, text, Timing.from_now(lambda: now[0]))


def test_tokens_per_second_count_the_update(text, monkeypatch):
    timed = timed_loop(
        text, monkeypatch, lambda last: 0.01 + 0.1 * last.updated, seq_len=256, accum=10, steps=20
    )
    rates = []
    timed.callbacks.append(
        type("Rates", (Callback,), {"on_step": lambda _, r: rates.append(r["tokens_per_s"])})()
    )
    assert timed.run()["tokens_per_s"] == pytest.approx(12800)
    assert rates[9:] == pytest.approx([12800] * 11)


@pytest.mark.parametrize(("factor", "slow_steps", "notices"), [(3, 60, 1), (1.5, 60, 0), (50, 2, 0)])
def test_a_lasting_threefold_slowdown_is_reported_once(
    text, monkeypatch, caplog, factor, slow_steps, notices
):
    slow = range(40, 40 + slow_steps)
    timed_loop(text, monkeypatch, lambda last: 0.01 * (factor if last.step in slow else 1), steps=99).run()
    assert caplog.text.count("slowdown") == caplog.text.count("3.0 times") == notices


def test_the_time_limit_is_kept(text, monkeypatch):
    report = timed_loop(text, monkeypatch, lambda last: 1.5, max_time=5).run()
    assert (report["status"], report["step"]) == ("time_limit", 4)


@pytest.mark.parametrize(
    ("change", "message", "last_step"),
    [({"scale_at_floor": True}, "lowest loss scale", 5), ({"loss": float("nan")}, "not finite", 14)],
)
def test_a_hopeless_run_stops_with_advice(text, tmp_path, monkeypatch, change, message, last_step):
    trainer = make_trainer(steps=50)
    step = trainer.step

    def spoilt_step(*batch):
        step(*batch)
        if trainer.steps_done >= 5:
            trainer.last = dataclasses.replace(trainer.last, **change)

    monkeypatch.setattr(trainer, "step", spoilt_step)
    with pytest.raises(Error, match=f"step {last_step}: .*{message}.*lr"):
        trainer.fit(text, out="run", save_every=2)
    assert runs.saved_steps(tmp_path / "run") == [2, 4]
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_fit_needs_no_folder_and_no_main_thread(text, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        history = pool.submit(make_trainer().fit, text).result()
    assert [record["step"] for record in history] == list(range(1, 11))
    assert history.report["val_loss"] < history.report["initial_val_loss"]
    assert list(tmp_path.iterdir()) == [text]
    assert make_trainer().fit(text, out="run") == runs.metrics(tmp_path / "run")
    assert losses(runs.metrics(tmp_path / "run")) == losses(history)


def test_fit_takes_the_rows_in_order(text):
    by_hand, dataset = (
        make_trainer(batch_size=2),
        open_dataset([text], tokenizer=None, vocab_size=320, seq_len=32, seed=42),
    )
    expected = [by_hand.step(dataset.train_batch(2 * step, 2).tokens) for step in range(10)]
    assert losses(make_trainer(batch_size=2).fit(text)) == expected


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"steps": 3}, r"Trainer\(model, steps="),
        ({"eval_evry": 3}, "eval_every"),
        ({"resume": True}, "needs out"),
    ],
)
def test_fit_ignores_no_keyword(text, keywords, message):
    with pytest.raises(Error, match=message):
        make_trainer().fit(text, **keywords)


def test_callbacks_hear_everything_in_order(text, tmp_path, monkeypatch):
    def sample(trainer, prompt, max_tokens):
        return f"{prompt} {trainer.steps_done} {max_tokens}"

    monkeypatch.setattr(ane_train.Trainer, "sample", sample)
    heard = []

    class Listener(Callback):
        def on_start(self, run):
            heard.append(f"start {run.folder.name}")

        def on_step(self, record):
            heard.append(f"step {record['step']}")

        def on_evaluation(self, step, val_loss):
            heard.append(f"evaluation {step}")

        def on_sample(self, step, text):
            heard.append(text)

        def on_checkpoint(self, step, path):
            heard.append(path.name)

        def on_end(self, report):
            heard.append(report["status"])

    make_trainer(steps=2).fit(text, out="run", sample_prompt="Once", sample_tokens=5, callbacks=[Listener()])
    assert heard[:4] == ["start run", "evaluation 0", "Once 0 5", "step 1"]
    assert heard[4:] == ["evaluation 2", "Once 2 5", "step 2", "step-00000002", "finished"]
    assert RunFolder("run").latest_sample() == {"step": 2, "prompt": "Once", "text": "Once 2 5"}


def test_the_best_checkpoint_and_the_last_few_are_kept(text, tmp_path, monkeypatch):
    runs.script_validations(monkeypatch, lambda step: 1.0 + abs(step - 3))
    history = make_trainer().fit(text, out="run", eval_every=1, save_every=2, keep_checkpoints=2)
    assert runs.saved_steps(tmp_path / "run") == [3, 8, 10]
    assert history.report["best_checkpoint"] == str(runs.checkpoint(tmp_path / "run", 3))


def test_ctrl_c_returns_and_the_same_trainer_goes_on(text):
    trainer, handler = make_trainer(), signal.getsignal(signal.SIGINT)
    first = trainer.fit(text, callbacks=[At(4, lambda: signal.raise_signal(signal.SIGINT))])
    assert first.report["status"] == "interrupted" and len(first) == 4
    assert signal.getsignal(signal.SIGINT) is handler
    assert losses(first + trainer.fit(text)) == losses(make_trainer().fit(text))


def test_sigterm_saves_and_then_ends_the_program(text, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        make_trainer().fit(text, out="run", callbacks=[At(4, lambda: signal.raise_signal(signal.SIGTERM))])
    assert runs.saved_steps(tmp_path / "run") == [4]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_a_failing_callback_saves_and_a_used_trainer_resumes_exactly(text, tmp_path, options):
    with pytest.raises(ZeroDivisionError):
        make_trainer(**options).fit(text, out="run", callbacks=[At(4, lambda: 1 / 0)])
    used = make_trainer(**options)
    for _ in range(5):
        used.step(np.arange(33)[None])
    assert len(used.fit(out="run", resume=True)) == 6
    make_trainer(**options).fit(text, out="unbroken")
    runs.assert_same_training(tmp_path / "run", tmp_path / "unbroken")
    loaded = ane_train.load("run")
    np.testing.assert_equal(loaded.parameters, used.model.parameters)
    np.testing.assert_equal(loaded.trainable().arrays, used.model.trainable().arrays)
    assert loaded.config == runs.CONFIG


def test_fit_names_another_model(text):
    make_trainer(lora_rank=2).fit(text, out="run", max_time=1e-6)
    deeper = ane_train.model.Model.random(dataclasses.replace(runs.CONFIG, num_hidden_layers=2))
    with pytest.raises(Error, match="num_hidden_layers was 1 and is now 2"):
        make_trainer(deeper, lora_rank=2).fit(out="run", resume=True)
    with pytest.raises(Error, match="other base weights"):
        make_trainer(runs.small_model(seed=1), lora_rank=2).fit(out="run", resume=True)


def test_the_library_raises_when_the_compile_budget_is_spent(text, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the library called exec"))
    options = {"weights": "baked", "accum": 1, "eval_every": 1, "steps": 4}
    unbroken = make_trainer(**options).fit(text, out="unbroken")
    budget, raised = unbroken.report["compiles"] // 2, 0
    while (
        not (tmp_path / "run/report.json").exists() or runs.report(tmp_path / "run")["status"] != "finished"
    ):
        try:
            make_trainer(compile_budget=budget, **options).fit(text, out="run", resume=True)
        except CompileBudgetError:
            raised += 1
            assert raised < 9
    assert raised
    runs.assert_same_training(tmp_path / "run", tmp_path / "unbroken")


def test_a_rank_takes_its_own_rows_writes_nothing_and_stops_with_the_others(text, tmp_path, monkeypatch):
    class SecondOfThree(Ranks):
        rank, size = 1, 3

        def maximum(self, array):
            others_stop = array.shape == (1,) and len(batches) == 2 and trainer.steps_done == 2
            return np.maximum(array, loop.STOPS.index("interrupted") * others_stop)

    batches = []
    trainer = make_trainer(batch_size=2, ranks=SecondOfThree())
    step = trainer.step
    monkeypatch.setattr(trainer, "step", lambda batch: batches.append(batch.tokens) or step(batch))
    history = trainer.fit(text, out="run")
    dataset = open_dataset([text], tokenizer=None, vocab_size=320, seq_len=32, seed=42)
    np.testing.assert_equal(batches, [dataset.train_batch(first, 6).tokens[2:4] for first in (0, 6)])
    assert history.report["status"] == "interrupted"
    assert not (tmp_path / "run").exists()


def test_a_mac_stays_awake_for_as_long_as_the_loop_runs(tmp_path, monkeypatch, caplog):
    script, noted = tmp_path / "caffeinate", tmp_path / "noted"
    os.mkfifo(noted)
    script.write_text(f'#!/bin/sh\necho "$$ $@" > "{noted}"\nexec sleep 600\n')
    script.chmod(0o755)
    monkeypatch.setattr(process, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(process, "CAFFEINATE", str(script))
    monkeypatch.setattr("subprocess._fork_exec", None)  # At a fork, tokenizers prints a warning.
    assert run_tool("/bin/echo", "spawned").stdout == "spawned\n"
    with process.staying_awake():
        pid, *arguments = noted.read_text().split()
        assert arguments == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    script.unlink()
    with process.staying_awake():
        assert "may sleep" in caplog.text


@pytest.mark.parametrize("steps", [250, pytest.param(5000, marks=pytest.mark.slow)])
def test_memory_surfaces_and_programs_stay_level(text, steps):
    trainer, levels = make_trainer(steps=steps, lr=0.003, eval_every=25), []

    class Gauge(Callback):
        def on_step(self, record):
            if record["step"] in (steps // 5, steps):
                gc.collect()
                surfaces = sum(issubclass(type(thing), Surface) for thing in gc.get_objects())
                counts = surfaces, trainer.device.loaded_programs, trainer.counters.compiles
                levels.append((counts, tracemalloc.get_traced_memory()[0], record["memory_bytes"]))

    steady = make_loop(trainer, text, callbacks=[Gauge()])
    tracemalloc.start()
    try:
        steady.run()
    finally:
        tracemalloc.stop()
    (counts, python_bytes, resident), later = levels
    assert later[0] == counts and min(counts) > 0
    assert later[1] - python_bytes < 50_000
    assert later[2] - resident < 8 * 2**20
