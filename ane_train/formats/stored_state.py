"""The names under which a checkpoint stores the state of training.

They are part of the format. The code may rename an attribute; the name on the left never changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class StoredNames:
    """Maps each stored name to the attribute that holds its value."""

    def __init__(self, **attributes: str) -> None:
        self.attributes = attributes

    def store(self, state: object) -> dict[str, Any]:
        return {name: getattr(state, attribute) for name, attribute in self.attributes.items()}

    def load(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Values by attribute. What an older checkpoint lacks is left out, so that it gets its default."""
        return {self.attributes[name]: value for name, value in dict(stored).items()}


ACCUMULATION = StoredNames(steps="steps", targets="targets", trusted="trusted", ahead="ahead")

FOLDED_STEP = StoredNames(checksum="checksum", means="means", count="count", trusted="trusted")

LEVELS = StoredNames(gains="output", loss_scales="loss", dw_scales="dw")

PROGRESS = StoredNames(
    step="step",
    elapsed_s="elapsed_s",
    training_s="training_s",
    tokens="tokens",
    examples="examples",
    target_tokens="target_tokens",
    restarts="restarts",
    energy_j="energy_j",
    metered_s="metered_s",
    metered_tokens="metered_tokens",
    phase_seconds="phase_seconds",
    recent_steps="recent_steps",
    first_loss="first_loss",
    loss="loss",
    diverging_steps="diverging_steps",
    recent_dpo_loss="recent_dpo_loss",
    initial_val_loss="initial_val_loss",
    val_loss="val_loss",
    val_metrics="val_metrics",
    val_step="val_step",
    first_answer="first_answer",
    best_val_loss="best_val_loss",
    unwritten="unwritten",
)
