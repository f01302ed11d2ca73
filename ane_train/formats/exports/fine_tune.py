"""What an export knows of how its model was trained."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ane_train.formats.exports.kept_gain import Loss
from ane_train.model import Model


@dataclass(frozen=True)
class FineTune:
    """Only a run knows all of this."""

    base: Model | None = None
    """The model before the fine-tune."""
    source: str | None = None
    """The hub id or the path of what was trained."""
    revision: str | None = None
    loss_of: Callable[[Model], Loss] | None = None
    """Scores any form of the model on the same examples, which it was not trained on."""
    why_no_gain: str = ""
    """Why `base` or `loss_of` is missing, if one is."""
    system_prompt: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The options of training."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """Counts and scores, by their titles."""

    @classmethod
    def of_model(cls, model: Model) -> FineTune:
        """Gives what a model knows by itself. An adapter can be taken off, but other training cannot."""
        base = model.with_untrained_adapter() if model.adapter else None
        came, lineage = model.provenance, model.lineage
        why = "it is no run's, so it has no held-out examples; give some as --eval-data"
        return cls(
            base,
            came.source if came and not came.scratch else lineage.settings.get("model"),
            came.revision if came else None,
            why_no_gain=why if base else "it is no run's and has no adapter, so no base is known",
            system_prompt=lineage.system_prompt,
            settings=lineage.settings,
        )
