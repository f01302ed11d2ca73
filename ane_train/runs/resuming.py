"""What may differ between a run and the command that resumes it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

from ane_train.data import RULES_VERSION, Dataset
from ane_train.errors import Error
from ane_train.formats.files import reading
from ane_train.formats.run_folder import DESCRIPTION, Description, RunFolder
from ane_train.options import DEVICE, FIELDS, RUN, Options, flag, shown

log = logging.getLogger("ane_train")

HARMLESS = frozenset(name for name in FIELDS if FIELDS[name].metadata["group"] == RUN) | {
    "compile_budget",
    "recompute",
}
"""These change no loss."""
ROUNDING = frozenset(name for name in FIELDS if FIELDS[name].metadata["group"] == DEVICE) - HARMLESS
"""These change only how the same mathematics is rounded, and may be the way round a device's fault."""

STRETCHES = "the schedule stretches, so the learning rate may rise again"


def stored_options(folder: RunFolder, description: Description) -> Options:
    """With the choices that `auto` made when the run began."""
    # A run that is older than the choice of arithmetic had fast sums, whatever its chip.
    earlier = {"arithmetic": "fast"} if description.model else {}
    with reading(folder.path / DESCRIPTION):
        return Options.from_keywords(**earlier | description.options | description.resolved)


def amend(folder: RunFolder, description: Description, given: Mapping[str, Any]) -> None:
    """Takes the changes that a run can bear into its description, and names the others."""
    used = stored_options(folder, description)
    with reading(folder.path / DESCRIPTION):
        asked = Options.from_keywords(**description.options)
    changed = {
        name: value
        for name, value in given.items()
        if value not in (getattr(asked, name), getattr(used, name))
    }
    if (changed.get("loss"), used.loss) == ("auto", "dpo"):
        del changed["loss"]
    for name in ("model", "adapter", "tokenizer"):  # the same command, after what it names was deleted
        if changed.get(name) and os.path.abspath(os.path.expanduser(changed[name])) == getattr(used, name):
            del changed[name]
    # Data and an adapter's base may have moved: they are compared by content when they are opened.
    movable = {"data"} | ({"model"} if "base" in description.model else set())
    longer = changed.get("steps", 0) > used.steps
    # Only the data tells how many steps the epochs are, so `check_length` has the last word on them.
    allowed = HARMLESS | ROUNDING | movable | {"epochs"} | ({"steps"} if longer else set())
    # Baked and streamed weights are quantised differently, so the one is another base than the other.
    kept = {"weights"} if used.quantize != "none" and description.model else set()
    allowed -= kept
    differences = {
        name: f"{flag(name)} was {shown(getattr(used, name))} and is now {shown(value)}"
        for name, value in changed.items()
    }
    if refused := [text for name, text in differences.items() if name not in allowed]:
        raise Error(
            f"cannot resume {folder.path} with other options: {'; '.join(refused)}. Leave them out to go on, "
            "or start a new run from its weights by giving the folder as --model, with another --out"
        )
    if longer:
        log.warning(f"{differences['steps']}: {STRETCHES}")
        changed["epochs"] = None
    if rounding := [text for name, text in differences.items() if name in ROUNDING]:
        log.warning(f"{'; '.join(rounding)}: the run goes on, but its numbers are rounded differently")
        # The choices that were made for one device say nothing about another.
        outdated = set(ROUNDING if "device" in changed else changed) - kept
        if "chip" in changed:
            outdated.add("arithmetic")
            description.options.setdefault("arithmetic", "auto")
        description.resolved = {k: v for k, v in description.resolved.items() if k not in outdated}
    description.options |= changed
    if "data" in changed and description.data:
        description.data["sources"] = list(changed["data"])
    if "model" in changed:
        description.model["base"]["source"] = changed["model"]
        description.model["base"].pop("revision", None)


def check_data(folder: RunFolder, description: Description, dataset: Dataset) -> None:
    if description.data and dataset.fingerprint != description.data["fingerprint"]:
        raise Error(
            f"cannot resume {folder.path} with changed data: the contents of {', '.join(dataset.sources)} "
            f"are not what it was trained on (then: {description.data['description']}; "
            f"now: {dataset.description}). Put the data back, "
            "or start a new run from its weights by giving the folder as --model"
        )


def check_length(folder: RunFolder, description: Description, options: Options) -> None:
    """Takes the steps of other `epochs` into the description, if they are no fewer."""
    if (before := description.options.get("steps", options.steps)) == options.steps:
        return
    change = f"--epochs {options.epochs:g} is {options.steps:,} steps, and the run had {before:,}"
    if options.steps < before:
        raise Error(f"cannot resume {folder.path} with a shorter schedule: {change}")
    log.warning(f"{change}: {STRETCHES}")
    description.options["steps"] = options.steps


def data_rules(description: Description) -> int:
    """The version of the data rules that give a run its batches."""
    return description.data.get("rules", 1) if description.data else RULES_VERSION


def check_ranks(folder: RunFolder, description: Description, size: int) -> None:
    if description.model and description.ranks != size:
        raise Error(
            f"cannot resume {folder.path} with {size} process{'es' * (size > 1)}: "
            f"it was trained by {description.ranks}"
        )
