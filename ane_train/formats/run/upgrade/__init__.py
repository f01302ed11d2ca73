"""Turns what older releases stored into today's shape as it is read. No other package knows of them.

A run of format 1 stored a recipe for its data in place of the tokens. `old_data` reads it by that recipe.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.data import Dataset, Tokenizer
from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.lengths import Lengths
from ane_train.data.rows.mixture import Source
from ane_train.data.rows.packing import Packing
from ane_train.formats.run.upgrade import old_data
from ane_train.formats.run.upgrade.old_data.orders import ORDERS as ORDERS
from ane_train.formats.run.upgrade.reference import read_reference
from ane_train.support.errors import Error

Stored = dict[str, Any]


def description(stored: Stored, checkpoint_steps: Callable[[], Iterable[int]]) -> Stored:
    """Upgrades the contents of a run.json. Version 3 has more options, whose defaults suit older runs."""
    if stored.get("version") == 1:
        stored = _description_of_version_1(stored, checkpoint_steps)
    return {**stored, "version": 3} if stored.get("version") == 2 else stored


def _description_of_version_1(stored: Stored, checkpoint_steps: Callable[[], Iterable[int]]) -> Stored:
    upgraded: Stored = {"command": "train", "id": "", "pinned": [], **stored, "version": 2}
    options, data = stored.get("options"), stored.get("data")
    if stored.get("model") and isinstance(options, dict) and isinstance(data, dict):
        # Before the choice of arithmetic, sums were fast whatever the chip.
        if "arithmetic" not in options and isinstance(stored.get("resolved"), dict):
            upgraded["resolved"] = {"arithmetic": "fast", **stored["resolved"]}
        upgraded["data"] = {"rules": 1, **data}
        if upgraded["data"]["rules"] == 1:
            # An adapter of the first release may stand on one of these without holding it.
            upgraded["pinned"] = list(checkpoint_steps())
    return upgraded


def checkpoint(manifest: Stored) -> Stored:
    """Upgrades the contents of a checkpoint.json, whose checksum has been checked."""
    if manifest.get("version") == 1:
        manifest = _checkpoint_of_version_1(manifest)
    if manifest.get("version") != 2:
        return manifest
    try:
        progress = dict(manifest["notes"]["progress"])
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"its notes are incomplete: {error!r}") from None
    progress["initial_metrics"] = progress.pop("initial_source_losses", {})
    return {**manifest, "version": 3, "notes": manifest["notes"] | {"progress": progress}}


def _checkpoint_of_version_1(manifest: Stored) -> Stored:
    try:
        notes = dict(manifest["notes"])
        progress = notes["progress"] = dict(notes["progress"])
        progress["recent_loss"] = progress.pop("recent_dpo_loss", None)
        progress["recent_steps"] = [[*step, 0, 0][:4] for step in progress["recent_steps"]]
        trainer = notes["trainer"] = dict(notes["trainer"])
        trainer["scales"] = trainer.pop("levels")
        group = trainer["accumulation"] = _with_in_range(trainer["accumulation"])
        group["ahead"] = [_with_in_range(step) for step in group.get("ahead", ())]
        # With no arrays of its own, DPO's reference is the bare base, as it always was with LoRA.
        trainer["objectives"] = [] if progress["recent_loss"] is None else ["dpo"]
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"its notes are incomplete: {error!r}") from None
    return {**manifest, "version": 2, "notes": notes | {"stands_for_best": False}}


def state_arrays(run: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds what a run of format 1 kept beside its checkpoints to the arrays of one of them."""
    path = run / "reference.safetensors"
    if "dpo/keys" in arrays or not path.exists():
        return arrays
    return arrays | {f"dpo/{name}": array.view(np.uint32) for name, array in read_reference(path).items()}


def dataset(
    run: Path, data: Stored, options: Mapping[str, Any], tokenizer: Tokenizer | None, vocab_size: int
) -> Dataset:
    """Reads the data of a run that holds no tokens. `data` and `options` are those of its description."""
    advice = (
        f"The run in {run} is older than version 0.2, and holds no tokens until it is resumed. Put the data "
        "back, or give its new place as --data; or start a new run by giving the folder as --model"
    )
    try:
        old = old_data.read(
            data["sources"],
            tokenizer,
            rules=data.get("rules", 0),
            vocab_size=vocab_size,
            seq_len=options["seq_len"],
            mask_prompt=options["mask_prompt"],
            columns=options["columns"],
            pairs=options["loss"] != "sft",
        )
    except Error as error:
        raise Error(f"{error}. {advice}") from None
    if old.fingerprint != data["fingerprint"]:
        raise Error(f"{', '.join(data['sources'])} has changed since it was trained on. {advice}")
    train, valid = (Source.of("data", part, Packing.of(options["pack"])) for part in (old.train, old.valid))
    examples = [old.train.cached] if isinstance(old.train, ExampleRows) else []
    return Dataset.of_sources(
        [train],
        [valid],
        tokenizer=tokenizer,
        sources=tuple(data["sources"]),
        description=data["description"],
        fingerprint=old.fingerprint,
        lengths=Lengths.of_all(examples, 0 if examples else old.train.size),
        stop_ids=old.stop_ids,
        vocab_size=vocab_size,
        seed=options["seed"],
    )


def _with_in_range(stored: Stored) -> Stored:
    return {"in_range" if name == "trusted" else name: value for name, value in stored.items()}
