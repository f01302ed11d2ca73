"""What the ranks of a job must have in common before they train."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ane_train.data import Dataset
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run.folder import RunFolder
from ane_train.options import Options, flag
from ane_train.parallel.ranks import Ranks
from ane_train.support.errors import Error
from ane_train.support.version import __version__
from ane_train.training import Trainer

LOCAL_OPTIONS = (
    "model",
    "data",
    "eval_data",
    "tokenizer",
    "adapter",
    "teacher",
    "out",
    "dashboard",
    "report_to",
)
"""Paths may differ between machines, so their contents are compared. The rest concern only rank 0."""
SHARE_THE_FOLDER = (
    "To resume, every rank must read the run folder: put it on a shared disk, or copy it from the machine of "
    "rank 0 to the others"
)


def check_folder(ranks: Ranks, folder: RunFolder | None, resume: bool) -> None:
    _require_same(ranks, {"--resume": resume}, "Start every rank with the same command")
    if resume and folder:
        found = f"at step {max(folder.checkpoint_paths(), default=0)}" if folder.exists() else "missing"
        _require_same(ranks, {"the run": found}, SHARE_THE_FOLDER)


def check_options(ranks: Ranks, options: Options) -> None:
    if ranks.size == 1:
        return
    shared = {flag(name): value for name, value in options.to_json().items() if name not in LOCAL_OPTIONS}
    _require_same(ranks, {"ane_train": __version__}, "Install the same version on every machine")
    _require_same(ranks, shared, "Start every rank with the same options")
    if options.weights == "baked" and not options.lora_rank:
        raise Error(
            "--weights baked compiles at each update, so the process has to restart itself, which MPI does "
            "not allow; use --weights separate or packed, or train an adapter with --lora-rank"
        )


def check_start(ranks: Ranks, trainer: Trainer, dataset: Dataset) -> None:
    """Only gradients are exchanged, so ranks that begin apart would stay apart, unnoticed."""
    if ranks.size == 1:
        return
    model = trainer.model
    _require_same(ranks, {"the step to go on from": trainer.steps_done}, SHARE_THE_FOLDER)
    weights = model.parameters | (model.adapter.parameters if model.adapter else {})
    facts = {f"the model's {name}": value for name, value in json.loads(model.config.to_json()).items()}
    facts["the checksum of the weights"] = run_checkpoint.fingerprint(weights)[:16]
    _require_same(ranks, facts, "Give every machine the same model")
    data = {"the checksum of the data": dataset.fingerprint[:16]}
    _require_same(ranks, data, "Give every machine the same data and tokenizer")
    if trainer.options.teacher:
        teacher = run_checkpoint.fingerprint(trainer.objective(dataset.paired).state())[:16]
        _require_same(ranks, {"the checksum of the teacher": teacher}, "Give every machine the same teacher")


def _require_same(ranks: Ranks, facts: Mapping[str, Any], advice: str) -> None:
    first, *others = ranks.gather(facts)
    for rank, theirs in enumerate(others, 1):
        if differences := [
            f"{name} is {first.get(name)} on rank 0 and {theirs.get(name)} on rank {rank}"
            for name in {**first, **theirs}
            if first.get(name) != theirs.get(name)
        ]:
            raise Error(f"the ranks differ: {'; '.join(differences)}. {advice}")
