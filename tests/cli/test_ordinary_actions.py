"""After any ordinary actions, all stored work gives its loss, or an error that names the cause."""

import random
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from support import runs

import ane_train
from ane_train import Error, Trainer
from ane_train.cli.main import main
from ane_train.formats import run_checkpoint
from ane_train.runs.recorder import Recorder
from ane_train.training import Evaluator

NAMES = "abcde"
SETTINGS = {"seq_len": 32, "accum": 1, "warmup": 0, "lr": 0.03, "steps": 2, "device": "emulator"}
TOKENS = np.random.default_rng(0).integers(0, 8, 200).astype(np.uint16)
HELD_OUT = TOKENS[:33]
CAUSES = "base cannot be loaded|has changed|is not the base|base_model_name_or_path: |config.json: model: "


@dataclass(eq=False)
class Work:
    """What the user believes a folder to hold. A copy of the folder is the same work."""

    loss: float
    is_run: bool = False
    is_adapter: bool = False
    needs: dict[str, "Work"] = field(default_factory=dict)
    """The folder that its base is in, and what that held. Nothing else may make it fail."""


class Desk:
    def __init__(self, seed):
        self.random, self.works, self.losses = random.Random(seed), {}, {}
        Path("data").mkdir()
        TOKENS.tofile("data/train.bin")
        HELD_OUT.tofile("data/val.bin")
        runs.small_model().save("a")
        self.works["a"] = Work(self.loss_of(runs.small_model()))

    def loss_of(self, model):
        weights = model.parameters | (model.adapter.parameters if model.adapter else {})
        key = model.config, run_checkpoint.fingerprint(weights)
        if key not in self.losses:
            with Evaluator(model, seq_len=32, device="emulator") as evaluator:
                total, count = evaluator.evaluate(HELD_OUT[None])
            self.losses[key] = total / count
        return self.losses[key]

    def check(self):
        for name, work in self.works.items():
            try:
                assert self.loss_of(ane_train.load(name)) == pytest.approx(work.loss, abs=3e-3), name
            except Error as error:
                assert not self.has_base(work), error
                assert re.search(CAUSES, str(error)) and str(Path(*work.needs).absolute()) in str(error)

    def has_base(self, work):
        return all(self.works.get(name) is base for name, base in work.needs.items())

    def needed_by_adapter_on(self, source):
        work = self.works[source]
        return work.needs or ({} if work.is_run else {source: work})

    def trained(self, run, is_adapter, needs):
        return Work(runs.report(Path(run))["val_loss"], True, is_adapter, needs)

    def command(self, source, *flags, may_fail):
        code = main([*map(str, flags)])
        assert code == 0 or may_fail or not self.has_base(self.works[source])
        return code == 0

    def train(self, source, target, lora_rank=None):
        options = {
            "model": source,
            "data": "data",
            "out": target,
            "keep_checkpoints": 1,
            "lora_rank": lora_rank,
        }
        if self.command(source, "train", *runs.as_flags(SETTINGS | options), may_fail=target in self.works):
            assert target not in self.works
            needs = self.needed_by_adapter_on(source) if lora_rank else {}
            self.works[target] = self.trained(target, bool(lora_rank), needs)

    def lora(self, source, target):
        self.train(source, target, lora_rank=2)

    def resume(self, source, _):
        work = self.works[source]
        steps = runs.report(Path(source))["step"] + 2 if work.is_run else 9
        if self.command(
            source, "train", "--resume", "--out", source, "--steps", steps, may_fail=not work.is_run
        ):
            self.works[source] = self.trained(source, work.is_adapter, work.needs)

    def export(self, source, target):
        work = self.works[source]
        format = self.random.choice(["hf", "peft", "mlx"] if work.is_adapter else ["hf"])
        needs = {} if format == "hf" else self.needed_by_adapter_on(source)
        if self.command(
            source, "export", source, "--to", target, "--format", format, may_fail=target in self.works
        ):
            needs = {name: base for name, base in needs.items() if name != target}
            self.works[target] = Work(work.loss, is_adapter=format != "hf", needs=needs)

    def save(self, source, target):
        try:
            ane_train.load(source).save(target)
        except Error:
            assert target in self.works or not self.has_base(self.works[source])
        else:
            assert not (target in self.works and self.works[target].is_run)
            self.works[target] = Work(self.works[source].loss)

    def edit_and_fit(self, source, target):
        if target not in self.works and self.has_base(self.works[source]):
            model = ane_train.load(source)
            model.parameters["model.norm.weight"] *= 1.5
            with Trainer(model, lora_rank=2, **SETTINGS) as trainer:
                trainer.fit("data", out=target, keep_checkpoints=1)
            self.works[target] = self.trained(target, True, {})

    def move(self, source, target):
        if target not in self.works:
            Path(source).rename(target)
            self.works[target] = self.works.pop(source)

    def copy(self, source, target):
        if target not in self.works:
            shutil.copytree(source, target)
            self.works[target] = self.works[source]

    def delete(self, source, _):
        if any(name != source and not work.needs for name, work in self.works.items()):
            shutil.rmtree(source)
            del self.works[source]


ACTIONS = {
    "train": 2,
    "lora": 4,
    "resume": 3,
    "export": 4,
    "save": 2,
    "edit_and_fit": 1,
    "move": 2,
    "copy": 1,
}
ACTIONS["delete"] = 5


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))]
)
def test_no_sequence_of_actions_makes_stored_work_wrong_unannounced(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Recorder, "_draw", lambda _: None)  # the picture takes longer than the run
    desk = Desk(seed)
    for _ in range(40):
        action = desk.random.choices(list(ACTIONS), list(ACTIONS.values()))[0]
        source = desk.random.choice(sorted(desk.works))
        free = [name for name in NAMES if name not in desk.works]
        target = desk.random.choice(free if free and desk.random.random() < 0.6 else NAMES)
        print(f"==> {action} {source} {target}")
        getattr(desk, action)(source, target)
        desk.check()
