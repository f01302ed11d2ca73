"""Reads the model that a run's checkpoint holds, with the base under it if it is an adapter."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ane_train.formats import fingerprints
from ane_train.formats.hf import towers
from ane_train.formats.io.files import reading
from ane_train.formats.lora.base_record import Base, config_changes
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run.checkpoint import WEIGHTS, Checkpoint
from ane_train.formats.run.folder import BASE, TOWERS, PathLike, RunFolder, checkpoint_named, run_of
from ane_train.model import Adapter, Model, ModelConfig
from ane_train.model.pooling import Pooling
from ane_train.model.provenance import Provenance
from ane_train.model.quantized import from_stored_tensors
from ane_train.support.errors import Error

log = logging.getLogger("ane_train")

Loader = Callable[[str, int, str | None], Model]
"""`loading.load_base`. An adapter's base may be any source, and so another run."""

_RETRIES = 10
_awaiting_base: ContextVar[tuple[Path, ...]] = ContextVar("awaiting_base", default=())


def read_model(path: PathLike, load: Loader) -> Model:
    """Gives the model at the checkpoint that `path` stands for, even while the run prunes its checkpoints."""
    run = run_of(path)
    for _ in range(_RETRIES):
        before = run.checkpoint_paths()
        try:
            chosen = checkpoint_named(path)
            if run.checkpoint_paths() == before:  # or else an older one may stand in for a pruned one
                return model_at(*chosen, load)
        except Error:
            if run.checkpoint_paths() == before:
                raise
    return model_at(*checkpoint_named(path), load)


def model_at(
    run: RunFolder, checkpoint: Checkpoint, load: Loader, base: dict[str, Any] | None = None
) -> Model:
    """Gives the model at a verified checkpoint. `base` stands in for the entry of that name in run.json."""
    description, config, files = run.description(), run.config(), run.tokenizer_files()
    stored = description.model
    if "adapter" not in stored:
        model = model_in(checkpoint.path / WEIGHTS, config)
    else:
        # These come first, because the run may prune them in the time that a large base takes.
        tensors, shape = run_checkpoint.read_tensors(checkpoint.path / WEIGHTS), stored["adapter"]
        with reading(checkpoint.path / WEIGHTS):
            adapter = Adapter(
                shape["rank"],
                shape["alpha"],
                shape["targets"],
                tensors,
                shape.get("last_layers"),
                shape.get("base_bits"),
                shape.get("token_ids", {}),
                shape.get("added_rows", 0),
                "base_pooling" in shape,
                Pooling(**shape["base_pooling"]) if shape.get("base_pooling") else None,
            )
        frozen = _frozen_model(
            run, Base.from_entry(base or stored["base"], adapter.base_config(config)), load
        )
        with reading(checkpoint.path / WEIGHTS):
            model = dataclasses.replace(frozen, config=config, adapter=adapter)
    model.name, model.pretrained, model.tokenizer_files = stored["name"], True, files
    if (run.path / TOWERS).exists():
        model.towers = towers.restore(run.path / TOWERS)
    model.lineage.system_prompt = description.data.get("system_prompt")
    model.mark_stored(description.id, run.path, checkpoint.step)
    return model


def model_in(path: Path, config: ModelConfig) -> Model:
    """Reads a run's file of weights. One that is linked from an export may hold other towers too."""
    began, tensors = time.time(), run_checkpoint.read_tensors(path)
    with reading(path):
        text = {name: tensors[stored] for stored, name in towers.text_names(config, tensors).items()}
        weights: dict[str, Any] = from_stored_tensors(text, config.parameter_shapes())
        provenance = Provenance(place=path, stamp=fingerprints.stamp([path], began))
        return Model(config, weights, provenance=provenance)


def _frozen_model(run: RunFolder, base: Base, load: Loader) -> Model:
    advice = "put it back, or give its new place as --model when you resume"
    waiting = _awaiting_base.set((*_awaiting_base.get(), run.path.resolve()))
    try:
        if run.path.resolve() in _awaiting_base.get()[:-1]:
            raise Error("a run cannot be its own base")
        candidates = _candidates(run, base, load)
        model = next((each for each in candidates if fingerprints.as_loaded(each) == base.fingerprint), None)
    except Error as error:
        raise Error(f"{run.path} holds an adapter whose base cannot be loaded: {error}; {advice}") from error
    finally:
        _awaiting_base.reset(waiting)
    if model is None:
        raise Error(
            f"the base model {base.source or run.path / BASE} has changed: its weights are not those that "
            f"the adapter in {run.path} was trained on; {advice}"
        )
    if changes := config_changes(base.config, model.config):
        log.warning(f"the configuration of {base.source} has changed ({changes}); {run.path} keeps its own")
    return model


def _candidates(run: RunFolder, base: Base, load: Loader) -> Iterator[Model]:
    source, seed = base.source, base.seed
    if source is None:
        yield model_in(run.path / BASE, base.config)
    elif base.scratch:
        provenance = Provenance(source=source, seed=seed, scratch=True)
        yield dataclasses.replace(Model.random(base.config, seed), provenance=provenance)
    else:
        yield load(source, seed, base.revision)
        # A run that is named as the base may stand for another of its checkpoints by now.
        is_run = os.path.isabs(source) and RunFolder(source).exists()
        for checkpoint in reversed(RunFolder(source).checkpoint_paths().values()) if is_run else ():
            with suppress(Error):
                yield load(str(checkpoint), seed, None)
