"""The train command as a process: signals, kills, a full disk, a rival, and restarts."""

import random
import resource
import signal
import time

import pytest
from support import runs


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_saves_first_and_a_rival_is_refused(shop, refusal, number):
    run, endless = shop.root / "run", {"steps": 10**6, "warmup": 10**6, "lr": 100}
    process = runs.spawn(shop.flags("run", save_every=0, **endless))
    try:
        runs.wait_until(lambda: runs.lines_written(run) >= 4, process)
        assert "another process" in refusal(shop.resume_flags("run"))
        assert "another process" in refusal(shop.flags("run"))
    finally:
        process.send_signal(number)
        code, output = runs.finish(process)
    assert code == 128 + number
    assert "--resume" in output and "Traceback" not in output and "\x1b" not in output
    taken = len(runs.metrics(run))
    assert runs.saved_steps(run) == [taken]

    shop.resume("run", max_time=1e-6)
    # Inside the warm-up, the rate does not depend on the number of steps.
    unbroken = shop.train("unbroken", **endless | {"steps": taken + 1})
    assert [record["loss"] for record in runs.metrics(run)] == [r["loss"] for r in runs.metrics(unbroken)]


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_kills_at_random_moments_lose_nothing(shop, kills):
    options = {"steps": 40 * kills, "eval_every": 7, "lr": 0.003}
    run, chance = shop.root / "run", random.Random(kills)
    moments = {
        "as soon as there is a run": lambda start: (run / "run.json").exists(),
        "in a step": lambda start: runs.lines_written(run) > start + 3,
        "in a save": lambda start: runs.lines_written(run) > start and any(run.glob("checkpoints/*.partial")),
    }
    for kill in range(kills):
        moment, start = list(moments)[kill % 3], runs.lines_written(run)
        process = runs.spawn(shop.resume_flags("run") if kill else shop.flags("run", save_every=2, **options))
        try:
            runs.wait_until(lambda: moments[moment](start), process)  # noqa: B023
            time.sleep(chance.uniform(0, 0.6 if kill and kill % 3 == 0 else 0.002))
        finally:
            process.kill()
        code, output = runs.finish(process)
        assert code == -signal.SIGKILL, output
        assert "damaged" not in output
    runs.assert_same_training(shop.resume("run", save_every=100), shop.train("unbroken", **options))
    assert not list(run.glob("checkpoints/*.*"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(shop):
    run = shop.train("run", max_time=1e-6)
    room = (runs.checkpoint(run) / "weights.safetensors").stat().st_size + 100

    def shrink_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    flags = shop.resume_flags("run", max_time="1h", save_every=5)
    code, output = runs.finish(runs.spawn(flags, preexec_fn=shrink_the_disk))
    assert code == 1 and "Traceback" not in output
    assert (
        "step 5 was not saved" in output and "free some disk space" in output and "step 1 is whole" in output
    )
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000001"]
    runs.assert_same_training(shop.resume("run"), shop.train("unbroken"))


def test_a_spent_compile_budget_restarts_into_one_unbroken_run(shop):
    options = {"weights": "baked", "accum": 2, "steps": 12, "eval_every": 4}
    unbroken = shop.train("unbroken", **options)
    budget = runs.report(unbroken)["compiles"] // 3
    code, output = runs.finish(runs.spawn(shop.flags("run", compile_budget=budget, **options)))
    assert code == 0, output
    run = shop.root / "run"
    runs.assert_same_training(run, unbroken)
    records = runs.metrics(run)
    assert runs.report(unbroken)["restarts"] == 0
    assert runs.report(run)["restarts"] == records[-1]["restarts"] >= 3
    assert [record["elapsed_s"] for record in records] == sorted(record["elapsed_s"] for record in records)
    for once in ("device: ", "before training\n", "after step 4", "step 12/12", "finished at"):
        assert output.count(once) == 1


def test_a_budget_too_small_for_one_step_is_an_error_and_no_endless_restart(shop):
    code, output = runs.finish(runs.spawn(shop.flags("run", weights="baked", compile_budget=1)))
    assert code == 1 and "--compile-budget" in output
    assert len(runs.metrics(shop.train("run"))) == 10
