import itertools
import json
import os
import re
import signal

import psutil
import pytest
from PIL import Image
from support import runs

from ane_train.cli.dashboard.chart import Chart
from ane_train.cli.dashboard.state import RunState
from ane_train.cli.dashboard.view import view
from ane_train.cli.main import main
from ane_train.device.power import Energy
from ane_train.runs.recording import energy
from ane_train.runs.showing import picture

LABELS = ["loss", "validation", "tokens/s", "ANE use", "loss scale", "skipped", "memory", "power", "sample"]
HOSTILE = "\x1b]0;x\x07\x9b2J[red]:smile:\r\u202e"
SPELLED = r"\x1b]0;x\x07\x9b2J[red]:smile:\r\u202e"


def snapshot(run, capsys):
    capsys.readouterr()
    assert main(["dashboard", str(run)]) == 0
    return capsys.readouterr().out


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_without_a_terminal_all_is_plain_lines_and_the_run_leaves_a_picture(shop, capsys):
    run = shop.train("run", dashboard=True, sample_prompt="The miller", sample_tokens=3)
    trained, shown, last = capsys.readouterr().out, snapshot(run, capsys), runs.metrics(run)[-1]
    assert "step 10/10" in trained and "\x1b" not in trained + shown
    assert all(label in shown for label in LABELS) and "finished: step 10/10" in shown
    assert f"{last['loss']:.4f}" in shown and f"{last['val_loss']:.4f}" in shown
    assert "sample at step 10: The miller" in shown and "none (emulator" in shown
    assert Image.open(run / "curves.png").format == "PNG" and "curves: run/curves.png" in trained


def test_a_picture_that_fails_costs_only_a_notice(shop, capsys, monkeypatch):
    monkeypatch.setattr(picture, "png", lambda curves: 1 / 0)
    assert runs.report(shop.train("run", steps=1))["status"] == "finished"
    assert "curves.png was not drawn" in capsys.readouterr().err


def test_power_reaches_the_metrics_the_dashboard_and_the_report(shop, capsys, monkeypatch):
    monkeypatch.setattr(energy.PowerMeter, "read", lambda self: None)
    run = shop.train("run", steps=3)
    assert "\n  power" not in capsys.readouterr().out
    assert re.search("power +unavailable", snapshot(run, capsys))
    monkeypatch.setattr(energy, "SECONDS_BETWEEN_READINGS", 0)
    monkeypatch.setattr(energy, "LEAST_WINDOW_SECONDS", 1e-9)
    totals = []
    for steps in (6, 9):
        readings = itertools.count(1)
        monkeypatch.setattr(energy.PowerMeter, "read", lambda self, n=readings: Energy(0, next(n), 0))
        shop.resume("run", steps=steps)
        totals.append(runs.report(run)["energy_j"])
    assert 0 < totals[0] < runs.metrics(run)[-1]["energy_j"] <= totals[1]
    assert f"{totals[1] / (6 * 32):.3g} joules per token" in capsys.readouterr().out
    assert f"{runs.metrics(run)[-1]['power_w']['cpu']:.1f} W, ANE 0.0 W" in snapshot(run, capsys)


def test_the_view_fits_any_size_and_obeys_no_text(shop, capsys):
    run = shop.train("run", steps=6, eval_every=3).rename(shop.root / HOSTILE)
    (run / "sample.json").write_text(json.dumps({"step": 6, "prompt": HOSTILE, "text": "語" * 500}))
    rewrite(run / "report.json", error=HOSTILE)
    last = runs.metrics(run)[-1]
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps(last | {"phase_seconds": {HOSTILE: 1.0}}), file=file)
    state = RunState(run)
    for width, height in [(1, 1), (20, 5), (50, 18), (80, 24), (200, 60)]:
        lines = view(state, width, height, footer="hint")
        assert len(lines) == height and max(line.cell_len for line in lines) <= width
    text = "\n".join(line.plain for line in view(state, 80, 24, footer="hint"))
    assert all(label in text for label in LABELS) and text.endswith("hint")
    for shown in (text, snapshot(run, capsys), runs.on_a_terminal(["dashboard", run])[1]):
        assert shown.count(SPELLED) >= 3 and not re.search("[\x07\x9b\u202e]|\x1b]", shown)
    code, shown = runs.on_a_terminal(["dashboard", run], PYTHONIOENCODING="ascii")
    assert code == 0 and shown.isascii() and "time by phase" in shown


def test_a_chart_puts_points_where_they_belong():
    lines = Chart(100, [(0, 3.0), (100, 1.0)], "red", [(100, 2.9)], "blue").draw(13, 3, plain=False)
    assert [line.plain for line in lines[:2]] == ["   3.00 ┤⠑⢄ ●", "   1.00 ┤  ⠑⢄"]


def test_a_run_is_followed_from_another_terminal_until_it_is_killed(shop, capsys):
    run = shop.root / "run"
    trainer = runs.spawn(shop.flags("run", steps=10**6))
    try:
        runs.wait_until(lambda: runs.lines_written(run) >= 2, trainer)
        assert re.search("running: step .* left", snapshot(run, capsys))
        code, shown = runs.on_a_terminal(["dashboard", run], lambda _: trainer.kill())
    finally:
        trainer.kill()
        runs.finish(trainer)
    live, _, after = shown.partition("\x1b[?1049l")
    assert code == 0 and "running" in live and "killed" in after
    assert "killed: step" in snapshot(run, capsys)


def test_a_terminated_dashboard_gives_the_terminal_back(shop):
    run = shop.train("run", steps=1)
    rewrite(run / "run.json", status="running")  # by this process, which is alive
    code, shown = runs.on_a_terminal(["dashboard", run], lambda process: process.terminate())
    assert code == 143 and shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


@pytest.mark.parametrize(
    ("command", "status"), [("train", "running"), ("finetune", "running"), ("chat", "killed")]
)
def test_after_the_clock_was_set_a_run_is_known_by_its_command(shop, monkeypatch, command, status):
    run = shop.train("run", steps=1)
    rewrite(run / "run.json", status="running")
    os.utime(run / "run.json", (0, 0))
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: ["ane-train", command])
    assert RunState(run).status == status


def test_ctrl_c_gives_the_terminal_back_and_shows_the_report(shop):
    flags = shop.flags("run", steps=10**6, dashboard=True)
    code, shown = runs.on_a_terminal(flags, lambda process: process.send_signal(signal.SIGINT))
    live, _, after = shown.partition("\x1b[?1049l")
    assert code == 130 and all(label in live for label in LABELS) and "interrupted at step" in after
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l"), "the cursor is shown again"


@pytest.mark.parametrize("contents", [None, "", "[]", '{"format": "other"}'])
def test_what_is_no_run_is_refused(tmp_path, refusal, contents):
    if contents is not None:
        (tmp_path / "run.json").write_text(contents)
    assert "run.json" in refusal(["dashboard", tmp_path])
