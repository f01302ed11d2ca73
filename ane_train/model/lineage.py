"""Where a model in memory is stored, and what it has exported. That says which exports it may replace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass
class Lineage:
    """Records where a model is stored. Unlike its provenance, this outlasts training."""

    sources: set[Path] = field(default_factory=set)
    """The real paths that the model and its adapter were loaded from."""
    revision: int = 0
    """The model's revision when it was last known to be on disk."""
    run: str = ""
    """The id of the run that has that revision as a checkpoint."""
    run_folder: Path | None = None
    step: int = 0
    """Where that run was, and the checkpoint's step."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The options of its last run in this process."""
    system_prompt: str | None = None
    """The one that its last run's examples share, which a chat gets if it has none."""
    exported_as: set[str] = field(default_factory=set)
    """The makers that its exports' manifests name."""
    trained_on: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The keys of the examples that it has been trained on in this process, which must not be held out."""
    objective: tuple[str, Mapping[str, np.ndarray]] | None = None
    """The objective of its last run with that objective's state, which a score of it needs too."""
