"""The folder that a run writes: its description and its checkpoints."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats.hf import tokenizer as huggingface_tokenizer
from ane_train.formats.io import durable
from ane_train.formats.io.files import check_version, read_object, read_small_file, reading
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run import upgrade
from ane_train.formats.run.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS, Checkpoint, DamagedError
from ane_train.model import ModelConfig
from ane_train.support import shell
from ane_train.support.errors import Error

log = logging.getLogger("ane_train")

FORMAT = "ane_train.run"
VERSION = 3
DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
SAMPLE = "sample.json"
REPORT = "report.json"
CURVES = "curves.png"
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoints"
BASE = "base.safetensors"
TOKENS = "tokens"
TEACHER_FEATURES = "teacher-features.bin"
TOWERS = "towers.safetensors"
BEST, LAST = "best", "last"
"""RUN/best and RUN/last name those checkpoints. They are no files, so a copied run has no stale ones."""
CHECKPOINT_NAME = re.compile(r"step-([0-9]+)")

PathLike = str | os.PathLike[str]


@dataclass
class Description:
    """run.json. Until the model and the data are open, it holds only the options."""

    options: dict[str, Any]
    """The options as the user asked for them, with paths made absolute."""
    status: str = "starting"
    pid: int = 0
    resolved: dict[str, Any] = field(default_factory=dict)
    """The options whose `auto` became a choice."""
    device: str = ""
    ranks: int = 1
    model: dict[str, Any] = field(default_factory=dict)
    """name, pretrained and config; for LoRA also adapter (rank, alpha, targets) and base."""
    data: dict[str, Any] = field(default_factory=dict)
    """description, sources, fingerprint, any system_prompt, and split, the checksum of the held tokens."""
    command: str = "train"
    """The command that began the run, "train" or "finetune", whose defaults it has."""
    id: str = ""
    """Random. The run's checkpoints carry it, so that none is taken for another run's."""
    pinned: list[int] = field(default_factory=list)
    """The steps whose checkpoints are never deleted."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Description:
        if stored.get("format") != FORMAT:
            raise Error("does not describe a run of ane_train")
        check_version(stored.get("version"), VERSION)
        examples = vars(cls({}))
        _require(stored, **{name: type(example) for name, example in examples.items()})
        description = cls(**{name: stored[name] for name in examples})
        if model := description.model:
            _require(model, name=str, pretrained=bool, config=dict)
            _require(description.data, description=str, sources=list, fingerprint=str)
            _require({"system_prompt": ""} | description.data, system_prompt=str)
            if "adapter" in model or "base" in model:
                _require(model, adapter=dict, base=dict)
                _require(model["adapter"], rank=int, alpha=int | float, targets=list)
                _require(model["base"], source=str | None, scratch=bool, seed=int, fingerprint=str)
                _require({"revision": ""} | model["base"], revision=str)
        return description

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}


class RunFolder:
    """Reads a run, which another process may be writing."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.abspath(path))

    def exists(self) -> bool:
        return os.path.exists(self.path / DESCRIPTION)

    def description(self) -> Description:
        with reading(self.path / DESCRIPTION):
            stored = read_object(self.path / DESCRIPTION)
            return Description.from_json(upgrade.description(stored, self.checkpoint_paths))

    def describe(self, description: Description) -> None:
        durable.write_json(self.path / DESCRIPTION, description.to_json())

    def config(self) -> ModelConfig:
        model = self.description().model
        if not model:
            raise self._no_checkpoint()
        with reading(self.path / DESCRIPTION):
            return ModelConfig.from_json(json.dumps(model["config"]))

    def tokenizer_files(self) -> dict[str, bytes]:
        folder = self.path / TOKENIZER
        with reading(folder):
            paths = sorted(filter(Path.is_file, folder.rglob("*"))) if folder.is_dir() else []
            # The Finder leaves dot files in a folder that it has shown.
            wanted = [path for path in paths if path.name[0] != "." and path.suffix != durable.PARTIAL]
            files = {path.relative_to(folder).as_posix(): read_small_file(path) for path in wanted}
        if (name := huggingface_tokenizer.TOKENIZER) in files:
            with reading(folder / name):
                files[name] = huggingface_tokenizer.checked_tokenizer(files[name])
        return files

    def latest_sample(self) -> dict[str, Any] | None:
        """Gives the newest sample: its step, prompt and text."""
        return self._optional(SAMPLE)

    def report(self) -> dict[str, Any] | None:
        return self._optional(REPORT)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"step-{step:08}"

    def checkpoint_paths(self) -> dict[int, Path]:
        """Gives the checkpoints' folders by step, oldest first."""
        folder = self.path / CHECKPOINTS
        with reading(folder):
            names = os.listdir(folder) if folder.is_dir() else []
        found = filter(None, map(CHECKPOINT_NAME.fullmatch, names))
        return dict(sorted((int(match[1]), folder / match[0]) for match in found))

    def checkpoints(self) -> Iterator[Checkpoint]:
        """Yields the checkpoints with a whole manifest, oldest first. Their tensors are not verified."""
        for path in self.checkpoint_paths().values():
            try:
                yield Checkpoint.open(path)
            except DamagedError:
                continue

    def latest_checkpoint(self, *files: str) -> Checkpoint | None:
        """Gives the newest checkpoint in which `files` are whole; None if the run has written none."""
        damage: list[str] = []
        for path in reversed(self.checkpoint_paths().values()):
            try:
                checkpoint = Checkpoint.open(path)
                checkpoint.verify(*files)
            except DamagedError as error:
                damage.append(str(error))
                continue
            for problem in damage:
                log.warning(f"a checkpoint is damaged: {problem}; using the one of step {checkpoint.step}")
            return self.own(checkpoint)
        if damage:
            raise Error(f"every checkpoint of {self.path} is damaged: {'; '.join(damage)}")
        return None

    def best_checkpoint(self) -> Checkpoint:
        """Gives the one with the lowest validation loss. Its weights are verified."""
        if (step := best_step(list(self.checkpoints()))) is None:
            raise Error(
                f"the run in {self.path} has no checkpoint with a validation loss, so none is the best"
            )
        return self.verified(self.checkpoint_paths().get(step) or self.checkpoint_path(step))

    def standing_checkpoint(self) -> Checkpoint:
        """Gives the checkpoint that the folder stands for. Its weights are verified."""
        whole = list(self.checkpoints())
        if whole and (step := standing_step(whole)) != whole[-1].step:
            try:
                return self.verified(next(each.path for each in whole if each.step == step))
            except DamagedError as error:
                raise DamagedError(f"{error}; {self.path / LAST} names the last checkpoint") from None
        return self.last_checkpoint()

    def last_checkpoint(self) -> Checkpoint:
        if latest := self.latest_checkpoint(WEIGHTS):
            return latest
        raise self._no_checkpoint()

    def verified(self, path: Path) -> Checkpoint:
        """Opens one of this run's checkpoints, and checks its weights."""
        checkpoint = self.own(Checkpoint.open(path))
        checkpoint.verify(WEIGHTS)
        return checkpoint

    def state_arrays(self, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        """Gives the arrays of the trainer's state at a checkpoint."""
        return upgrade.state_arrays(self.path, run_checkpoint.map_tensors(checkpoint.path / OPTIMIZER))

    def own(self, checkpoint: Checkpoint) -> Checkpoint:
        """Refuses another run's checkpoint, which may need another base, configuration or tokenizer."""
        run_id, written_in = checkpoint.run
        if run_id and run_id != self.description().id:
            raise Error(
                f"{checkpoint.path} is a checkpoint of another run, which was then at {written_in}; "
                f"move it back into that run's folder {CHECKPOINTS}/"
            )
        return checkpoint

    def _optional(self, name: str) -> dict[str, Any] | None:
        with reading(self.path / name):
            return read_object(self.path / name) if (self.path / name).exists() else None

    def _no_checkpoint(self) -> Error:
        resume = shell.command("train", "--resume", "--out", str(self.path))
        return Error(f"the run in {self.path} has no checkpoint yet; `{resume}` goes on with it")


def best_step(checkpoints: Sequence[Checkpoint]) -> int | None:
    """Gives the step with the lowest validation loss among a run's checkpoints, which come oldest first."""
    losses = {each.step: loss for each in checkpoints if (loss := each.notes["val_loss"]) is not None}
    if not losses:
        return None
    # The run knows better if it has changed what it validates on, unless that checkpoint is gone.
    known = checkpoints[-1].notes["progress"].get("best_step")
    return known if known in losses else min(reversed(losses), key=losses.__getitem__)


def standing_step(checkpoints: Sequence[Checkpoint]) -> int:
    """Gives the step that a run with these checkpoints stands for."""
    last = checkpoints[-1]
    best = best_step(checkpoints) if last.notes["stands_for_best"] else None
    return last.step if best is None else best


def is_alias(path: PathLike) -> bool:
    """Tells whether `path` is RUN/best or RUN/last."""
    path = Path(os.path.abspath(path))
    return path.name in (BEST, LAST) and not os.path.lexists(path) and RunFolder(path.parent).exists()


def is_run_folder(path: PathLike) -> bool:
    """Tells whether `path` is a run or a checkpoint. A model folder with a stray run.json is neither."""
    if _is_checkpoint(path := Path(os.path.abspath(path))) or is_alias(path):
        return True
    has_model = os.path.exists(path / "config.json")
    return RunFolder(path).exists() and (not has_model or os.path.isdir(path / CHECKPOINTS))


def owner_of(path: PathLike) -> Path | None:
    """Gives the run among whose checkpoints or tokenizer files `path` lies."""
    real = Path(os.path.realpath(path))
    parts = (
        each
        for each in (real, *real.parents)
        if each.name.lower() in (CHECKPOINTS, TOKENIZER, TOKENS) or is_alias(each)
    )
    return next((part.parent for part in parts if is_run_folder(part.parent)), None)


def run_of(path: PathLike) -> RunFolder:
    """Gives the run that `path` is, or is a checkpoint of."""
    return _locate(path)[0]


def read_config(path: PathLike) -> ModelConfig:
    return run_of(path).config()


def read_tokenizer(path: PathLike) -> dict[str, bytes]:
    return run_of(path).tokenizer_files()


def checkpoint_named(path: PathLike) -> tuple[RunFolder, Checkpoint]:
    """Gives the run, and the checkpoint that `path` stands for, whose weights are verified."""
    run, named = _locate(path)
    run.description()
    if named:
        return run, run.verified(named)
    if is_alias(path):
        return run, run.best_checkpoint() if Path(path).name == BEST else run.last_checkpoint()
    if os.path.exists(run.path / "config.json"):
        log.warning(
            f"{run.path} is a run, so its checkpoint is used, and not the model that was saved into it"
        )
    return run, run.standing_checkpoint()


def _is_checkpoint(path: Path) -> bool:
    if path.parent.name == CHECKPOINTS and CHECKPOINT_NAME.fullmatch(path.name) and _run_around(path):
        return True
    has = {name: os.path.exists(path / name) for name in (MANIFEST, WEIGHTS, "config.json")}
    return has[MANIFEST] and has[WEIGHTS] and not has["config.json"]


def _run_around(checkpoint: Path) -> RunFolder | None:
    run = RunFolder(checkpoint.parent.parent)
    return run if checkpoint.parent.name == CHECKPOINTS and run.exists() else None


def _locate(path: PathLike) -> tuple[RunFolder, Path | None]:
    """Gives the run, and the checkpoint if `path` is one: in the run's folder, linked to, or copied out."""
    absolute = Path(os.path.abspath(path))
    if is_alias(absolute):
        return RunFolder(absolute.parent), None
    if not _is_checkpoint(absolute):
        return RunFolder(absolute), None
    if run := _run_around(absolute.resolve()) or _run_around(absolute):
        return run, absolute
    checkpoint = Checkpoint.open(absolute)
    run_id, written_in = checkpoint.run
    writer = RunFolder(written_in)
    if run_id and writer.exists() and writer.description().id == run_id:
        return writer, absolute
    gone = f", which is no longer at {written_in}" if written_in else ""
    raise Error(
        f"{absolute} is a checkpoint without its run{gone}. "
        "It holds only weights, and the run has the configuration and the tokenizer. Put it back in the run "
        f"as {CHECKPOINTS}/step-{checkpoint.step:08}, and export it from there"
    )


def _require(stored: dict[str, Any], /, **kinds: Any) -> None:
    for name, kind in kinds.items():
        if name not in stored or not isinstance(stored[name], kind):
            raise Error(f"its entry {name} is missing or of the wrong type")
