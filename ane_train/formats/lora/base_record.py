"""What an adapter stands on, with the proof of it, as a run and an exported adapter store them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ane_train.formats import fingerprints
from ane_train.formats.io.files import parse_object
from ane_train.model import Model, ModelConfig
from ane_train.support.errors import Error

METADATA_KEY = "ane_train.base"
_FORMAT_VERSION = 2  # Version 1 has the same keys, and names a folder by its absolute path.


@dataclass(frozen=True)
class Base:
    """The frozen model under an adapter."""

    source: str | None
    """A hub id, a path or a preset's name. None if a run holds the weights itself."""
    config: ModelConfig
    fingerprint: str
    revision: str | None = None
    """The commit, if `source` is a hub id."""
    scratch: bool = False
    """Whether the weights are random ones in the shape of `source`."""
    seed: int = 42
    made_from: tuple[tuple[ModelConfig, str], ...] = ()
    """The configuration and fingerprint of each model that this one is an export of."""
    is_wrapped: bool = False
    """Whether its text model lies inside a larger one, whose names an exported adapter must use."""
    whole_class: str | None = None
    """The class of that larger one in transformers, if it is known."""

    def wrapped_as(self, model: Model) -> Base:
        """Gives this base with what the model's checkpoint has around its text model."""
        if not model.towers:
            return self
        return replace(self, is_wrapped=True, whole_class=model.towers.whole_class)

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any], config: ModelConfig) -> Base:
        """Reads the entry `model.base` of run.json."""
        source, revision = entry["source"], entry.get("revision")
        return cls(source, config, entry["fingerprint"], revision, entry["scratch"], entry["seed"])

    def to_entry(self) -> dict[str, Any]:
        entry = {name: getattr(self, name) for name in ("source", "scratch", "seed", "fingerprint")}
        return entry | ({"revision": self.revision} if self.revision else {})

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Base | None:
        """Reads the metadata of an adapter's tensors. Gives None if another program wrote them."""
        if METADATA_KEY not in metadata:
            return None
        stored = parse_object(metadata[METADATA_KEY].encode())
        with suppress(KeyError, TypeError):
            if stored["format_version"] in (1, _FORMAT_VERSION) and stored["forms"]:
                named, *made_from = (
                    (ModelConfig.from_json(json.dumps(form["config"])), form["fingerprint"])
                    for form in stored["forms"]
                )
                return cls(stored["name"], *named, made_from=tuple(made_from))
        raise Error(f"its metadata {METADATA_KEY} is damaged, or from a newer ane_train")

    def to_metadata(self) -> dict[str, str]:
        forms = [
            {"config": json.loads(config.to_json()), "fingerprint": found} for config, found in self._forms
        ]
        stored = {"format_version": _FORMAT_VERSION, "name": self.source, "forms": forms}
        return {METADATA_KEY: json.dumps(stored)}

    def mismatch(self, model: Model) -> str:
        """Says how `model` differs from this base, or gives an empty string if it is this base."""
        right = [found for config, found in self._forms if not config_changes(config, model.config)]
        if not right:
            return f"its configuration differs: {config_changes(self.config, model.config)}"
        if fingerprints.remembered(model) in right or fingerprints.of_weights(model) in right:
            return ""
        return "its weights differ"

    @property
    def _forms(self) -> list[tuple[ModelConfig, str]]:
        return list(dict.fromkeys([(self.config, self.fingerprint), *self.made_from]))


def config_changes(then: ModelConfig, now: ModelConfig) -> str:
    """Says how two configurations differ, or gives an empty string if they do not."""
    old, new = json.loads(then.to_json()), json.loads(now.to_json())
    changed = (name for name in old | new if old.get(name) != new.get(name))
    return "; ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in changed)
