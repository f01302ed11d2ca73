"""`auto` on the framework double, whose clock moves only when a program runs."""

import dataclasses
import logging
import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import tuning_jobs
from support.thread_ranks import two_ranks

import ane_train
from ane_train import Model, Trainer
from ane_train.autotune import autotuner, cost
from ane_train.autotune.autotuner import Job, choose
from ane_train.autotune.dry_run import hollow_model
from ane_train.cli.main import main
from ane_train.device import open_device
from ane_train.kernels import compile_time
from ane_train.kernels.choices import CHOICES, with_defaults
from ane_train.model import PRESETS
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.training.evaluator import Evaluator

CONFIG = dataclasses.replace(
    PRESETS["tiny"], hidden_size=64, intermediate_size=96, num_hidden_layers=6, head_dim=16, vocab_size=192
)
TOKENS = np.random.default_rng(0).integers(0, 192, (3, 1, 33))
SEVERAL_INPUTS = r"> i01\b"
MATMUL_WEIGHTS = r"(?s)^(?!.*= conv\()"


class Clock:
    """A dispatch takes a millisecond, or ten if its MIL matches `slow`."""

    def __init__(self, double):
        self.seconds, self.readings, self.slow, self.tick = 0.0, 0, "no program", 1e-3
        self._double = double

    def __call__(self):
        self.readings += 1
        return self.seconds

    def run(self, question):
        text = self._double.loaded[question["handle"]].source.text
        self.seconds += self.tick * (10 if re.search(self.slow, text) else 1)


@pytest.fixture
def clock(ane_double, monkeypatch):
    clock = Clock(ane_double)
    ane_double.hooks["evaluate"] = clock.run
    monkeypatch.setattr(autotuner, "perf_counter", clock)
    monkeypatch.setattr(autotuner, "TRAINED_DEPTH", 1)  # the double is slow
    monkeypatch.setattr(autotuner, "REPEATS", 1)
    return clock


def trainer(**options):
    return Trainer(Model.random(CONFIG), **{"seq_len": 32, "accum": 1} | options)


def chosen(**options):
    with trainer(**options) as training:
        return training.resolved_options


def test_the_quickest_wins_and_neither_the_model_nor_the_losses_change(ane_double, clock):
    clock.slow = SEVERAL_INPUTS
    with trainer() as timed:
        assert (timed.resolved_options.plan, timed.resolved_options.weights) == ("fused", "packed")
        fresh = Model.random(CONFIG).parameters
        assert all(np.array_equal(timed.model.parameters[name], fresh[name]) for name in fresh)
        compiles = ane_double.calls["load"]
        losses = [timed.step(tokens) for tokens in TOKENS]
        assert ane_double.calls["load"] == compiles == timed.counters.compiles <= 30
        assert len(ane_double.loaded) == 6
    with Trainer(Model.random(CONFIG), timed.resolved_options) as told:
        assert [told.step(tokens) for tokens in TOKENS] == losses


@pytest.mark.slow
def test_the_winner_is_remembered_for_one_machine_shape_and_set_of_options(ane_double, clock, cache_root):
    clock.slow = SEVERAL_INPUTS
    first = chosen()
    clock.slow, readings = "no program", clock.readings
    assert chosen(lr=1e-5, seed=1).weights == first.weights == "packed"
    assert clock.readings == readings

    (winner,) = (cache_root / "tuning").iterdir()
    winner.write_text(winner.read_text().replace('"packed"', '"baked"'))
    assert chosen().weights == "separate"
    for change in ({"seq_len": 64}, {"weights": "separate"}, {}):
        ane_double.machine.build = "26A100" if change else "26B5"
        readings = clock.readings
        chosen(**change)
        assert clock.readings > readings


@pytest.fixture
def slow_compiles(monkeypatch):
    """Each program is modelled to compile as slowly as a large model's, and the host to multiply slowly."""
    monkeypatch.setattr(compile_time, "COMPILE_SECONDS", 10.0)
    monkeypatch.setitem(cost.SGEMM_FLOPS, "m4", 1e8)


def test_a_short_job_on_a_large_model_compiles_only_what_it_runs(
    ane_double, clock, slow_compiles, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tuning_jobs.save_base(tmp_path / "base")
    tuning_jobs.write_chats(tmp_path / "chats.jsonl", 24)
    runs_of = Counter()
    ane_double.hooks["evaluate"] = lambda question: runs_of.update(
        [ane_double.loaded[question["handle"]].source.text]
    )
    tuning_jobs.tune("run", device="ane", steps=2, sample_tokens=2, weights="streamed", profile=True)
    assert "dw share 1" in capsys.readouterr().out
    assert ane_double.calls["compile"] == len(runs_of) > 10
    assert min(runs_of.values()) > 1  # The first run is the self-test.
    assert clock.readings == 0


def test_a_long_job_repays_its_timing_whatever_a_short_one_chose(clock, slow_compiles):
    assert chosen(steps=10, weights="separate").dw_share > 0 and clock.readings == 0
    chosen(steps=10**7, weights="separate")
    assert clock.readings > 0


def test_a_short_job_does_without_a_modelled_choice_that_fails(ane_double, clock, slow_compiles, caplog):
    ane_double.fail("evaluate", "wrong numbers", matching=r"tensor<fp16, \[1, 96, 1, 64\]> o00")
    with caplog.at_level(logging.INFO, "ane_train"):
        assert chosen(steps=10, weights="separate", classifier_share=0.0).dw_share == 0
    assert "kernel ffn_dw: wrong numbers" in caplog.text
    assert "compiling and testing 8 programs, which may take about 1m20s (modelled)" in caplog.text


def test_a_named_plan_and_the_emulator_are_never_timed(clock):
    clock.slow = SEVERAL_INPUTS
    assert chosen(plan="fused").weights == chosen(device="emulator").weights == "separate"
    assert clock.readings == 0


def test_a_quick_candidate_with_wrong_numbers_loses_with_a_notice(ane_double, clock, caplog):
    clock.slow = SEVERAL_INPUTS
    ane_double.fail("evaluate", "wrong numbers", matching=r"func main<ios18>\(tensor<[^>]*> i00\)")
    assert chosen().weights == "separate"
    assert re.search('So auto does not take plan="fused" weights="packed"', caplog.text)


@pytest.mark.parametrize("dw_works", [True, False])
def test_dw_moves_to_the_device_only_if_it_is_quicker_and_right(ane_double, monkeypatch, caplog, dw_works):
    monkeypatch.setattr(autotuner, "HOPELESS", 100.0)
    monkeypatch.setattr(autotuner, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(autotuner, "time_pass", lambda _, options: 1.0 if options.dw_share else 2.0)
    if not dw_works:
        ane_double.fail("evaluate", "wrong numbers", matching=r"tensor<fp16, \[1, 96, 1, 64\]> o00")
    assert (chosen(weights="separate").dw_share > 0) == dw_works
    assert ("kernel ffn_dw: wrong numbers" in caplog.text) != dw_works


def test_a_remembered_fallback_is_announced_again_without_another_failed_compile(ane_double, clock, caplog):
    ane_double.fail("compile", "refused", matching=r"= exp\(")
    assert chosen().activation == "sigmoid"
    compiles = ane_double.calls["compile"]
    caplog.clear()
    assert chosen().activation == "sigmoid"
    assert "coarse table" in caplog.text and ane_double.calls["compile"] == compiles


def test_timing_keeps_to_its_seconds_and_its_compiles(clock, monkeypatch):
    timed, time_pass = [], autotuner.time_pass
    monkeypatch.setattr(autotuner, "time_pass", lambda *both: timed.append(both) or time_pass(*both))
    clock.tick = 1.0
    chosen()
    assert len(timed) == 2
    clock.tick, clock.slow = 1e-3, SEVERAL_INPUTS
    with trainer(compile_budget=14) as training:
        assert training.device.compiles <= 7


def test_frozen_weights_are_baked_where_that_is_quicker(ane_double, clock):
    clock.slow = MATMUL_WEIGHTS
    assert chosen().weights != "baked"
    assert chosen(lora_rank=2).weights == "baked"
    evaluator = Evaluator(Model.random(CONFIG), seq_len=32)
    assert evaluator.resolved_options.weights == "baked"
    evaluator.close()


def test_generation_is_tested_and_timed_on_its_own_kernels(ane_double, clock, caplog):
    clock.slow = MATMUL_WEIGHTS
    ane_double.fail("evaluate", "wrong numbers", matching=r"= exp\(")
    with ane_train.Generator(Model.random(CONFIG), device="ane") as generator:
        assert len(list(generator.tokens([1, 2, 3], max_tokens=2))) == 2
        assert all("= conv(" in program.source.text for program in ane_double.loaded.values())
    assert "kernel decode_ffn" in caplog.text and 'Using activation="sigmoid"' in caplog.text


def test_weights_too_large_to_load_baked_are_not_baked(clock, monkeypatch):
    clock.slow = MATMUL_WEIGHTS
    monkeypatch.setattr(autotuner, "MOST_BAKED_BYTES", 100_000)
    assert chosen(lora_rank=2).weights != "baked"


def test_the_shortlist_for_stories110m_shares_work_with_the_device_and_keeps_what_was_asked():
    work, asked = (
        Job(hollow_model(PRESETS["stories110m"]), open_device("emulator"), True, Ranks()),
        Options(weights="separate", dw_share=0.5),
    )
    candidates = autotuner.Autotuner(work, asked, with_defaults(asked)).candidates()
    assert candidates[0].classifier_share > 0
    assert {(each.weights, each.dw_share) for each in candidates} == {("separate", 0.5)}


@pytest.mark.parametrize(
    "quickest", [{"tile": 1024}, {"avoid": ("weight-left", "weight-transposed")}], ids=str
)
def test_a_wide_model_has_its_tiles_and_the_side_of_its_weights_timed(ane_double, monkeypatch, quickest):
    monkeypatch.setattr(autotuner, "HOPELESS", 100.0)
    monkeypatch.setattr(autotuner, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(
        autotuner, "time_pass", lambda _, each: 1.0 if each == each.replace(**quickest) else 2.0
    )
    wide = Model.random(dataclasses.replace(CONFIG, num_hidden_layers=1, intermediate_size=1312))
    with Evaluator(wide, seq_len=32, weights="separate") as evaluator:
        assert evaluator.resolved_options == evaluator.resolved_options.replace(**quickest)


def choices_of_two_ranks(devices, names):
    ranks = two_ranks()

    def choose_on(rank):
        threading.current_thread().name = names[rank]
        with open_device(devices[rank]) as device:
            options = choose(Job(Model.random(CONFIG), device, ranks=ranks[rank]), Options(seq_len=32))
        return {name: getattr(options, name) for name in CHOICES}

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(choose_on, (0, 1)))


def test_ranks_take_what_is_quickest_for_the_slowest_of_them(ane_double, monkeypatch):
    seconds = {
        "left": {("fused", "separate"): 1.0, ("fused", "packed"): 2.0},
        "right": {("fused", "separate"): 5.0, ("fused", "packed"): 3.0, ("classic", "packed"): 1.0},
    }
    monkeypatch.setattr(autotuner, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(
        autotuner,
        "time_pass",
        lambda _, o: seconds[threading.current_thread().name].get((o.plan, o.weights), 9.0),
    )
    left, right = choices_of_two_ranks(["ane", "ane"], ["left", "right"])
    assert left == right and (left["plan"], left["weights"]) == ("fused", "packed")


def test_a_failure_on_one_rank_moves_them_all(ane_double):
    ane_double.fail("evaluate", "wrong numbers", matching=SEVERAL_INPUTS)
    left, right = choices_of_two_ranks(["emulator", "ane"], ["left", "right"])
    assert left == right and left["weights"] == "packed"


def test_a_resumed_run_keeps_its_choice(ane_double, clock, tmp_path, cache_root):
    clock.slow = SEVERAL_INPUTS
    (tmp_path / "ids.bin").write_bytes(np.random.default_rng(0).integers(0, 192, 4000, np.uint16).tobytes())
    Model.random(CONFIG).save(tmp_path / "model")
    flags = [
        "--model",
        tmp_path / "model",
        "--data",
        tmp_path / "ids.bin",
        "--seq-len",
        32,
        "--eval-batches",
        0,
    ]
    assert main(list(map(str, ["train", *flags, "--steps", 1, "--out", tmp_path / "run"]))) == 0
    shutil.rmtree(cache_root / "tuning")
    readings, texts = clock.readings, []
    ane_double.hooks["evaluate"] = lambda question: texts.append(
        ane_double.loaded[question["handle"]].source.text
    )
    assert main(["train", "--resume", "--steps", "2", "--out", str(tmp_path / "run")]) == 0
    assert clock.readings == readings
    assert texts and not any(re.search(SEVERAL_INPUTS, text) for text in texts)
