"""What a run stores of its model, and the check that a resumed run has that same model."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict, replace
from typing import Any

from ane_train.data import Tokenizer
from ane_train.formats.loading import load_base
from ane_train.formats.lora import bases
from ane_train.formats.lora.base_record import config_changes
from ane_train.formats.run import model as run_model
from ane_train.formats.run.checkpoint import Checkpoint
from ane_train.formats.run.folder import BASE, Description, RunFolder
from ane_train.model import Model
from ane_train.model.heads import set_head
from ane_train.options import Options
from ane_train.runs.loading import new_tokens
from ane_train.runs.recording.recorder import Recorder
from ane_train.support.errors import Error

log = logging.getLogger("ane_train")


def restored_model(folder: RunFolder, description: Description, checkpoint: Checkpoint) -> Model:
    """Gives the model that a run resumes from. `description` may name a new place for its base."""
    return run_model.model_at(folder, checkpoint, load_base, description.model.get("base"))


class StoredModel:
    """Keeps the entry `model` of a run's description. `as_loaded` says that no program has edited it."""

    def __init__(self, model: Model, folder: RunFolder, description: Description, as_loaded: bool) -> None:
        self._model, self._folder, self._description = model, folder, description
        self._base = bases.for_run(model, as_loaded) if model.adapter else None

    def restore_head(self, options: Options) -> None:
        """Gives a model that was loaded afresh the pooled head that it got when the run began."""
        if self._description.model and (pooling := self._folder.config().pooling):
            set_head(self._model, pooling, options.seed)

    def restore_tokens(self, options: Options) -> None:
        """Gives a model that was loaded afresh the tokens and rows that it got when the run began."""
        model, stored = self._model, self._description.model
        if not stored or not (files := self._folder.tokenizer_files()):
            return
        if config_changes(replace(self._folder.config(), vocab_size=model.config.vocab_size), model.config):
            return  # `check` says how it differs.
        held = model.adapter.token_ids if model.adapter else {}
        rows = stored.get("adapter", {}).get("token_ids", {})
        lacking = {token for table, ids in rows.items() for token in ids if token not in held.get(table, ())}
        if lacking or new_tokens.are_asked_for(options):
            new_tokens.adopt(model, Tokenizer(files), options, lacking)

    def check(self, has_checkpoint: bool) -> None:
        """Refuses another model than the one that the run was made with."""
        model, base, folder = self._model, self._base, self._folder
        if not (stored := self._description.model):
            return
        then, now = stored.get("adapter", {}), self._described().get("adapter", {})
        changes = [config_changes(folder.config(), model.config)] + [
            f"{name} was {then.get(name)} and is now {now.get(name)}"
            for name in then | now
            if then.get(name) != now.get(name)
        ]
        if differences := "; ".join(filter(None, changes)):
            raise Error(f"cannot resume {folder.path} with another model: {differences}")
        if base and base.fingerprint != stored["base"]["fingerprint"]:
            if has_checkpoint:
                raise Error(f"cannot resume {folder.path}: its adapter was trained on other base weights")
            log.warning(f"{model.name} has changed since the run began, and is taken as it is now")
            self._description.id = ""  # any copy of an earlier checkpoint belongs to the earlier base

    def keep_base(self, recorder: Recorder) -> None:
        """Stores a base that no source has. A run that holds its base goes on holding it."""
        if not (base := self._base):
            return
        stored = self._description.model.get("base", {})
        is_held = stored.get("fingerprint") == base.fingerprint and (recorder.folder.path / BASE).exists()
        if is_held:
            base = self._base = replace(base, source=None)
        if base.source is None and not (is_held and stored["source"] is None):
            recorder.store_base(self._model, base.fingerprint)

    def describe(self) -> None:
        """Enters the model in the description."""
        if not self._description.model:
            self._description.model = self._described()
        if self._base:
            self._description.model["base"] = self._base.to_entry()

    def _described(self) -> dict[str, Any]:
        model = self._model
        described = {
            "name": model.name,
            "pretrained": model.pretrained,
            "config": json.loads(model.config.to_json()),
        }
        if (adapter := model.adapter) and self._base:
            shape = {"rank": adapter.rank, "alpha": adapter.alpha, "targets": list(adapter.targets)}
            shape |= {"last_layers": adapter.last_layers} if adapter.last_layers else {}
            shape |= {"base_bits": adapter.base_bits} if adapter.base_bits else {}
            if adapter.token_ids:
                ids = {table: list(ids) for table, ids in adapter.token_ids.items()}
                shape |= {"token_ids": ids, "added_rows": adapter.added_rows}
            if adapter.has_own_head:
                base = adapter.base_pooling
                shape |= {"base_pooling": base and json.loads(json.dumps(asdict(base)))}
            described |= {"adapter": shape, "base": self._base.to_entry()}
        return described
