"""An objective: the records that a kind of training needs, its defaults, what it prepares, and its loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from ane_train.data import Batch, Tokenizer
from ane_train.model import Model, ModelConfig
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.schedule import Counters
from ane_train.training.losses import Loss

Arrays = Mapping[str, np.ndarray]
Batches = Callable[[], Iterator[Batch]]
"""Gives all the batches of some data, as often as it is called."""


@dataclass(frozen=True)
class Course:
    """All that one rank of a run, or an evaluation, is going to ask of its objective."""

    batches: Batches
    tokenizer: Tokenizer | None
    folder: Path | None = None
    """Where the objective may keep what is too large for a checkpoint."""
    lender: Path | None = None
    """The folder of a run from which it may read that."""
    is_sampled: bool = False
    """Whether the model is to write the replies, so that those of `batches` will not come."""


class Scorer(Protocol):
    """What an objective may ask of the model on its device."""

    model: Model
    ranks: Ranks
    options: Options
    resolved_options: Options

    @property
    def counters(self) -> Counters: ...

    def logprobs(self, tokens: Batch) -> np.ndarray: ...

    def logprobs_with(self, batch: Batch, adapter: Arrays | None) -> np.ndarray: ...

    def evaluator_of(self, model: Model, options: Options) -> Any: ...


class Objective(ABC):
    """Makes the loss of each batch. The loop, the data and the commands know it only by these members."""

    takes_pairs: ClassVar[bool] = False
    """Whether its records are preference pairs."""
    chosen_by: ClassVar[str | None] = None
    """An option that makes it the objective of `--loss auto`, whatever the data."""
    own_options: ClassVar[tuple[str, ...]] = ()
    """The options that have no effect with other objectives."""
    batch_arrays: ClassVar[tuple[str, ...]] = ()
    """The names of the arrays that a batch may bring beside its tokens."""
    cross_entropy: ClassVar[str] = "loss"
    """The metric that is a mean cross-entropy. It gives the perplexity, and shows a wrecked model."""
    has_perplexity: ClassVar[bool] = True
    """If not, that metric is no cross-entropy, but shows a wrecked model as one would."""
    neutral_loss: ClassVar[float | None] = None
    """The loss with which every model starts, if there is one. Far above it, training has diverged."""

    def __init__(self, scorer: Scorer, options: Options) -> None:
        self.scorer, self.options = scorer, options

    @property
    def guessing_loss(self) -> float | None:
        """The `cross_entropy` of a model that knows nothing, unless that is a guess among all the tokens."""
        return None

    @classmethod
    def rate_share(cls, has_adapter: bool) -> float:
        """Gives its default learning rate, as a share of the one that suits cross-entropy."""
        return 1.0

    @classmethod
    def writes_replies(cls, options: Options) -> bool:
        """Tells whether the model writes the replies that it trains on, as only a SampledObjective can."""
        return False

    @classmethod  # noqa: B027
    def check(cls, options: Options, config: ModelConfig, tokenizer: Tokenizer | None) -> None:
        """Refuses a job that cannot work, before anything is compiled."""

    @classmethod
    def describe(cls, options: Options) -> str:
        """Words its own options for the line that announces a run. It is empty if it has none."""
        return ""

    @abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """Gives the loss of a batch that has been checked against the model."""

    def prepare(self, batches: Batches) -> None:  # noqa: B027  (most have nothing to prepare)
        """Does what must come before a run's first step."""

    def expect(self, course: Course) -> None:  # noqa: B027
        """Hears which batches will come, once any state has been restored."""

    def close(self) -> None:  # noqa: B027
        """Gives back whatever it has opened."""

    def state(self) -> Arrays:
        """Gives what it must remember to go on exactly, as float32 or uint32. Checkpoints hold it."""
        return {}

    def restore(self, state: Arrays) -> None:  # noqa: B027
        """Takes back what `state` or `baseline` gave."""

    def baseline(self, batches: Batches, alone: bool) -> Arrays:
        """Gives the state with which any model's loss on these batches compares with this model's.

        `alone` says that no other model will be scored.
        """
        return {}


def name_with_beta(options: Options) -> str:
    """Describes an objective of which only --beta is worth naming."""
    return f"{options.loss.upper()} with beta {options.beta:g}"
