"""A very small model, some text for it, and ways to train one on the other."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import pty
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import ane_train
from ane_train.cli.main import main
from ane_train.model import Model, ModelConfig
from ane_train.runs.stepping import loop

CONFIG = ModelConfig(
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    vocab_size=320,
    residual_scale=0.7,
)
SETTINGS = {"seq_len": 32, "accum": 3, "warmup": 2, "lr": 0.01, "eval_batches": 2, "device": "emulator"}
TIMEOUT_SECONDS = 300


def story(sentences=400, seed=0):
    pick = random.Random(seed).choice
    who = ["The miller", "A heron", "My aunt", "The ferryman", "One small fox"]
    does = ["carried", "painted", "lost", "mended", "counted"]
    what = ["the blue kettle", "seven pears", "a wet rope", "the last lantern"]
    when = ["at dawn", "before the rain", "on market day"]
    return "".join(f"{pick(who)} {pick(does)} {pick(what)} {pick(when)}.\n" for _ in range(sentences))


def small_model(seed=0):
    return Model.random(CONFIG, seed, "small")


def make_trainer(model=None, **options):
    return ane_train.Trainer(model or small_model(), **SETTINGS | {"steps": 10} | options)


class At(ane_train.Callback):
    """Calls `action` after one step. With none, it stops the run there."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step(self, record):
        if record["step"] == self.step and self.action:
            self.action()
        elif record["step"] == self.step:
            self.should_stop = True


def script_validations(patch, losses_at):
    """Makes each validation give `losses_at(step)`: a loss, or one for each of several examples."""
    score = loop.Loop._score_held_out

    def scripted(self):
        (real,), losses = score(self), np.atleast_1d(losses_at(self.trainer.steps_done)).astype(float)
        by_example = np.column_stack([losses, np.ones(len(losses))]).tolist()
        totals = {"loss": float(losses.sum())}
        return [dataclasses.replace(real, totals=totals, count=len(losses), by_example=by_example)]

    patch.setattr(loop.Loop, "_score_held_out", scripted)


def as_flags(options):
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        flags += [flag] if value is True else [] if value is None else [flag, str(value)]
    return flags


class Workshop:
    """A folder with a model and text in it. Runs are named folders beside them."""

    def __init__(self, root):
        self.root = root
        self.model, self.data = root / "small model", root / "a story.txt"
        small_model().save(self.model)
        self.data.write_text(story())

    def flags(self, run, **options):
        start = {"model": self.model, "scratch": True, "data": self.data, "out": self.root / run, "steps": 10}
        if not (start | options)["scratch"]:  # The model has no tokenizer, and its weights know none.
            start["allow"] = "tokenizer"
        return ["train", *as_flags(start | SETTINGS | options)]

    def resume_flags(self, run, **options):
        return ["train", "--resume", *as_flags({"out": self.root / run} | options)]

    def train(self, run, **options):
        assert main(self.flags(run, **options)) == 0
        return self.root / run

    def resume(self, run, **options):
        assert main(self.resume_flags(run, **options)) == 0
        return self.root / run


def evaluation(*flags):
    """What `eval --json` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["eval", "--json", "--device", "emulator", *map(str, flags)]) == 0
    return json.loads(printed.getvalue())


def evaluated(model, data=None):
    """The loss that `eval` gives, on a run's held-out split or else on `data`."""
    return evaluation("--model", model, *(["--data", data, "--seq-len", 64] if data else []))["loss"]


def spawn(flags, program=("-m", "ane_train"), **settings):
    """The command in a process of its own, with both of its streams in one pipe."""
    package_parent = str(Path(ane_train.__file__).parent.parent)
    environment = os.environ | {"PYTHONPATH": package_parent} | settings.pop("env", {})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, *program, *map(str, flags)]
    return subprocess.Popen(command, text=True, env=environment, **streams | settings)


def python(source, *arguments):
    """The exit code and the output of a program that starts with nothing imported."""
    return finish(spawn(arguments, ("-c", source)))


def signal_at_call(patch, owner, method, call, number):
    """Gives a counter of the calls, whose next value is one more than have been made."""
    original, calls = getattr(owner, method), itertools.count(1)

    def signalling(*arguments, **keywords):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*arguments, **keywords)

    patch.setattr(owner, method, signalling)
    return calls


def finish(process):
    try:
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return process.returncode, output


def wait_until(condition, process):
    """Returns early if the process ends."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.003)


def lines_written(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def report(run):
    return json.loads((run / "report.json").read_text())


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-" + "[0-9]" * 8))


def checkpoint(run, step=None):
    return run / "checkpoints" / f"step-{saved_steps(run)[-1] if step is None else step:08}"


def assert_same_training(run, unbroken):
    """Each step once, with the same numbers, and the same weights, moments and loss scale at the end."""
    keys = ("step", "loss", "lr", "loss_scale", "grad_norm", "skipped_updates", "tokens")
    ours, theirs = ([[record.get(key) for key in keys] for record in metrics(r)] for r in (run, unbroken))
    assert ours == theirs
    for record, other in zip(metrics(run), metrics(unbroken), strict=True):
        assert "val_loss" not in other or record["val_loss"] == other["val_loss"]
    assert saved_steps(run)[-1] == len(ours)
    for name in ("weights.safetensors", "optimizer.safetensors"):
        np.testing.assert_equal(load_file(checkpoint(run) / name), load_file(checkpoint(unbroken) / name))
    states = [
        json.loads((checkpoint(r) / "checkpoint.json").read_text())["notes"]["trainer"]
        for r in (run, unbroken)
    ]
    assert states[0] == states[1]


def flip_a_bit(path, offset=-5):
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 1
    path.write_bytes(contents)


def on_a_terminal(flags, when_shown=None, **env):
    """The exit code and all output. `when_shown(process)` is called once a chart is on the screen."""
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"} | env
    process = spawn(flags, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as stream:
        try:
            while chunk := stream.read(4096):
                shown += chunk
                if when_shown and b"time by phase" in shown:
                    when_shown(process)
                    when_shown = None
        except OSError:  # how Linux says that the other end has closed
            pass
    return finish(process)[0], shown.decode()
