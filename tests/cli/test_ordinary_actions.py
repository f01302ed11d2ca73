"""After any ordinary actions, all stored work gives its loss, unless the test removed what it needs."""

import os
import random
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from support import runs

import ane_train
from ane_train import Error, Trainer, formats
from ane_train.cli.main import main
from ane_train.data.tokens.bpe import train_tokenizer
from ane_train.formats import manifest
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.runs.recording.recorder import Recorder
from ane_train.training import Evaluator

NAMES = "abcdef"
SETTINGS = {"seq_len": 32, "accum": 1, "warmup": 0, "lr": 0.01, "steps": 2, "device": "emulator"}
STORY = runs.story(80)
PROBE = np.random.default_rng(0).integers(0, runs.CONFIG.vocab_size, (1, 33))
CAUSES = "base cannot be loaded|has changed|is not the base|base_model_name_or_path: |config.json: model: "
ADAPTER_FORMATS = ("peft", "mlx")


@dataclass(eq=False)
class Work:
    """What the user believes a folder to hold. A copy of the folder is the same work."""

    loss: float
    """On PROBE."""
    kind: str
    """`run`, `foreign`, or an export's format."""
    is_adapter: bool = False
    needs: dict[str, "Work"] = field(default_factory=dict)
    """Another program's folder that is its base, and what that held. Nothing else may make it fail."""
    run: object = None
    """Stands for the run that it is, or is an export of."""
    files: dict[str, bytes] = field(default_factory=dict)
    is_edited: bool = False

    @property
    def is_model(self):
        """Whether it loads with its loss. GGUF is not read, and int8 is rounded."""
        return self.kind not in ("gguf", "llama2c-q8")


def files_in(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def data():
    if not os.path.exists("story.txt"):
        Path("story.txt").write_text(STORY)
    return "story.txt"


class Desk:
    def __init__(self, seed):
        self.random, self.losses = random.Random(seed), {}
        model = runs.small_model()
        model.tokenizer_files = dict(train_tokenizer([STORY], runs.CONFIG.vocab_size, chat=False).files)
        model.save("a")
        Path("a", manifest.FILE_NAME).unlink()
        self.works = {"a": Work(self.loss_of(model), "foreign", files=files_in("a"))}

    def loss_of(self, model):
        weights = model.parameters | (model.adapter.parameters if model.adapter else {})
        key = model.config, run_checkpoint.fingerprint(weights)
        if key not in self.losses:
            with Evaluator(model, seq_len=32, device="emulator") as evaluator:
                total, count = evaluator.evaluate(PROBE)
            self.losses[key] = total / count
        return self.losses[key]

    def check(self):
        assert {*os.listdir()} - {"story.txt"} == self.works.keys()
        for name, work in self.works.items():
            assert work.kind == "run" or files_in(name) == work.files, name
            if not work.is_model:
                continue
            try:
                assert self.loss_of(ane_train.load(name)) == pytest.approx(work.loss, abs=3e-3), name
            except Error as error:
                assert not self.has_base(work), error
                assert re.search(CAUSES, str(error)) and str(Path(*work.needs).absolute()) in str(error)
            if work.kind == "run" and self.has_base(work):
                recorded = runs.report(Path(name))["model_val_loss"]
                assert runs.evaluated(name) == pytest.approx(recorded, abs=3e-3), name

    def has_base(self, work):
        return all(self.works.get(name) is base for name, base in work.needs.items())

    def needed_by_adapter_on(self, source):
        work = self.works[source]
        return {source: work} if work.kind == "foreign" else work.needs

    def trained(self, name, is_adapter, needs, run=None):
        self.works[name] = Work(self.loss_of(ane_train.load(name)), "run", is_adapter, needs, run or object())

    def command(self, source, *flags, may_fail):
        code = main([*map(str, flags)])
        assert code == 0 or may_fail or not self.has_base(self.works[source])
        return code == 0

    def train(self, source, target, command="train", **options):
        options |= {"model": source, "data": data(), "out": target, "keep_checkpoints": 1}
        if self.command(source, command, *runs.as_flags(SETTINGS | options), may_fail=target in self.works):
            assert target not in self.works
            is_adapter = "lora_rank" in options
            self.trained(target, is_adapter, self.needed_by_adapter_on(source) if is_adapter else {})

    def lora(self, source, target):
        self.train(source, target, lora_rank=2)

    def finetune(self, source, target):
        self.train(source, target, "finetune", lora_rank=2, steps=3, eval_every=1, sample_tokens=1)

    def resume(self, source, _):
        work = self.works[source]
        steps = runs.report(Path(source))["step"] + 2 if work.kind == "run" else 9
        flags = ("train", "--resume", "--out", source, "--steps", steps)
        if self.command(source, *flags, may_fail=work.kind != "run"):
            self.trained(source, work.is_adapter, work.needs, work.run)

    def export(self, source, target, format=None):
        work = self.works[source]
        possible = [each for each in formats.EXPORT_FORMATS if work.is_adapter or each not in ADAPTER_FORMATS]
        format = format or self.random.choice(["hf", *possible])
        flags = ("export", source, "--to", target, "--format", format)
        may_fail = target in self.works and not self.is_earlier_self(source, target, format)
        if self.command(source, *flags, may_fail=may_fail):
            self.exported(source, target, format)

    def export_again(self, source, _):
        """Trains a run further, and exports it over one of its exports."""
        run = self.works[source].run
        exports = [name for name, work in self.works.items() if work.run is run and work.kind != "run"]
        if self.works[source].kind == "run" and exports:
            self.resume(source, None)
            self.export(source, target := self.random.choice(exports), self.works[target].kind)

    def save(self, source, target):
        try:
            ane_train.load(source).save(target)
        except Error:
            is_taken = target in self.works and not self.is_earlier_self(source, target, "hf")
            assert is_taken or not self.has_base(self.works[source])
        else:
            self.exported(source, target, "hf")

    def is_earlier_self(self, source, target, format):
        work, earlier = self.works[source], self.works[target]
        return (
            work.kind == "run"
            and earlier.run is work.run
            and earlier.kind == format
            and not earlier.is_edited
        )

    def exported(self, source, target, format):
        work, is_adapter = self.works[source], format in ADAPTER_FORMATS
        if (earlier := self.works.get(target)) and not self.is_earlier_self(source, target, format):
            assert source != target and earlier.kind == format and not earlier.is_edited
            assert not earlier.run and earlier.loss == pytest.approx(work.loss, abs=1e-4), "the same weights"
        needs, run = work.needs if is_adapter else {}, work.run if work.kind == "run" else None
        self.works[target] = Work(work.loss, format, is_adapter, needs, run, files_in(target))

    def edit_an_export(self, *_):
        if exports := [name for name, work in self.works.items() if work.kind not in ("run", "foreign")]:
            work = self.works[name := self.random.choice(exports)]
            with Path(name, "Modelfile" if work.kind == "gguf" else "tokenizer_config.json").open(
                "a"
            ) as file:
                file.write("\n")
            self.works[name] = replace(work, files=files_in(name), is_edited=True)

    def edit_and_fit(self, source, target):
        if target not in self.works and self.has_base(self.works[source]):
            model = ane_train.load(source)
            model.parameters["model.norm.weight"] *= 1.5
            with Trainer(model, lora_rank=2, **SETTINGS) as trainer:
                trainer.fit(data(), out=target, keep_checkpoints=1)
            self.trained(target, True, {})

    def move(self, source, target):
        if target not in self.works:
            Path(source).rename(target)
            self.works[target] = self.works.pop(source)

    def copy(self, source, target):
        if target not in self.works:
            shutil.copytree(source, target)
            self.works[target] = self.works[source]

    def delete(self, *_):
        name = self.random.choice(sorted(self.works))
        if any(other != name and work.is_model and not work.needs for other, work in self.works.items()):
            shutil.rmtree(name)
            del self.works[name]

    def delete_cache(self, *_):
        shutil.rmtree(os.environ["ANE_TRAIN_CACHE"], ignore_errors=True)

    def delete_data(self, *_):
        Path("story.txt").unlink(missing_ok=True)


ACTIONS = {
    "train": 2,
    "lora": 4,
    "finetune": 2,
    "resume": 2,
    "export": 6,
    "export_again": 4,
    "save": 2,
    "edit_an_export": 1,
    "edit_and_fit": 1,
    "move": 2,
    "copy": 1,
    "delete": 5,
    "delete_cache": 2,
    "delete_data": 2,
}


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))]
)
def test_no_sequence_of_actions_loses_stored_work(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Recorder, "_draw", lambda _: None)  # the picture takes longer than the run
    desk = Desk(seed)
    for _ in range(40):
        action = desk.random.choices(list(ACTIONS), list(ACTIONS.values()))[0]
        source = desk.random.choice(sorted(name for name, work in desk.works.items() if work.is_model))
        free = [name for name in NAMES if name not in desk.works]
        target = desk.random.choice(free if free and desk.random.random() < 0.6 else NAMES)
        print(f"==> {action} {source} {target}")
        getattr(desk, action)(source, target)
        desk.check()
