"""What a checkpoint holds beside its text model, kept so that an export can be whole again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Towers:
    """The parts of a checkpoint that are for images and sound. They are never run or changed."""

    settings: dict[str, Any]
    """The checkpoint's config.json."""
    prefix: str
    """What its text model's names begin with, in place of `model.`."""
    tensors: dict[str, np.ndarray]
    """Their tensors, under the stored names. With none, only the text model can be exported."""
    processors: dict[str, dict[str, Any]]
    """The files that say how images and sound are prepared."""

    @property
    def whole_class(self) -> str | None:
        """The class in transformers of the whole model, if the checkpoint names one."""
        match self.settings.get("architectures"):
            case [str(name), *_] if name.isidentifier() and name.endswith("ForConditionalGeneration"):
                return name
        return None
