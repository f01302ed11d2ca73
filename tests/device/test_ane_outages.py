"""Training while the Mac is busy, full or short of something. The clock is the double's, so nothing waits."""

import dataclasses
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.bridge_programs import affine, check_affine
from support.double import has_form
from support.generation import model_pair

from ane_train import CompileBudgetError, Model, Trainer
from ane_train.autotune import autotuner
from ane_train.cli.main import main
from ane_train.device import TransientError, open_device
from ane_train.device.ane import NeuralEngine, process
from ane_train.device.machine_cache import MachineCache
from ane_train.model import PRESETS
from ane_train.model.architectures import ARCHITECTURES
from ane_train.probes.diagnosis import small_config
from ane_train.support.long_phases import Stopped, stopping_when

CONFIG = dataclasses.replace(
    PRESETS["tiny"], hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=16, vocab_size=64
)
TOKENS = np.random.default_rng(0).integers(0, 64, (3, 2, 33))
SETTINGS = {"seq_len": 32, "batch_size": 2, "accum": 1, "lr": 3e-3, "warmup": 0}

MESSAGES = [
    "Program load failed — no memory (transient; retry under lower memory pressure)",
    "Program load failed — no ANE resources (transient; retry)",
    "Program load failed — device power-on failed (transient; retry)",
    "Program load failure (0x50004)",
    "Program load failure (0x20004)",
    "Inference preempted by higher-priority request (transient; retry)",
    "device not ready (transient; retry)",
    "no memory (transient; retry)",
    "ANECCompile() FAILED",
    "ANEProgramProcessRequestDirect() Failed: Program Inference error",
    None,  # NO, with no error
]
CALLS = ["compile", "load", "evaluate"]


def each_message_at(calls, usual):
    """All pairs, of which only the `usual` ones run by default."""
    return pytest.mark.parametrize(
        ("call", "message"),
        [
            pytest.param(call, message, marks=() if (call, index) in usual else pytest.mark.slow)
            for call in calls
            for index, message in enumerate(MESSAGES)
        ],
    )


def inject(double, call, message, **when):
    double.fail(call, "error" if message else "nil", text=message or "", **when)


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(autotuner.Autotuner, "candidates", lambda _: [])


def train(model=None, **options):
    with Trainer(model or Model.random(CONFIG), **SETTINGS | options) as trainer:
        return [trainer.step(tokens) for tokens in TOKENS]


@pytest.fixture(scope="module")
def right_losses():
    return train(device="emulator")


def findings(cache_root, topic):
    return [json.loads(path.read_text())["finding"] for path in cache_root.glob(f"{topic}/*.json")]


def assert_nothing_is_blamed(cache_root):
    assert not findings(cache_root, "failed-forms")
    for winner in findings(cache_root, "tuning"):
        assert (winner["choices"]["activation"], winner["choices"]["avoid"]) == ("exp", [])
        assert not winner["notices"]


@each_message_at(
    [*CALLS, "unload", "surface", "request"],
    {("compile", 8), ("load", 3), ("evaluate", 5), ("unload", 6)},
)  # fmt: skip
def test_three_seconds_of_failure_change_no_loss_and_leave_nothing_in_the_cache(
    ane_double, no_timing, cache_root, caplog, right_losses, call, message
):
    inject(ane_double, call, message, after=1, seconds=3)
    if call == "evaluate":  # The first strikes in the self-test, and this one in a step.
        inject(ane_double, call, message, after=25, seconds=3)
    assert train() == right_losses
    assert all(fault.began is not None for fault in ane_double.faults)
    assert "Trying again" in caplog.text or "Waiting 15 s" in caplog.text
    assert "instead" not in caplog.text
    assert_nothing_is_blamed(cache_root)
    assert not list(cache_root.glob("failures/*"))
    assert (ane_double.loaded, ane_double.staged()) == ({}, [])


@each_message_at(CALLS, {("compile", 8), ("load", 2), ("evaluate", 9)})
def test_a_failure_from_the_start_ends_clearly_within_two_minutes_and_blames_nothing(
    ane_double, cache_root, call, message
):
    inject(ane_double, call, message)
    with pytest.raises(TransientError, match=r"(?s)failed: .*try again") as failure:
        train()
    assert (message or "no reason") in str(failure.value)
    assert ane_double.now < 120
    assert not findings(cache_root, "failed-forms") and not findings(cache_root, "tuning")


def command(folder, out, *more):
    if not (folder / "model").exists():
        np.random.default_rng(0).integers(0, 64, 4000, np.uint16).tofile(folder / "ids.bin")
        Model.random(CONFIG).save(folder / "model")
    flags = f"--model {folder}/model --data {folder}/ids.bin --out {folder / out} --seq-len 32 --accum 1"
    return ["train", *flags.split(), "--steps", "4", "--eval-batches", "0", "--plan", "fused", *more]


def logged_losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@each_message_at(CALLS, {("compile", 8), ("evaluate", 5)})
def test_a_lasting_failure_saves_the_run_and_ends_clearly_within_two_minutes(
    ane_double, tmp_path, cache_root, capsys, call, message
):
    # Baked weights are compiled and loaded at every step. Each call fails from the third step on.
    assert main(command(tmp_path, "right", "--weights", "baked", "--device", "emulator")) == 0
    metrics = tmp_path / "run" / "metrics.jsonl"
    inject(
        ane_double, call, message, matching=lambda _: metrics.exists() and metrics.read_text().count("\n") > 1
    )
    assert main(command(tmp_path, "run", "--weights", "baked")) == 1
    said = capsys.readouterr().err
    assert (message or "no reason") in said and "The run is saved at step 2" in said
    assert ane_double.now < 120
    assert_nothing_is_blamed(cache_root)
    ane_double.faults.clear()
    assert main(["train", "--resume", "--out", str(tmp_path / "run")]) == 0
    assert logged_losses(tmp_path / "run") == logged_losses(tmp_path / "right")


@pytest.mark.parametrize(
    "options",
    [
        {"lora_rank": 2, "weights": "streamed", "recompute": "on", "classifier_share": 0.5, "lanes": 2},
        pytest.param({"weights": "packed", "dw_share": 1.0, "optimizer": "muon"}, marks=pytest.mark.slow),
        pytest.param({"plan": "classic", "dw_share": 0.5, "lanes": 2}, marks=pytest.mark.slow),
    ],
)
def test_it_does_not_matter_which_dispatch_of_a_step_is_preempted(ane_double, options):
    options = {"plan": "fused"} | options
    expected = train(device="emulator", **options)
    for period in (3, 4, 5, 7):
        ane_double.faults.clear()
        inject(
            ane_double,
            "evaluate",
            MESSAGES[5],
            matching=lambda _, n=period: ane_double.calls["evaluate"] % n == 0,
        )
        assert train(**options) == expected


def test_a_program_that_the_system_has_lost_is_loaded_again(ane_double, right_losses):
    with Trainer(Model.random(CONFIG), plan="fused", **SETTINGS) as trainer:
        losses = [trainer.step(TOKENS[0])]
        for directory in ane_double.staged():
            shutil.rmtree(directory)
        losses += [trainer.step(tokens) for tokens in TOKENS[1:]]
    assert losses == right_losses


def test_a_signal_does_not_wait_for_the_failure_to_pass(ane_double):
    inject(ane_double, "load", MESSAGES[2])
    with stopping_when(lambda: ane_double.now > 2), pytest.raises(Stopped):
        NeuralEngine().compile(affine())
    assert ane_double.now < 7 and not ane_double.staged()


@pytest.mark.parametrize("reason", ["ANECCompile() FAILED", "CompilationFailure: Compiler internal error"])
def test_a_form_that_fails_for_no_stated_reason_is_avoided_in_that_run_only(
    ane_double, no_timing, cache_root, right_losses, reason
):
    inject(ane_double, "compile", reason, matching=r"= exp\(")
    with Trainer(Model.random(CONFIG), **SETTINGS) as trainer:
        assert trainer.resolved_options.activation == "sigmoid"
    assert not findings(cache_root, "failed-forms") and not findings(cache_root, "tuning")
    ane_double.faults.clear()
    assert train() == right_losses


def test_what_an_older_release_remembered_cannot_keep_the_coarse_sigmoid(ane_double, no_timing, right_losses):
    device = open_device("ane")
    MachineCache(device, "failed-forms", 3).record("exp", "load failed: no memory (transient; retry)")
    job = autotuner.Job(Model.random(CONFIG), device)
    with Trainer(job.model, device="emulator", **SETTINGS) as trainer:
        subject = autotuner._subject(job, trainer.options.replace(device="auto"))
    MachineCache(device, "tuning", 4).record(subject, {"choices": {"activation": "sigmoid"}, "notices": []})
    assert train() == right_losses


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(free=1 << 40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    return disk


def test_nothing_is_compiled_on_a_full_disk_until_there_is_room(ane_double, disk, monkeypatch):
    disk.free = 50e6
    with pytest.raises(TransientError, match=r"needs 268 MB of disk in .*, and 50 MB are free"):
        NeuralEngine().compile(affine())
    assert not ane_double.calls["compile"] and not ane_double.staged()
    ane_double.sleep(10)
    ane_double.hooks["model"] = lambda _: setattr(disk, "free", 1e9 if ane_double.now > 100 else 50e6)
    check_affine(NeuralEngine().compile(affine()))


def test_a_refusal_that_fills_the_disk_is_no_verdict(ane_double, disk, cache_root):
    ane_double.fail("compile", "refused")
    ane_double.hooks["compile"] = lambda _: setattr(disk, "free", 0)
    with pytest.raises(TransientError, match="0 MB are free"):
        train()
    assert not findings(cache_root, "failed-forms")


def test_weights_are_baked_only_where_the_disk_has_room(ane_double, disk, monkeypatch, cache_root):
    monkeypatch.setattr(autotuner, "time_pass", lambda _, options: 1.0 if options.weights == "baked" else 2.0)
    monkeypatch.setattr(
        autotuner.Autotuner, "candidates", lambda self: [self._usual.replace(weights="baked")]
    )

    def chosen_weights(**options):
        with Trainer(Model.random(CONFIG), lora_rank=2, **SETTINGS | options) as trainer:
            trainer.step(TOKENS[0])
            return trainer.resolved_options.weights

    little = (256 << 20) + 200_000  # enough for any one program
    disk.free = little
    assert chosen_weights() == "separate" and not findings(cache_root, "tuning")
    disk.free = 1 << 40
    assert chosen_weights() == "baked"
    disk.free = little
    assert chosen_weights() == "separate"
    with pytest.raises(TransientError, match=r'cannot bake the weights: .*weights="separate"'):
        chosen_weights(weights="baked")


def test_two_processes_train_the_same_shape_at_once(ane_double, tmp_path):
    assert main(command(tmp_path, "right", "--device", "emulator")) == 0
    others = []

    def run_another_from_start_to_end(_):
        if not others and (tmp_path / "ours" / "metrics.jsonl").exists() and logged_losses(tmp_path / "ours"):
            theirs = [sys.executable, "-m", "ane_train", *command(tmp_path, "theirs")]
            others.append(subprocess.run(theirs, env=ane_double.environment(), capture_output=True))

    ane_double.hooks["evaluate"] = run_another_from_start_to_end
    assert main(command(tmp_path, "ours")) == 0
    assert others[0].returncode == 0, others[0].stderr
    for run in ("ours", "theirs"):
        assert logged_losses(tmp_path / run) == logged_losses(tmp_path / "right")
    (theirs,) = ane_double.subprocess_records()
    assert "evaluate without a directory" not in {*ane_double.calls, *theirs["calls"]}


def test_gemma_4_fine_tunes_to_the_same_losses_with_room_for_15_programs(ane_double, caplog):
    options = {"lora_rank": 2, "plan": "classic"}
    ane_double.machine.load_limit = 15
    losses = train(model_pair("gemma4_text")[1], **options)
    assert losses == train(model_pair("gemma4_text")[1], device="emulator", **options)
    assert len(ane_double.compiled) == ane_double.calls["compile"] > 15
    assert caplog.text.count("room for only 15 programs") == 1 and not ane_double.sleeps
    assert (ane_double.loaded, ane_double.staged()) == ({}, [])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "weights": "baked"}, {"lanes": 2, "dw_share": 0.5}])
@pytest.mark.parametrize("family", ARCHITECTURES.values(), ids=lambda family: family.model_type)
def test_every_family_trains_with_room_for_two_programs(ane_double, family, options):
    ane_double.machine.load_limit = 2
    losses = [
        train(Model.random(small_config(family)), plan="fused", device=d, **options)
        for d in ("ane", "emulator")
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("route", ["memory", "file"])
def test_programs_take_turns_without_compiling_and_only_while_room_is_short(ane_double, route):
    ane_double.machine.load_limit = 2
    device = NeuralEngine(route=route)
    programs = [device.compile(affine(seed)) for seed in range(4)]

    def loads_of_a_round():
        before = ane_double.calls["load"]
        for seed, program in enumerate(programs):
            check_affine(program, seed)
        return ane_double.calls["load"] - before

    assert (loads_of_a_round(), device.program_capacity, ane_double.calls["compile"]) == (4, 2, 4)
    ane_double.compiled.clear()  # The system may drop what it has compiled.
    loads_of_a_round()
    ane_double.machine.load_limit = 128
    ane_double.sleep(process.CAPACITY_SECONDS)
    assert (loads_of_a_round(), loads_of_a_round()) == (2, 0)


@pytest.mark.parametrize("says_what_is_cached", [True, False])
def test_a_sweep_of_trainers_compiles_its_programs_once(ane_double, says_what_is_cached):
    if not says_what_is_cached:
        ane_double.redeclare("_ANEInMemoryModel", "-compiledModelExists", None)
    for lr in (1e-3, 2e-3, 3e-3, 4e-3):
        train(plan="fused", lr=lr, compile_budget=8)
    assert ane_double.calls["compile"] == 6


@pytest.mark.parametrize("is_tested", [False, True])
def test_the_budget_is_for_all_trainers_of_a_process(ane_double, is_tested):
    def start(seq_len):
        Trainer(Model.random(CONFIG), plan="fused", seq_len=seq_len, compile_budget=14).step(
            np.zeros((1, seq_len + 1), int)
        )

    if is_tested:  # by an earlier process
        start(96)
        process.current.close()
        process.current.compiles.clear()
        process.current.compiled.clear()
    start(32)
    start(64)
    with pytest.raises(CompileBudgetError, match="made 12 of its 14 compiles and needs 6 more"):
        start(96)
    start(32)


def test_many_compiles_move_to_the_route_that_does_not_leak_and_a_limit_is_no_verdict(
    ane_double, monkeypatch
):
    monkeypatch.setattr(process, "SAFE_COMPILES", 2)
    device = NeuralEngine()
    assert [device.compile(affine(seed)).route for seed in range(3)] == ["memory", "memory", "file"]
    ane_double.fail("compile", "refused")
    with pytest.raises(TransientError, match="has made 4 compiles"):
        device.compile(affine(3))


@pytest.mark.slow
@pytest.mark.parametrize("forms", [["rope-halves"], ["weight-left"], ["several-ports", "norm-by-maximum"]])
def test_forms_that_fail_with_no_stated_reason_are_found_within_the_budget(ane_double, no_timing, forms):
    config = dataclasses.replace(CONFIG, model_type="qwen3", qk_norm=True)
    inject(ane_double, "compile", "ANECCompile() FAILED", matching=has_form(*forms))
    assert train(Model.random(config)) == pytest.approx(
        train(Model.random(config), device="emulator"), rel=1e-3
    )
    assert ane_double.calls["compile"] <= 100
