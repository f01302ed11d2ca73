"""What may differ between a run and the command that resumes it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ane_train.formats.io.files import reading
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.folder import DESCRIPTION, Description, RunFolder
from ane_train.options import DEVICE, FIELDS, POOLED_LOSSES, RUN, Options, flag, shown
from ane_train.runs.loading import inputs, pooled_data
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.training.objectives import objective_name
from ane_train.training.rewards.judge import are_same_rewards

log = logging.getLogger("ane_train")

HARMLESS = frozenset(name for name in FIELDS if FIELDS[name].metadata["group"] == RUN) | {
    "allow",
    "compile_budget",
    "recompute",
    "offload",
}
"""These change no loss."""
ROUNDING = frozenset(name for name in FIELDS if FIELDS[name].metadata["group"] == DEVICE) - HARMLESS | {
    "mini_batch_size"
}
"""These change only how the same mathematics is rounded, and may be the way round a device's fault."""

STRETCHES = "the schedule stretches, so the learning rate may rise again"


def stored_options(folder: RunFolder, description: Description) -> Options:
    """Gives a run's options, with the choices that `auto` made. Once it has begun, all count as given."""
    with reading(folder.path / DESCRIPTION):
        options = Options.from_keywords(**description.options | description.resolved)
    return options.giving(**options.to_json()) if description.model else options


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
    if changed.get("device", "gpu") != "gpu" and asked.gpu_share == 1 and "gpu_share" not in given:
        changed["gpu_share"] = 0.0  # or the GPU would still take every row
    if used.loss in POOLED_LOSSES and changed.get("loss") in ("auto", used.loss.replace("reward", "regress")):
        del changed["loss"]  # The data has settled it.
    if "loss" in changed:
        paired = used.is_paired
        if objective_name(changed["loss"], paired) == objective_name(used.loss, paired):
            del changed["loss"]
    for name in ("model", "adapter", "tokenizer", "chat_template", "teacher"):
        # The same command may be given again after a deletion.
        if changed.get(name) and os.path.abspath(os.path.expanduser(changed[name])) == getattr(used, name):
            del changed[name]
    # Data, a teacher and an adapter's base may have moved: their contents are compared later.
    movable = {"data"} | ({"model"} if "base" in description.model else set())
    movable |= {name for name in ("eval_data", "teacher") if getattr(used, name)}
    if are_same_rewards(changed.get("reward", ()), used.reward):
        movable.add("reward")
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
        outdated = set(ROUNDING if changed.keys() & {"device", "gpu_share"} else changed) - kept
        if "chip" in changed:
            outdated.add("arithmetic")
        description.resolved = {k: v for k, v in description.resolved.items() if k not in outdated}
    description.options |= changed
    if changed.keys() & {"data", "eval_data"} and description.data:
        now = Options.from_keywords(**description.options)
        description.data["sources"] = [*now.data, *now.eval_data]
    if "model" in changed:
        description.model["base"]["source"] = changed["model"]
        description.model["base"].pop("revision", None)


def check_sources(
    folder: RunFolder,
    description: Description,
    options: Options,
    now: run_tokens.SourceFiles,
    are_others: bool,
) -> None:
    """Stops a resume on the run's own tokens where the user would expect it to read other data.

    Files that are gone are no matter, unless the user has named others in their place.
    """
    then, found = run_tokens.source_checksums(folder, description), now.checksums()
    if (found and found == then) or (found <= then and not are_others):
        return
    with suppress(Error):  # Other bytes may well give the same tokens.
        if (config := folder.config()).pooling:
            fingerprint = pooled_data.read_corpus(config, options).fingerprint
        else:
            fingerprint = inputs.read_again(folder.tokenizer_files(), config, options).fingerprint
        if fingerprint == description.data["fingerprint"]:
            return
    stop_unless_allowed(
        "changed-data",
        f"cannot resume {folder.path} with changed data: the contents of "
        f"{', '.join(description.data['sources'])} are not what it was trained on, and it can go on only "
        "with the tokens that it holds. For the new data, start a new run with this folder as --model",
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


def check_ranks(folder: RunFolder, description: Description, size: int) -> None:
    if description.model and description.ranks != size:
        raise Error(
            f"cannot resume {folder.path} with {size} process{'es' * (size > 1)}: "
            f"it was trained by {description.ranks}"
        )
