"""The settings of a model that gives one answer for a whole text: a vector, classes or a number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

from ane_train.support.errors import Error

PooledToken = Literal["first", "last", "mean"]
Answer = Literal["embedding", "class", "classes", "number", "probability"]
"""A `class` comes from a softmax. Each of several `classes` comes from a sigmoid, as a `probability` does."""
UNNAMED = ("LABEL_0",)
"""What transformers calls a single output."""


@dataclass(frozen=True)
class Pooling:
    """What takes the place of a language model's head. The architecture supplies the layers after it."""

    token: PooledToken
    answer: Answer = "embedding"
    labels: tuple[str, ...] = ()
    """The name of each output. An embedding has none."""
    normalize: bool = False
    """Whether an embedding is brought to a length of 1."""
    scale: float = 1.0
    shift: float = 0.0
    """An output is scale * the last layer's + shift, so that the weights that learn are alike in any unit."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", tuple(self.labels))
        for name, known in (("token", get_args(PooledToken)), ("answer", get_args(Answer))):
            if getattr(self, name) not in known:
                raise Error(
                    f"a pooled head's {name} is one of {', '.join(known)}, not {getattr(self, name)!r:.40}"
                )
        if not all(isinstance(label, str) for label in self.labels):
            raise Error("a pooled head's labels must be texts")
        if bool(self.labels) == (self.answer == "embedding"):
            raise Error("a pooled head needs a label for each output, unless it gives an embedding")
        if not (self.scale > 0 and math.isfinite(self.scale + self.shift)):
            raise Error("a pooled head's scale and shift must be finite, and its scale above 0")

    @property
    def loss(self) -> str:
        """The objective that trains it on labels, or an embedding on texts that belong together."""
        if self.answer == "embedding":
            return "contrastive"
        return "classify" if self.answer in ("class", "classes") else "regress"

    @property
    def job(self) -> str:
        """What the model does, as the end of a sentence."""
        if self.answer == "embedding":
            return "turns a text into a vector"
        if self.answer == "classes":
            return "gives a text its classes"
        return "gives a text a class" if self.answer == "class" else "gives a text a number"
