"""An objective: the records that a kind of training needs, its defaults, what it prepares, and its loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, Protocol

import numpy as np

from ane_train.data import Batch
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.training.losses import Loss

Arrays = Mapping[str, np.ndarray]
Batches = Callable[[], Iterator[Batch]]
"""Gives all the batches of some data, as often as it is called."""


class Scorer(Protocol):
    """What an objective may ask of the model on its device."""

    model: Model
    ranks: Ranks
    options: Options

    def logprobs(self, tokens: Batch) -> np.ndarray: ...

    def logprobs_with(self, batch: Batch, adapter: Arrays | None) -> np.ndarray: ...


class Objective(ABC):
    """Makes the loss of each batch. The loop, the data and the commands know it only by these members."""

    takes_pairs: ClassVar[bool] = False
    """Whether its records are preference pairs."""
    chosen_by: ClassVar[str | None] = None
    """An option that makes it the objective of `--loss auto`, whatever the data."""
    own_options: ClassVar[tuple[str, ...]] = ()
    """The options that have no effect with other objectives."""
    shown_options: ClassVar[tuple[str, ...]] = ()
    """The numbers among those that a run names as it starts."""
    batch_arrays: ClassVar[tuple[str, ...]] = ()
    """The names of the arrays that a batch may bring beside its tokens."""
    cross_entropy: ClassVar[str] = "loss"
    """The metric that is a mean cross-entropy. It gives the perplexity, and shows a wrecked model."""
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

    @abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """Gives the loss of a batch that has been checked against the model."""

    def prepare(self, batches: Batches) -> None:  # noqa: B027  (most have nothing to prepare)
        """Does what must come before a run's first step."""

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
