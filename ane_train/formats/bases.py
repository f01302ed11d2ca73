"""How a run or an exported adapter keeps its base: it names a source that has it, or else holds it."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ane_train.errors import Error
from ane_train.formats import durable, proofs, run_checkpoint
from ane_train.formats.loading import load
from ane_train.model import Model
from ane_train.model.provenance import Provenance


def describe(model: Model, as_loaded: bool) -> dict[str, Any]:
    """The entry `base` of run.json. With no source, the run has to hold the weights.

    `as_loaded` says that no program has had the chance to edit them.
    """
    found = proofs.fingerprint_as_loaded(model) if as_loaded else run_checkpoint.fingerprint(model.parameters)
    is_named = as_loaded or is_at_origin(model, found)
    came = model.provenance if model.provenance and is_named else Provenance()
    base = {"source": came.source, "scratch": came.scratch, "seed": came.seed, "fingerprint": found}
    return base | ({"revision": came.revision} if came.revision else {})


def is_at_origin(model: Model, fingerprint: str) -> bool:
    """Whether the model's origin has its configuration and these weights, now. If not, a notice says so."""
    if not (model.origin and model.provenance and model.provenance.place):
        return False
    if difference := _difference(model, fingerprint, model.provenance.place):
        logging.getLogger("ane_train").warning(
            f"{model.origin} {difference}, so the adapter's base is stored with the adapter"
        )
    return not difference


def _difference(model: Model, fingerprint: str, place: Path) -> str:
    try:
        there = load(place)
    except Error:
        return "can no longer be loaded"
    if there.origin != str(place):
        return "is no longer a model's folder"
    if proofs.config_changes(there.config, model.config):
        return "has another configuration than this model"
    return "" if proofs.fingerprint_as_loaded(there) == fingerprint else "has other weights than this model"


def hold(model: Model, fingerprint: str, path: Path) -> None:
    """Puts the frozen weights at `path`. If another run's file has them, a hard link does it at no cost."""
    with durable.writing(path), durable.replacing(path) as partial:
        if not _link(model, fingerprint, partial):
            partial.unlink(missing_ok=True)
            run_checkpoint.write_tensors(partial, model.parameters)


def _link(model: Model, fingerprint: str, path: Path) -> bool:
    """Links to another run's file of these weights. A run never writes into one, so they stay the same."""
    came = model.provenance
    if came and came.source is None and came.place:
        with suppress(OSError, Error):  # it is on another disk, or has just been pruned
            os.link(came.place, path)
            return run_checkpoint.fingerprint(run_checkpoint.map_tensors(path)) == fingerprint
    return False
